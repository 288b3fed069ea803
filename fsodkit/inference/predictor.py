"""Running a detector over whole scenes, a window at a time."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, batched, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import shapely

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.inference.checkpoint import ScanCheckpoint
from fsodkit.inference.merge import merge_detections, rescore_unmatched_fragments
from fsodkit.inference.planning import ScanPlan, plan_scan
from fsodkit.inference.screening import Search, search_scene
from fsodkit.inference.window_loader import LoadedWindow, ScanJob, prefetch_windows, read_windows
from fsodkit.progress import track
from fsodkit.scenes.reader import Scene
from fsodkit.settings.predict import ScanSettings
from fsodkit.structures.boxes import Flags, Floats, compute_areas, compute_centres, transform_boxes
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.prediction import Prediction, Runner
lazy from fsodkit.detector.runner import BatchRunner, ParallelRunner
lazy from fsodkit.detector.screen import Screen

log = logging.getLogger(__name__)

_MIN_VALID_FRACTION = 0.5
"""A detection with less of its box on data is dropped."""
_EMPTY_PREDICTION = Prediction(Instances.from_boxes(), np.empty((0, 4), np.float32))


@dataclass(frozen=True)
class Predictor:
    """Detects objects in scenes of any size with `runner`,
    which runs the model of `card`. It needs no workspace."""

    runner: Runner
    card: ModelCard
    settings: ScanSettings

    def predict(self, scene: Scene, plan: ScanPlan | None = None) -> Prediction:
        """Return the merged detections of an open `scene`,
        best first, and its windows' unmerged proposals."""
        plan = plan or plan_scan(scene, self.card, self.settings)
        search = self.search(ScanJob(lambda: nullcontext(scene), plan))
        return merge_windows(search.predictions, search.plan)

    def can_screen(self, plan: ScanPlan) -> bool:
        """Return whether `search` may leave out parts of `plan`. On a GPU, a screen would not pay."""
        return (
            plan.candidates_px is not None
            and isinstance(self.runner, BatchRunner | ParallelRunner)
            and self.runner.runtime.device.type == "cpu"
        )

    def search(self, job: ScanJob, directory: Path | None = None) -> Search:
        """Search one scene, with a screen if `can_screen`, and with checkpoints in `directory`."""

        def scan(plan: ScanPlan) -> list[Prediction]:
            # Named for its windows, since a resumed search may select others.
            name = hashlib.sha256(repr((plan.path, plan.windows_px.tobytes())).encode()).hexdigest()
            checkpoint = ScanCheckpoint(directory and directory / name)
            if len(checkpoint.predictions) < len(plan.windows_px):
                self.scan_windows([job._replace(plan=plan)], range(len(plan.windows_px)), checkpoint)
                checkpoint.save()
            return checkpoint.predictions

        if not self.can_screen(job.plan):
            return Search(job.plan, scan(job.plan), 1)
        runner: Any = self.runner
        with TemporaryFile(dir=directory) as file:
            screen = Screen(runner.detector, runner.runtime, file)
            search = search_scene(job, scan, screen, self.card.min_score, self.settings.miss_tolerance)
        if search.searched_fraction < 1:
            log.info(
                "Searched the likeliest %.0f%% of %s, until new detections became rare. "
                "The setting miss_tolerance=0 searches all of it.",
                100 * search.searched_fraction,
                job.plan.path,
            )
        return search

    def scan_windows(self, jobs: Sequence[ScanJob], indices: range, checkpoint: ScanCheckpoint) -> None:
        """Add to `checkpoint` the windows that it lacks of `indices`, which count through all the `jobs`."""
        done_count = len(checkpoint.predictions)
        if done_count:
            log.info("Resuming after window %d of %d", done_count, len(indices))
        batch_size = self.runner.batch_size
        pending = indices[done_count:]
        with closing(prefetch_windows(read_windows(jobs, pending), 2 * batch_size)) as windows:
            for batch in batched(track(windows, "Predicting", len(pending)), batch_size, strict=False):
                checkpoint.extend(self._predict_batch(batch))

    def _predict_batch(self, batch: Sequence[LoadedWindow]) -> list[Prediction]:
        images = [window.image for window in batch if window.valid.any()]
        outputs = iter(self.runner(images) if images else ())
        return [
            _to_scene_pixels(next(outputs), window) if window.valid.any() else _EMPTY_PREDICTION
            for window in batch
        ]


