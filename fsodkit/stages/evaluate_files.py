"""`evaluate --detections --truth`: a file or an artifact of detections against a file of ground truth."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fsodkit.artifacts.overview import Lineage, trace_lineage
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.evaluation.coverage import count_uncovered_detections
from fsodkit.evaluation.exclusion import exclude_examples
from fsodkit.evaluation.overlap import OverlapMeasure
from fsodkit.evaluation.pairing import FORMATS_WITHOUT_EMPTY_IMAGES, align_datasets, match_class_indices
from fsodkit.formats.discovery import DatasetLayout, discover_layout
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.labels import LabelledData, read_layout
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.process import pause_garbage_collection
from fsodkit.report.evaluation import apply_aoi, build_measure, write_evaluation, write_report
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.evaluate import DEFAULT_MIN_SCORE, DEFAULT_PROTOCOL, EvaluateSettings
from fsodkit.stages.inputs import find_exported_detections, names_detections_artifact
from fsodkit.stages.shapes import add_missing_shapes, get_shape_settings
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
lazy from fsodkit.scenes.sources import list_scene_files

log = logging.getLogger(__name__)

_MAX_UNCUT_SCORE = 0.05
"""The lowest score of a list that counts as complete; the usual floor of COCO detectors."""
_ARTIFACT_HINT = "Give a file of detections, or the result of predict or find."


class _CacheInputs(EvaluateSettings):
    detections: str
    truth: str
    images: tuple[str, ...]


@dataclass(frozen=True)
class FileEvaluation:
    """The resolved inputs of one evaluation. Exactly one of `artifact` and `layout` holds the detections."""

    workspace: Workspace
    artifact: Artifact | None
    layout: DatasetLayout | None
    truth_layout: DatasetLayout
    aoi: Path | None
    settings: _CacheInputs

    @classmethod
    def resolve(
        cls,
        workspace: Workspace,
        detections: Artifact | str | Path,
        truth: Path,
        images: Sequence[str | Path],
        aoi: Path | None,
        settings: EvaluateSettings,
    ) -> Self:
        """Find the files behind the arguments of `evaluate`, without reading them whole."""
        artifact, min_score = _find_artifact(workspace, detections)
        layout = None if artifact else discover_layout((), Path(detections))
        truth_layout = discover_layout(images, truth, settings.label_format)
        if not images and (aoi or truth_layout.needs_images or (layout and layout.needs_images)):
            if artifact is None:
                unplaced = next(
                    (item.files[0] for item in (layout, truth_layout) if item and item.needs_images), aoi
                )
                raise InputError(f"{unplaced} is not in pixels. Name its scenes with --images.")
            scenes = [image.path for image in read_detections(artifact.file(DETECTIONS_FILE)).images]
            truth_layout = discover_layout(scenes, truth, settings.label_format)
        if layout and layout.needs_images:
            layout = replace(layout, image_paths=truth_layout.image_paths)
        resolved = {
            "protocol": settings.protocol or DEFAULT_PROTOCOL,
            "unit": "scene",
            "min_score": min_score if settings.min_score is None else settings.min_score,
            "detections": artifact.id if artifact else str(Path(detections).absolute()),
            "truth": str(truth.absolute()),
            "images": truth_layout.image_paths,
        }
        return cls(
            workspace, artifact, layout, truth_layout, aoi, _CacheInputs(**settings.model_dump() | resolved)
        )

    def list_sources(self) -> list[str | Path]:
        """Return the annotation files and scenes that the result depends on."""
        layouts = filter(None, (self.layout, self.truth_layout))
        files = [file for layout in layouts for file in (*layout.files, *layout.auxiliary_files)]
        return [
            *files,
            *(list_scene_files(self.truth_layout.image_paths) if self.truth_layout.image_paths else ()),
        ]

    @pause_garbage_collection()
    def write(self, directory: Path, device: str = "auto") -> dict[str, Any]:
        """Write the metrics and the report into `directory`, and return the summary.

        An artifact's detections below its threshold have no shapes yet. They are segmented on `device`.
        """
        settings = self.settings
        detections, ground_truth = self._read_inputs(device)
        scores = detections.scores[detections.origin != Origin.EXAMPLE]
        self._check_scores(scores)
        example_count = int((detections.origin == Origin.EXAMPLE).sum())
        measure = build_measure(settings, detections, ground_truth)
        detections, ground_truth = exclude_examples(detections, ground_truth, measure)
        if self.aoi:
            detections, ground_truth = apply_aoi(detections, ground_truth, self.aoi, measure)
        elif not settings.complete_truth:
            self._check_coverage(detections, ground_truth, measure)
        input_spec = (
            InputSpec().override(settings.scan.bands, settings.scan.alpha) if settings.images else None
        )
        summary = write_evaluation(directory, detections, ground_truth, settings, measure, input_spec)
        is_cut = not self.artifact and len(scores) and _MAX_UNCUT_SCORE < scores.min() < scores.max()
        summary |= {"examples": example_count, "score_cutoff": float(scores.min()) if is_cut else None}

        origins = {"truth": Lineage(settings.truth, self.truth_layout.format)}
        if self.artifact:
            origins = {"detections": trace_lineage(self.workspace, self.artifact)} | origins
        elif self.layout:
            origins = {"detections": Lineage(settings.detections, self.layout.format)} | origins
        title = f"{Path(settings.detections).name} against {Path(settings.truth).name}"
        write_report(directory, title, summary, self.workspace, origins)
        return summary

    def _read_inputs(self, device: str) -> tuple[Instances, Dataset]:
        """Return the detections in terms of the ground truth's images and classes, and the ground truth."""
        settings = self.settings
        read = partial(
            read_layout, keep_points=settings.geometry == "point", with_polygons=settings.has_polygons
        )
        labelled = read(self.truth_layout, settings.label_field)
        if labelled.dataset.instances.ignore.all():
            raise InputError(
                f"{settings.truth} holds no object, so there is nothing to score. Check --truth."
            )
        if self.artifact:
            predicted = _read_artifact(self.artifact)
            if settings.has_polygons:
                predicted = replace(
                    predicted, dataset=self._complete_shapes(self.artifact, predicted.dataset, device)
                )
        else:
            assert self.layout
            predicted = read(self.layout)
        predicted = _restrict_to_scenes(predicted, settings.images)
        detections, ground_truth = align_datasets(predicted, labelled)
        if settings.images:  # as the ground truth was
            limits = np.array(
                [(image.width or np.inf, image.height or np.inf) * 2 for image in ground_truth.images]
            )
            detections = replace(detections, boxes=detections.boxes.clip(0, limits[detections.image_indices]))
        novel = match_class_indices(settings.novel, ground_truth.classes)
        if novel.min(initial=0) < 0:
            raise InputError(
                f"{settings.truth} has no class {settings.novel[novel.argmin()]!r}. "
                f"It has {format_quoted_list(ground_truth.classes)}."
            )
        return detections, replace(ground_truth, novel=tuple(ground_truth.classes[i] for i in novel.tolist()))

    def _complete_shapes(self, artifact: Artifact, detections: Dataset, device: str) -> Dataset:
        """Return `detections` with the shapes that `--min-score 0` would have written."""
        if get_shape_settings(artifact).has_polygons:
            return add_missing_shapes(self.workspace, artifact, detections, device=device)
        return replace(detections, instances=replace(detections.instances, polygons=None))

    def _check_scores(self, scores: np.ndarray) -> None:
        name = Path(self.settings.detections).name
        if len(scores) > 1 and np.ptp(scores) == 0:
            log.warning("Every detection in %s has the same score, so AP depends on their order.", name)
        if scores.max(initial=0) > 1:
            log.warning(
                "Scores in %s go up to %g. AP is not affected, but precision, recall and F1 are at a score "
                "of %g. If these are percentages, divide them by 100.",
                *(name, scores.max(), self.settings.min_score),
            )

    def _check_coverage(self, detections: Instances, ground_truth: Dataset, measure: OverlapMeasure) -> None:
        lists_empty_images = self.truth_layout.format not in FORMATS_WITHOUT_EMPTY_IMAGES
        if count := count_uncovered_detections(detections, ground_truth, lists_empty_images, measure):
            raise InputError(
                f"{self.settings.truth} covers a small part of the imagery: {count:,} confident detections "
                "lie beyond its labels, and would count as false positives. Give the checked area as --aoi "
                "FILE, or the checked scenes as --images. If every object is labelled, add --complete-truth."
            )


