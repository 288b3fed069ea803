"""Scoring a detector on a small sample of labelled windows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain, zip_longest

import numpy as np

from fsodkit.evaluation.matching import PrecisionRecallCurve, VocMatcher
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Runner
from fsodkit.training.images import LabelledImage


def select_by_class(images: Sequence[Instances], costs: np.ndarray, budget: float) -> list[int]:
    """Return the sorted indices of `images` that hold each class in turn, until their `costs` reach `budget`.

    The first image of every class is selected regardless of `budget`.
    """
    indices_by_label: dict[int, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(images)).tolist():
        instances = images[index]
        for label in np.unique(instances.labels[~instances.ignore]).tolist():
            indices_by_label.setdefault(label, []).append(index)
    selected = {indices[0] for indices in indices_by_label.values()}
    budget -= costs[list(selected)].sum()
    for index in chain.from_iterable(zip_longest(*indices_by_label.values())):
        if index is not None and index not in selected and costs[index] <= budget:
            selected.add(index)
            budget -= costs[index]
    return sorted(selected)


def sample_windows(windows: Sequence[LabelledImage], budget_px: float) -> list[LabelledImage]:
    """Return `select_by_class` of `windows`, with about `budget_px` pixels in all."""
    areas = np.array([window.width * window.height for window in windows])
    selected = select_by_class([window.instances for window in windows], areas, budget_px)
    return [windows[index] for index in selected]


def compute_class_curves(
    runner: Runner, windows: Sequence[LabelledImage], class_count: int
) -> dict[int, PrecisionRecallCurve]:
    """Return, by label, the curve of `runner` at an IoU of 0.5 for each class with an object in `windows`."""
    detections = [
        prediction.detections
        for batch in batched(windows, runner.batch_size, strict=False)
        for prediction in runner([window.read() for window in batch])
    ]
    ground_truth = _concatenate_images([window.instances for window in windows])
    matcher = VocMatcher(_concatenate_images(detections), ground_truth, class_count)
    return {
        label: curve
        for label, curve in enumerate(matcher.compute_curves(0.5))
        if matcher.object_counts[label]
    }


def _concatenate_images(images: Sequence[Instances]) -> Instances:
    return Instances.concatenate(
        [
            replace(instances, image_indices=np.full(len(instances), index), polygons=None)
            for index, instances in enumerate(images)
        ]
    )
