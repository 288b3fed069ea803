"""Each class's score threshold, and whether the evidence supports it."""

from collections.abc import Sequence

import numpy as np
import torch

from fsodkit.detector.dense.peaks import Peaks
from fsodkit.detector.matcher import match_boxes
from fsodkit.structures.boxes import Floats, compute_centres
from fsodkit.structures.instances import Origin
from fsodkit.training.images import LabelledImage

THRESHOLD_FRACTION = 0.45
"""The default threshold, as a fraction of the class's reference score."""
_MIN_CALIBRATION_COUNT = 5
_COUNT_TOLERANCE = 0.05
_MIN_CALIBRATION_FACTOR = 0.6
"""The head has learned the areas' background, so a very low threshold admits clutter only outside them."""


def calibrate_thresholds(
    thresholds: Floats, images: Sequence[LabelledImage], peaks: Sequence[Peaks]
) -> Floats:
    """Return the nearest to (classes,) `thresholds` that count the objects in the complete areas within 5%.

    Args:
        peaks: Of each of `images`, including those on its examples.
    """
    scores: list[list[float]] = [[] for _ in thresholds]
    true_counts = np.zeros(len(thresholds), int)
    for image, found in zip(images, peaks, strict=True):
        if image.complete_area:
            marked = image.instances[image.instances.origin != Origin.NEGATIVE]
            marked = marked[image.complete_area.contains(compute_centres(marked.boxes))]
            true_counts += np.bincount(marked.labels, minlength=len(thresholds))
            centres = compute_centres(found.boxes.double().numpy())
            is_inside = torch.from_numpy(image.complete_area.contains(centres))
            for score, label in zip(found.scores[is_inside], found.labels[is_inside], strict=True):
                scores[label].append(float(score))
    calibrated = thresholds.copy()
    for label, count in enumerate(true_counts.tolist()):
        if _MIN_CALIBRATION_COUNT <= count <= len(scores[label]):
            ranked = [*sorted(scores[label], reverse=True), 0]
            slack = int(_COUNT_TOLERANCE * count)
            lowest = ranked[min(count + slack, len(ranked) - 1)] + 1e-4
            calibrated[label] = np.clip(thresholds[label], lowest, ranked[count - slack - 1])
    return calibrated.clip(_MIN_CALIBRATION_FACTOR * thresholds)


def compute_agreement(first: Sequence[Peaks], last: Sequence[Peaks], thresholds: Floats) -> Floats:
    """Return, for each class, the fraction of the `last` round's detections that the `first` also made.

    Both hold the peaks of each window. The last round's count from (classes,) `thresholds` up, and as many of
    the first round's best. A class with no detection gets 0.
    """
    first_scores = torch.cat([part.scores for part in first])
    first_labels = torch.cat([part.labels for part in first])
    agreement = np.zeros(len(thresholds))
    for label, threshold in enumerate(thresholds.tolist()):
        accepted = [part.boxes[(part.labels == label) & (part.scores >= threshold)] for part in last]
        count = sum(map(len, accepted))
        best_scores = first_scores[first_labels == label].sort(descending=True).values[:count]
        if len(best_scores):
            earlier = [p.boxes[(p.labels == label) & (p.scores >= best_scores[-1])] for p in first]
            ious = torch.cat([match_boxes(*pair)[0] for pair in zip(accepted, earlier, strict=True)])
            agreement[label] = (ious >= 0.5).float().mean().item()
    return agreement
