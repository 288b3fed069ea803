"""The detections with the reviewer's verdicts applied, as objects and as a `detections` artifact."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, write_detections
from fsodkit.artifacts.store import Artifact
from fsodkit.review.edits_file import PLOTS_LAYER
from fsodkit.review.features import TRAINING_ROLES, Role, stack_boxes, stack_outlines
from fsodkit.review.session import Session, find_label_indices, get_default_class
from fsodkit.review.verdicts import compute_typical_sizes, expand_points
from fsodkit.settings.base import Settings
from fsodkit.structures.boxes import Flags, compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin

REVISION = 2


class _ReviewSettings(Settings):
    min_score: float
    classes: tuple[str, ...]
    scenes: tuple[str, ...]


def list_marked_objects(session: Session, role: Role, image_index: int, classes: Sequence[str]) -> Instances:
    """Return the objects of the layer `role` on one scene. Their labels index `classes`."""
    default_name = get_default_class(classes)
    features = session.edits.list_features(image_index)
    features = [item for item in features if item.role == role and (item.label or default_name)]
    return Instances.from_boxes(
        stack_boxes(features),
        stack_outlines(features),
        labels=find_label_indices([feature.label or default_name for feature in features], classes),
        image_indices=image_index,
        origin=Origin.EXAMPLE,
    )


def list_pending_objects(session: Session, classes: Sequence[str]) -> Instances:
    """Return the detections that have no verdict, of every score. Their labels index `classes`."""
    pending = session.list_pending()
    labels = find_label_indices(session.get_round().classes, classes)[pending.labels]
    return replace(pending, labels=labels, origin=np.full(len(pending), Origin.DETECTION, np.uint8))


def find_centred_inside(instances: Instances, area: shapely.Geometry) -> Flags:
    """Return the mask of the `instances` whose centre lies in `area`."""
    return shapely.intersects_xy(area, compute_centres(instances.boxes))


def merge_verdicts(session: Session, with_plots: bool) -> Dataset:
    """Return the examples, with score 1, and the detections that have no verdict.

    With `with_plots`, the objects of the checked plots replace whatever else is centred there.
    """
    classes = session.list_classes()
    images = session.images
    pending = list_pending_objects(session, classes)
    examples = [list_marked_objects(session, Role.EXAMPLES, index, classes) for index in range(len(images))]
    confident = pending[pending.scores >= session.min_score]
    typical_sizes = compute_typical_sizes(Instances.concatenate([*examples, confident]), len(classes))
    parts = []
    for index, detections in enumerate(pending.split_by_image(len(images))):
        marked = examples[index]
        if with_plots:
            area = session.get_plot_area(index, only_checked=True)
            truth = list_marked_objects(session, Role.TRUTH, index, classes)
            marked = Instances.concatenate(
                [marked[~find_centred_inside(marked, area)], truth[find_centred_inside(truth, area)]]
            )
            detections = detections[~find_centred_inside(detections, area)]
        parts += [expand_points(marked, session.get_round().scenes[index], typical_sizes), detections]
    return Dataset(tuple(images), tuple(classes), Instances.concatenate(parts), tuple(classes))


def produce_detections(session: Session, with_plots: bool) -> Artifact:
    """Return `merge_verdicts` as an artifact, which `count` and the writers read like that of `find`."""
    layers = [*TRAINING_ROLES, *([Role.TRUTH, PLOTS_LAYER] if with_plots else [])]
    min_score = session.min_score

    def build(staging: StagingDirectory) -> dict[str, Any]:
        session.refresh(force=True)  # puts recent features on the neighbouring scenes too
        dataset = merge_verdicts(session, with_plots)
        write_detections(staging.path / DETECTIONS_FILE, dataset)
        objects = dataset.instances[dataset.instances.scores >= min_score].count_by_class(dataset.classes)
        return {"detections": len(dataset.instances), "min_score": min_score, "objects": objects}

    return session.options.workspace.produce(
        "detections",
        stage="review",
        revision=REVISION,
        settings=_ReviewSettings(
            min_score=min_score,
            classes=tuple(session.list_classes()),
            scenes=tuple(image.path for image in session.images),
        ),
        build=build,
        inputs={"detections": session.get_round().artifact},
        sources=[session.write_snapshot(*layers)],
    )
