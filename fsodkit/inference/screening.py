"""Searching a large scene in the order of a screen's scores, until its remaining windows yield too little.

The stopping rule reads the detector's own output. A screen that ranks badly leaves that yield high, and so
costs time instead of objects.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from fsodkit.inference.merge import JITTER_PX, find_truncated_sides
from fsodkit.inference.planning import MIN_OVERLAP_PX, ScanPlan
from fsodkit.inference.window_loader import ScanJob, prefetch_windows, read_windows
from fsodkit.progress import track
from fsodkit.structures.boxes import OUTWARD, Floats, Ints, compute_centres
from fsodkit.structures.prediction import Prediction
lazy from fsodkit.detector.screen import Screen

_SCREEN_SCALE = 0.5
"""Of the model's resolution. Enlarging a scene adds no information, so the screen never does."""
_BATCH_SIZE = 4
_ROUND_FRACTION = 0.02
_MIN_ROUND_WINDOWS = 24
_MAX_OCCUPIED_FRACTION = 0.4
"""Of the first, random windows. With more that hold an object, the scene is not screened."""
_MIN_SEARCHED_FRACTION = 0.2
_RECENT_FRACTION = 0.1
"""Of all the windows: the latest ones, whose yield is assumed for the remainder."""
_MIN_DETECTION_COUNT = 20
"""Fewer say too little about what the screen misses."""

type ScanWindows = Callable[[ScanPlan], list[Prediction]]
"""Returns the detector's prediction for each window of a plan."""


class Search(NamedTuple):
    """The windows that were searched, and their unmerged predictions."""

    plan: ScanPlan
    predictions: list[Prediction]
    searched_fraction: float


def search_scene(
    job: ScanJob, scan: ScanWindows, screen: Screen, min_score: float, tolerance: float
) -> Search:
    """Search some of the `candidates_px` of the plan of `job`, or its own windows if objects are everywhere.

    Args:
        min_score: The model's threshold.
        tolerance: As in `can_stop`.
    """
    assert job.plan.candidates_px is not None
    candidates = job.plan.candidates_px
    plan = replace(job.plan, windows_px=candidates, overlap_px=MIN_OVERLAP_PX / job.plan.scale)
    round_size = max(math.ceil(_ROUND_FRACTION * len(candidates)), _MIN_ROUND_WINDOWS)
    predictions: dict[int, Prediction] = {}

    def scan_candidates(indices: Sequence[int]) -> None:
        found = dict(
            zip(sorted(indices), scan(replace(plan, windows_px=candidates[sorted(indices)])), strict=True)
        )
        predictions.update((index, found[index]) for index in indices)

    indices = np.random.default_rng(0).permutation(len(candidates))[:round_size].tolist()
    scan_candidates(indices)
    if (
        np.mean([(p.detections.scores >= min_score).any() for p in predictions.values()])
        > _MAX_OCCUPIED_FRACTION
    ):
        return Search(job.plan, scan(job.plan), 1)

    screen_job = job._replace(plan=replace(plan, scale=min(_SCREEN_SCALE * plan.scale, 1)))
    with closing(
        prefetch_windows(read_windows([screen_job], range(len(candidates))), 2 * _BATCH_SIZE)
    ) as windows:
        for batch in batched(track(windows, "Screening", len(candidates)), _BATCH_SIZE, strict=False):
            screen.add_images([window.image for window in batch])

    for _ in track(range(len(candidates) // round_size), "Searching, in rounds that may end early"):
        scores = [prediction.detections.scores for prediction in predictions.values()]
        if can_stop(scores, len(candidates), min_score, tolerance):
            break
        for index in indices:
            detections = predictions[index].detections
            centres = (compute_centres(detections.boxes) - candidates[index, :2]) * screen_job.plan.scale
            screen.add_detections(index, centres, (2 * detections.scores / (1 + min_score)).clip(max=1) ** 4)
        if len(predictions) > round_size:  # the second round is of the most unusual windows
            screen.train()
        order = np.argsort(-screen.score_images(), kind="stable")
        indices = order[~np.isin(order, list(predictions))][:round_size].tolist()
        scan_candidates(indices)

    windows_px = candidates[list(predictions)]
    bounds = np.r_[candidates[:, :2].min(0), candidates[:, 2:].max(0)]
    found = list(predictions.values())
    added = plan_completing_windows(windows_px, found, bounds, plan.scale, min_score / 2)
    found += scan(replace(plan, windows_px=added))
    return Search(
        replace(plan, windows_px=np.vstack([windows_px, added])), found, len(predictions) / len(candidates)
    )


def can_stop(scores: Sequence[Floats], window_count: int, min_score: float, tolerance: float) -> bool:
    """Return whether the remaining windows, at the latest ones' yield, would add at most `tolerance` of it.

    A detection's yield rises from 0 at `min_score` to 1, since those near the threshold are often false.

    Args:
        scores: Of the detections in each searched window, in the order of the search.
        window_count: Of the whole scene.
    """
    if len(scores) == window_count:
        return True
    detection_count = sum((part >= min_score).sum() for part in scores)
    if len(scores) < _MIN_SEARCHED_FRACTION * window_count or detection_count < _MIN_DETECTION_COUNT:
        return False
    yields = np.array([((part - min_score).clip(0) ** 2).sum() for part in scores])
    recent_yield = yields[-math.ceil(_RECENT_FRACTION * window_count) :].mean()
    return bool(recent_yield * (window_count - len(scores)) <= tolerance * yields.sum())


def plan_completing_windows(
    windows_px: Ints, predictions: Sequence[Prediction], bounds_px: Ints, scale: float, min_score: float
) -> Ints:
    """Return (N, 4) windows across the edges that cut a detection which none of `windows_px` holds whole.

    Args:
        predictions: Of each of `windows_px`, which are of one size. Detections under `min_score` are ignored.
        bounds_px: (4,) within which the windows stay.
        scale: Model pixels per scene pixel.
    """
    size = windows_px[0, 2:] - windows_px[0, :2]
    known = windows_px
    for window, (detections, _) in zip(windows_px, predictions, strict=True):
        boxes = detections.boxes[detections.scores >= min_score]
        is_truncated = find_truncated_sides(boxes, window, bounds_px, scale)
        for box, sides in zip(boxes[is_truncated.any(1)], is_truncated[is_truncated.any(1)], strict=True):
            is_inside = ((known - box) * OUTWARD >= -JITTER_PX).all(1)
            if find_truncated_sides(box, known[is_inside], bounds_px, scale).any(1).all():
                centre = np.select([sides[:2], sides[2:]], [box[:2], box[2:]], compute_centres(box))
                corner = (centre - size / 2).astype(int).clip(bounds_px[:2], bounds_px[2:] - size)
                known = np.vstack([known, np.r_[corner, corner + size]])
    added = known[len(windows_px) :]
    return added[np.argsort(added[:, 1], kind="stable")]
