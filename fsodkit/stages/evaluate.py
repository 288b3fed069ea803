"""`evaluate`: score a model on its own test set, or a file of detections against ground truth."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.overview import trace_lineage
from fsodkit.artifacts.schemas.detections import (
    DETECTIONS_FILE,
    PROPOSALS_FILE,
    STREAM_FILE,
    read_detections,
    read_proposals,
)
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError
from fsodkit.evaluation.pairing import filter_classes, match_class_indices, remap_indices
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.report.evaluation import apply_aoi, build_measure, write_evaluation, write_report
from fsodkit.settings.evaluate import DEFAULT_PROTOCOL, EvaluateSettings
from fsodkit.settings.tile import TileSettings
from fsodkit.stages.evaluate_files import FileEvaluation
from fsodkit.stages.shapes import produce_shapes
from fsodkit.structures.dataset import Dataset
lazy from fsodkit.inference.shapes import ShapeFitter
lazy from fsodkit.stages.predict import detect_objects, list_source_files, resolve_model
lazy from fsodkit.stages.tile import tile

log = logging.getLogger(__name__)

REVISION = 5

_MAX_DROPPED_AREA_PX = 10  # the iSAID toolkit drops truncated boxes of this area or less


def evaluate(
    *,
    model: Ref = None,
    detections: Ref = None,
    truth: str | Path | None = None,
    images: str | Path | Sequence[str | Path] = (),
    aoi: str | Path | None = None,
    settings: EvaluateSettings | None = None,
    device: str = "auto",
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Score `model` on its own test set, or `detections` against `truth`. Return the `evaluation` artifact.

    The metrics are in `artifact.manifest.summary["metrics"]`, and the report is its `report.html`.

    Args:
        detections: A file in any label format, or a `detections` artifact.
        truth: A file or directory of labels.
        images: The scenes, which vector layers require unless the detections come from this workspace.
        aoi: A layer of polygons. Only the objects and detections centred in them are scored.
    """
    workspace = Workspace.open(workspace)
    settings = settings or EvaluateSettings()
    images = [images] if isinstance(images, str | Path) else images
    aoi = None if aoi is None else Path(aoi)
    produce = partial(
        workspace.produce, "evaluation", stage="evaluate", revision=REVISION, force=force, tag=tag
    )
    aoi_files = list_source_files((), aoi) if aoi else []
    if detections is None and truth is None and not images:
        return _evaluate_model(
            workspace, model, aoi, settings, device, force, partial(produce, sources=aoi_files)
        )
    if model is not None or detections is None or truth is None:
        raise InputError(
            "Pass either --model, which is scored on its own test set, or both --detections and --truth. "
            "To score a model on other images, run `predict` on them and pass its result as --detections."
        )
    if settings.unit == "tile":
        raise InputError(
            "--unit tile requires --model: files are scored on the images that they name. Omit --unit."
        )
    if settings.sample_fraction < 1:
        raise InputError("sample_fraction requires --model: files are scored whole. Omit it.")
    evaluation = FileEvaluation.resolve(workspace, detections, Path(truth), images, aoi, settings)
    return produce(
        settings=evaluation.settings,
        build=lambda staging: evaluation.write(staging.path, device),
        inputs={"detections": evaluation.artifact} if evaluation.artifact else {},
        sources=[*evaluation.list_sources(), *aoi_files],
    )


def check_same_test_set(workspace: Workspace | str | Path | None, models: Sequence[Ref]) -> None:
    """Raise `InputError` unless all the `models` have the same test scenes and objects."""
    workspace = Workspace.open(workspace)
    names_by_test_set = {}
    for reference in models:
        model = resolve_model(workspace, reference)
        splits = _find_splits(workspace, model)
        test = read_splits(splits.path).filter_subset("test")
        key = tuple(image.path for image in test.images), test.instances.boxes.tobytes()
        names_by_test_set[key] = f"{model.id} (of {splits.id})"
    if len(names_by_test_set) > 1:
        raise InputError(
            f"{' and '.join(names_by_test_set.values())} have different test sets, so their scores do not "
            "compare. Evaluate each alone, or run `predict` with each and pass the results as --detections."
        )