def _find_artifact(workspace: Workspace, detections: Artifact | str | Path) -> tuple[Artifact | None, float]:
    """Return the artifact that `detections` names or was exported from, if any, and the default threshold."""
    if names_detections_artifact(detections):
        artifact = workspace.resolve(detections, ("detections",), hint=_ARTIFACT_HINT)
        return artifact, artifact.manifest.summary["min_score"]
    if exported := find_exported_detections(workspace, Path(detections)):
        artifact, min_score = exported
        log.info("Scoring %s, the full list that %s was written from", artifact.id, Path(detections).name)
        return artifact, min_score or artifact.manifest.summary["min_score"]
    return None, DEFAULT_MIN_SCORE


def _read_artifact(artifact: Artifact) -> LabelledData:
    """Return the detections of `artifact` as a reader of annotation files would."""
    path = artifact.file(DETECTIONS_FILE)
    dataset = read_detections(path)
    if artifact.manifest.stage == "find" and artifact.manifest.revision == 1:
        # That revision marks an example only by its score.
        origin = np.where(dataset.instances.scores == 1, Origin.EXAMPLE, Origin.DETECTION).astype(np.uint8)
        dataset = replace(dataset, instances=replace(dataset.instances, origin=origin))
    no_ids = (None,) * len(dataset.images)
    return LabelledData(dataset, {}, {}, (path,), "detections", no_ids, {}, (), no_ids)


def _restrict_to_scenes(predicted: LabelledData, scenes: Sequence[str]) -> LabelledData:
    """Return `predicted` without the detections on other images than `scenes`, if it has any of them."""
    dataset = predicted.dataset
    names = [image.path for image in dataset.images]
    is_given = np.array(ImageMatcher(scenes).match_all(names, predicted.files[0]), int) >= 0
    # An image that a results list names only by its id is matched through the ground truth.
    is_given |= np.array([name == str(id) for name, id in zip(names, predicted.image_ids, strict=True)], bool)
    if not is_given.any():
        return predicted
    return replace(
        predicted,
        dataset=replace(dataset, instances=dataset.instances[is_given[dataset.instances.image_indices]]),
    )