def merge_jobs(predictions: Sequence[Prediction], jobs: Sequence[ScanJob]) -> list[Prediction]:
    """Return each scene's `merge_windows`, from the `predictions` of every window of every job."""
    spans = pairwise(accumulate((len(job.plan.windows_px) for job in jobs), initial=0))
    return [
        merge_windows(predictions[start:end], job.plan) for job, (start, end) in zip(jobs, spans, strict=True)
    ]


def merge_windows(predictions: Sequence[Prediction], plan: ScanPlan) -> Prediction:
    """Return one detection for each object, best first, from the `predictions` of the windows of `plan`."""
    detections = Instances.concatenate([prediction.detections for prediction in predictions])
    if len(predictions) > 1:
        windows = plan.windows_px.astype(np.float64)
        window_indices = np.repeat(np.arange(len(windows)), [len(p.detections) for p in predictions])
        merged = merge_detections(detections, window_indices, windows, plan.scale)
        scanned_bounds = np.concatenate([windows[:, :2].min(0), windows[:, 2:].max(0)])
        detections = replace(
            merged.instances,
            scores=rescore_unmatched_fragments(merged, scanned_bounds, plan.overlap_px, plan.scale),
        )
    # Rounded here, so that the artifact and every file written from it hold the same numbers.
    boxes = detections.boxes.round(2)
    scores = detections.scores.round(6)
    kept = (scores > 0) & (compute_areas(boxes) > 0) & ~detections.ignore
    if plan.aoi_px is not None:
        kept &= shapely.intersects_xy(plan.aoi_px, compute_centres(boxes))
    rows = np.flatnonzero(kept)[np.argsort(-scores[kept], kind="stable")]
    polygons = detections.polygons and detections.polygons[rows]
    return Prediction(
        Instances.from_boxes(
            boxes[rows],
            replace(polygons, vertices=polygons.vertices.round(2)) if polygons else None,
            scores=scores[rows],
            labels=detections.labels[rows],
            origin=Origin.DETECTION,
            shape_sources=np.where(
                polygons.present if polygons else False, ShapeSource.DETECTOR, ShapeSource.BOX
            ),
        ),
        np.concatenate([prediction.proposals for prediction in (_EMPTY_PREDICTION, *predictions)]),
    )


def _to_scene_pixels(prediction: Prediction, window: LoadedWindow) -> Prediction:
    """Return the `prediction` of `window` in scene pixels, with detections on nodata marked `ignore`."""
    height, width = window.valid.shape
    scales = (window.window_px[2:] - window.window_px[:2]) / (width, height)
    origin = window.window_px[:2]
    # An oriented box is neither clipped nor made to determine the box, which is regressed separately.
    boxes = prediction.detections.boxes.clip(0, (width, height) * 2)
    is_visible = (prediction.detections.scores > 0) & (compute_areas(boxes) > 0)
    detections = replace(prediction.detections, boxes=boxes)[is_visible]
    on_nodata = _compute_valid_fractions(detections.boxes, window.valid) < _MIN_VALID_FRACTION
    affine = np.column_stack([np.diag(scales), origin])
    detections = replace(
        detections,
        boxes=transform_boxes(detections.boxes, affine),
        polygons=detections.polygons and detections.polygons.transform(affine),
        ignore=on_nodata,
    )
    return Prediction(
        detections, (prediction.proposals * np.tile(scales, 2) + np.tile(origin, 2)).astype(np.float32)
    )


def _compute_valid_fractions(boxes: Floats, valid: Flags) -> Floats:
    if valid.all():
        return np.ones(len(boxes))
    integral = np.pad(valid.cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
    x0, y0 = np.floor(boxes[:, :2]).astype(int).T
    x1, y1 = np.ceil(boxes[:, 2:]).astype(int).T
    return (integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0]) / (
        (x1 - x0) * (y1 - y0)
    )