def _evaluate_model(
    workspace: Workspace,
    reference: Ref,
    aoi: Path | None,
    settings: EvaluateSettings,
    device: str,
    force: bool,
    produce: Callable[..., Artifact],
) -> Artifact:
    if settings.novel:
        raise InputError("A model's novel classes are those of its splits. Omit --novel.")
    model = resolve_model(workspace, reference)
    card = read_card(workspace.check_integrity(model))
    splits = _find_splits(workspace, model)
    splits_summary = splits.manifest.summary
    settings = settings.model_copy(
        update={
            "protocol": settings.protocol or splits_summary.get("protocol") or DEFAULT_PROTOCOL,
            "unit": settings.unit or splits_summary.get("unit") or "scene",
            "min_score": card.min_score if settings.min_score is None else settings.min_score,
        }
    )
    inputs = {"model": model, "splits": splits}
    ground_truth = read_splits(splits.path, settings.has_polygons).filter_subset("test")
    if not len(ground_truth.instances):
        raise InputError(
            f"{splits.id} has no test object. Run prepare-splits with --test-fraction or --test-list."
        )
    streamed = _read_streamed_detections(model, ground_truth, settings)
    input_spec = card.input_spec.override(settings.scan.bands, settings.scan.alpha)
    if settings.unit == "tile":
        tile_settings = TileSettings(**settings.tile.model_dump())
        inputs["tiles"] = tile(
            data=splits, settings=tile_settings, input_spec=input_spec, workspace=workspace
        )
        ground_truth = _read_tile_ground_truth(inputs["tiles"], ground_truth, settings)
    if settings.sample_fraction < 1:
        ground_truth = _sample_images(ground_truth, settings.sample_fraction)
    if streamed is None:
        inputs["detections"] = detect_objects(
            workspace, model, ground_truth.images, settings.scan, device=device, force=force
        )
        scan = inputs["detections"]
        if settings.has_polygons:
            inputs["detections"] = produce_shapes(
                workspace, scan, card.input_spec, settings, settings.scan, 0, device=device, force=force
            )

    def build(staging: StagingDirectory) -> dict[str, Any]:
        targets = filter_classes(ground_truth, card.classes)
        source = inputs.get("detections")
        if unknown := [name for name in ground_truth.classes if name not in targets.classes]:
            log.info("Not scored, as %s was not trained on them: %s", model.id, format_quoted_list(unknown))
        detections = streamed or read_detections(inputs["detections"].file(DETECTIONS_FILE))
        if streamed and settings.has_polygons:
            detections = ShapeFitter(settings, device, settings.scan.precision).add_shapes(
                streamed, np.ones(len(streamed.instances), bool), input_spec, staging.scratch
            )
        index_by_path = {image.path: index for index, image in enumerate(ground_truth.images)}
        image_map = np.array([index_by_path.get(image.path, -1) for image in detections.images])
        label_map = match_class_indices(detections.classes, targets.classes)
        instances = remap_indices(detections.instances, image_map, label_map)
        proposals = read_proposals(scan.file(PROPOSALS_FILE)) if source else None
        measure = build_measure(settings, instances, targets)
        if aoi:
            instances, targets = apply_aoi(instances, targets, aoi, measure)
        summary = write_evaluation(
            staging.path, instances, targets, settings, measure, input_spec, model, proposals
        )
        summary |= {
            "learned_from_test": card.learned_from_test,
            "streamed": streamed is not None,
            "windows_per_second": source and source.manifest.summary["windows_per_second"],
        }
        # The lineage of the detections includes the model, and the model's includes its splits.
        direct_inputs = inputs.keys() & {"detections" if source else "model", "tiles"}
        origins = {name: trace_lineage(workspace, inputs[name]) for name in sorted(direct_inputs)}
        write_report(
            staging.path, f"{model.id}, from {model.manifest.stage}", summary, workspace, origins, model
        )
        return summary

    return produce(settings=settings, build=build, inputs=inputs)


def _find_splits(workspace: Workspace, model: Artifact) -> Artifact:
    splits = workspace.find_ancestor(model, "splits")
    if splits is None:
        raise InputError(
            f"{model.id} has no test set in {workspace.root}: it was not trained on splits, or its splits "
            "are in another workspace. Use that workspace, or score its predictions with --detections "
            "and --truth."
        )
    workspace.check_sources(splits)
    return splits


def _sample_images(dataset: Dataset, fraction: float) -> Dataset:
    """Return a random `fraction` of the images of `dataset`, which includes every smaller fraction's."""
    image_count = len(dataset.images)
    sample = dataset.filter_images(np.random.default_rng(0).permutation(image_count) < fraction * image_count)
    log.info("Scoring a sample of %d of the %d test images", len(sample.images), image_count)
    return sample


def _read_streamed_detections(model: Artifact, test: Dataset, settings: EvaluateSettings) -> Dataset | None:
    """Return a streaming model's detections in the `test` images, if those are what it streamed."""
    if STREAM_FILE not in model.manifest.files:
        return None
    detections = read_detections(model.file(STREAM_FILE))
    if not {image.path for image in test.images} <= {image.path for image in detections.images}:
        return None
    if settings.unit == "tile":
        raise InputError(f"{model.id} was scored while it streamed whole scenes. Pass --unit scene.")
    log.info("Scoring the detections that %s made in each image before it trained on that image", model.id)
    return detections


def _read_tile_ground_truth(tiles: Artifact, scenes: Dataset, settings: EvaluateSettings) -> Dataset:
    """Return the test tiles. iSAID scores every truncated box; the other protocols ignore them."""
    ground_truth = read_tiles(tiles.path, settings.has_polygons).filter_subset("test")
    if settings.protocol != "isaid":
        return ground_truth
    instances = ground_truth.instances[ground_truth.instances.areas > _MAX_DROPPED_AREA_PX]
    is_ignored = np.isin(instances.ids, scenes.instances.ids[scenes.instances.ignore])
    return replace(ground_truth, instances=replace(instances, ignore=is_ignored))
