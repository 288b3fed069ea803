"""The files of an `evaluation` artifact: its metrics, curves, galleries and report."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsodkit.artifacts.overview import Lineage
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.evaluation.exclusion import restrict_to_aoi
from fsodkit.evaluation.max_distance import resolve_max_distance
from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.overlap import OverlapMeasure
from fsodkit.report.detail import CURVES_FILE, GALLERIES_FILE, read_detail
from fsodkit.report.page import write_page
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.evaluate import EvaluateSettings
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
lazy from fsodkit.formats.readers.aoi import read_aoi
lazy from fsodkit.report.galleries import build_scene_galleries
lazy from fsodkit.report.shots import build_shot_galleries
lazy from fsodkit.scenes.reader import Scene

log = logging.getLogger(__name__)


def build_measure(settings: EvaluateSettings, detections: Instances, ground_truth: Dataset) -> OverlapMeasure:
    """Return the comparison that `settings` select for `detections` and `ground_truth`."""
    if settings.geometry != "point":
        return OverlapMeasure(settings.geometry, ground_truth.images)
    distance, distances_px = resolve_max_distance(settings.max_distance, detections, ground_truth)
    return OverlapMeasure("point", ground_truth.images, distances_px, distance)


def apply_aoi(
    detections: Instances, ground_truth: Dataset, aoi: Path, measure: OverlapMeasure
) -> tuple[Instances, Dataset]:
    """Return both restricted to the polygons of the layer `aoi`, which must contain an object."""
    aois_px = read_aoi(aoi, [image.path for image in ground_truth.images if image.path])
    detections, ground_truth = restrict_to_aoi(
        detections, ground_truth, [aois_px.get(image.path) for image in ground_truth.images], measure
    )
    if ground_truth.instances.ignore.all():
        raise InputError(
            f"No labelled object is centred in {aoi}, so there is nothing to score. Check --aoi."
        )
    return detections, ground_truth


def write_evaluation(
    directory: Path,
    detections: Instances,
    ground_truth: Dataset,
    settings: EvaluateSettings,
    measure: OverlapMeasure,
    input_spec: InputSpec | None,
    model: Artifact | None = None,
    proposals_px: Sequence[NDArray[np.float32]] | None = None,
) -> dict[str, Any]:
    """Score `detections`, write the metrics, curves and galleries to `directory`, and return the summary.

    Args:
        detections: Their image and class indices refer to `ground_truth`.
        settings: With `protocol` and `min_score` resolved.
        measure: The result of `build_measure`.
        input_spec: How to render the images; None if they are unavailable, which leaves the galleries empty.
        model: The evaluated model, whose shots are added to the galleries.
        proposals_px: For each image, its (P, 4) proposals.
    """
    assert settings.protocol and settings.min_score is not None
    metrics, curves, analysis = evaluate_detections(
        detections,
        ground_truth,
        settings.protocol,
        min_score=settings.min_score,
        engine=settings.engine,
        proposals_px=proposals_px,
        measure=measure,
    )
    metrics = {"unit": settings.unit, "max_distance": measure.max_distance, **metrics}
    if settings.has_polygons:
        _warn_if_only_boxes(settings.geometry, detections, ground_truth.instances)
    galleries = {}
    if input_spec:
        galleries = build_scene_galleries(
            analysis, ground_truth, partial(Scene, input_spec=input_spec), settings.geometry
        )
        if model:
            galleries |= build_shot_galleries(model)
    (directory / "metrics.json").write_text(json.dumps(metrics, indent=1), encoding="utf-8")
    (directory / CURVES_FILE).write_text(json.dumps(curves), encoding="utf-8")
    (directory / GALLERIES_FILE).write_text(json.dumps(galleries), encoding="utf-8")
    return {
        "protocol": settings.protocol,
        "unit": settings.unit,
        "matching": measure.description,
        "images": len(ground_truth.images),
        "detections": len(detections),
        "novel": ground_truth.novel,
        "metrics": metrics,
    }


def _warn_if_only_boxes(geometry: str, detections: Instances, objects: Instances) -> None:
    for name, instances in (("detections", detections), ("ground-truth objects", objects)):
        has_polygons = instances.polygons and instances.polygons.present.any()
        if len(instances) and not has_polygons:
            log.warning(
                "The %s are all axis-aligned boxes, which --geometry %s scores as such.", name, geometry
            )


def write_report(
    directory: Path,
    title: str,
    summary: dict[str, Any],
    workspace: Workspace,
    origins: dict[str, Lineage],
    model: Artifact | None = None,
) -> None:
    """Render `report.html` from the evaluation files in `directory`. `origins` has each input's lineage."""
    origin = Lineage("this evaluation", "evaluate", inputs=origins)
    write_page(
        directory,
        "evaluation.html",
        title=title,
        detail=read_detail(directory, summary, workspace, model, origin),
    )
