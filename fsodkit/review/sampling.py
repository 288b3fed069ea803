"""Step 4: drawing sample plots with `count`, checking them, and reusing them as training data."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import shapely

from fsodkit.artifacts.store import Artifact
from fsodkit.counting.plots import read_plots
from fsodkit.errors import InputError
from fsodkit.review.edits_file import PLOTS_LAYER, ConflictError
from fsodkit.review.features import Change, Feature, Role, create_features
from fsodkit.review.plots_layer import ScenePlot, mark_plot, write_scene_plots
from fsodkit.review.results import (
    find_centred_inside,
    list_marked_objects,
    list_pending_objects,
    produce_detections,
)
from fsodkit.review.session import Session, get_default_class
from fsodkit.settings.count import CountSettings
from fsodkit.stages.count import count
from fsodkit.structures.instances import Instances, Origin


def draw_plots(session: Session, plot_count: int) -> None:
    """Draw a sample of `plot_count` plots, or extend the present one to that size.

    The new plots' objects are copied to `truth`, for the reviewer to correct.
    """
    _check_plot_scenes(session)
    if plot_count <= len(session.plots):
        raise ConflictError(f"The sample already has {len(session.plots)} plots.")
    if session.plots:
        snapshot = session.write_snapshot(PLOTS_LAYER)
        settings = CountSettings(sample=plot_count, checked="marked")
    else:
        snapshot = None
        # A repeated seed would select the plots that the model has since been trained on.
        settings = CountSettings(
            sample=plot_count, min_score=session.min_score, seed=secrets.randbelow(2**31)
        )
    detections = produce_detections(session, with_plots=False)
    options = session.options
    counts = count(
        detections, aoi=options.aoi, plots=snapshot, settings=settings, workspace=options.workspace
    )
    plots = ScenePlot.from_records(read_plots(counts.file("plots.csv")), session.edits)
    candidates = _list_candidates(session, plots)
    with session.edits.open_transaction() as database:
        write_scene_plots(database, session.edits, plots)
        session.edits.write_change(database, Change(candidates))
    session.refresh(force=True)


def set_plot_checked(session: Session, number: int, is_checked: bool) -> None:
    """Mark the plot `number`, from 1, as checked or not."""
    if not 1 <= number <= len(session.plots):
        raise ConflictError(f"There is no plot {number}; the sample has {len(session.plots)}.")
    if is_checked and not all(plot.record.checked for plot in session.plots[: number - 1]):
        raise ConflictError("Check the plots in order: skipping one would bias the estimate.")
    with session.edits.open_transaction() as database:
        mark_plot(database, number, is_checked)
    plot = session.plots[number - 1]
    session.plots[number - 1] = replace(plot, record=replace(plot.record, checked=is_checked))


def prepare_count(session: Session) -> Callable[[], Artifact]:
    """Return a call of `count` on the present edits. It does not use `session`, so it needs no lock."""
    _check_plot_scenes(session)
    has_checked_plots = any(plot.record.checked for plot in session.plots)
    snapshot = session.write_snapshot(PLOTS_LAYER, Role.TRUTH) if has_checked_plots else None
    return partial(
        count,
        produce_detections(session, with_plots=False),
        zones=session.options.zones,
        aoi=session.options.aoi,
        plots=snapshot,
        truth=snapshot,
        settings=CountSettings(checked="marked", min_score=session.min_score),
        workspace=session.options.workspace,
    )


def close_sample(session: Session) -> None:
    """Turn the checked plots into complete areas with their objects as examples, and delete the sample."""
    _check_plot_scenes(session)
    checked = {(plot.image_index, plot.box) for plot in session.plots if plot.record.checked}
    added = [Feature.from_box(Role.COMPLETE, image_index, box) for image_index, box in sorted(checked)]
    removed = {item.key: item for item in session.edits.list_features() if item.role == Role.TRUTH}
    default_name = get_default_class(session.list_classes())
    promoted = {}
    for image_index in {image_index for image_index, _ in checked}:
        area = session.get_plot_area(image_index, only_checked=True)
        for feature in session.edits.list_features(image_index):
            if feature.role != Role.COMPLETE and area.intersects(feature.centre):
                removed[feature.key] = feature
                if feature.role == Role.TRUTH:
                    label = feature.label or default_name
                    promoted[feature.key] = replace(feature, role=Role.EXAMPLES, label=label, fid=None)
    with session.edits.open_transaction(estimates={}) as database:
        write_scene_plots(database, session.edits, [])
        session.edits.write_change(database, Change([*added, *promoted.values()], list(removed.values())))
    session.refresh(force=True)


def _check_plot_scenes(session: Session) -> None:
    if missing := [plot.record.image for plot in session.plots if plot.image_index < 0]:
        raise InputError(f"The sample has plots on {missing[0]}. Run `fsodkit review` on all its scenes.")


def _list_candidates(session: Session, plots: Sequence[ScenePlot]) -> list[Feature]:
    """Return the examples and confident detections in `plots`, except in the plots that `session` has."""
    classes = session.list_classes()
    pending = list_pending_objects(session, classes)
    confident = pending[pending.scores >= session.min_score].split_by_image(len(session.images))
    candidates = []
    for index in sorted({plot.image_index for plot in plots}):
        area = shapely.union_all([shapely.box(*plot.box) for plot in plots if plot.image_index == index])
        examples = list_marked_objects(session, Role.EXAMPLES, index, classes)
        objects = Instances.concatenate([examples, confident[index]])
        is_new = find_centred_inside(objects, area) & ~find_centred_inside(
            objects, session.get_plot_area(index)
        )
        objects = objects[is_new]
        candidates += create_features(Role.TRUTH, objects, classes, objects.origin == Origin.EXAMPLE)
    return candidates
