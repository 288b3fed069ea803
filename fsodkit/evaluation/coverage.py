"""Recognizing ground truth that covers only a small part of where the detections are.

Clustered objects look the same, but the detections around them are false positives and score lower. So only
detections that score at least as high as the median true positive count as evidence.
"""

import numpy as np

from fsodkit.evaluation.matching import VocMatcher
from fsodkit.evaluation.overlap import BOX_OVERLAP, OverlapMeasure
from fsodkit.structures.boxes import Floats, compute_areas, compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances

_MAX_COVERAGE = 1 / 3
"""Of the area, or of the images, that the confident detections span."""
_MIN_PLOT_GAP = 1 / 4
"""Between two plots, as a fraction of the width or height that the confident detections span."""
_MIN_TRUE_POSITIVES = 3
_MAX_MATCHED_IMAGES = 100
"""Enough to estimate the median score of the true positives."""
_MIN_OUTSIDE_COUNT = 10
_MIN_OUTSIDE_RATIO = 2
"""Confident detections outside the ground truth's extent, for each one inside it."""


def count_uncovered_detections(
    detections: Instances,
    ground_truth: Dataset,
    lists_empty_images: bool,
    measure: OverlapMeasure = BOX_OVERLAP,
) -> int:
    """Count the confident `detections` beyond clearly partial `ground_truth`; 0 if it may be complete.

    Args:
        lists_empty_images: Whether the ground truth states that its images without objects are empty.
        measure: Defines the true positives.
    """
    labelled_images = np.unique(ground_truth.instances.image_indices)
    sampled_images = labelled_images[:: len(labelled_images) // _MAX_MATCHED_IMAGES + 1]
    matcher = VocMatcher(
        detections[np.isin(detections.image_indices, sampled_images)],
        ground_truth.instances[np.isin(ground_truth.instances.image_indices, sampled_images)],
        len(ground_truth.classes),
        measure,
    )
    is_true_positive, _ = matcher.classify_detections(0.5)
    if is_true_positive.sum() < _MIN_TRUE_POSITIVES:
        return 0
    confident = detections[detections.scores >= np.median(matcher.detections.scores[is_true_positive])]

    on_labelled_image = np.isin(confident.image_indices, ground_truth.instances.image_indices)
    labelled_fraction = len(labelled_images) / len(np.union1d(confident.image_indices, labelled_images))
    unlabelled_count = int((~on_labelled_image).sum())
    is_mostly_unlabelled = _is_mostly_outside(unlabelled_count, int(on_labelled_image.sum()))
    if not lists_empty_images and labelled_fraction <= _MAX_COVERAGE and is_mostly_unlabelled:
        return unlabelled_count

    objects = ground_truth.instances
    outside_count = 0
    for image_index in labelled_images:
        count = _count_outside_plot(
            confident.boxes[confident.image_indices == image_index],
            objects.boxes[objects.image_indices == image_index],
        )
        if not count:
            return 0  # one image that is labelled throughout shows that the ground truth is not of plots
        outside_count += count
    return outside_count


def _count_outside_plot(detection_boxes: Floats, object_boxes: Floats) -> int:
    if len(object_boxes) < _MIN_TRUE_POSITIVES or not len(detection_boxes):
        return 0
    extent = _compute_bounds(detection_boxes)
    plots = _find_plots(object_boxes, _MIN_PLOT_GAP * (extent[2:] - extent[:2]))
    centres = compute_centres(detection_boxes)[:, None]
    inside_count = int(((centres >= plots[:, :2]) & (centres <= plots[:, 2:])).all(2).any(1).sum())
    outside_count = len(centres) - inside_count
    is_small = compute_areas(plots).sum() <= _MAX_COVERAGE * compute_areas(extent)
    return outside_count if is_small and _is_mostly_outside(outside_count, inside_count) else 0


def _find_plots(boxes: Floats, min_gap: Floats) -> Floats:
    """Return the (P, 4) bounds of the groups of `boxes` that are separated by `min_gap` in x or y.

    If any group is too small to be a plot, the objects are merely scattered, and form one group.
    """
    centres = compute_centres(boxes)
    for axis in (0, 1):
        order = np.argsort(centres[:, axis])
        groups = np.split(order, np.flatnonzero(np.diff(centres[order, axis]) > min_gap[axis]) + 1)
        if len(groups) > 1 and min(map(len, groups)) >= _MIN_TRUE_POSITIVES:
            return np.concatenate([_find_plots(boxes[rows], min_gap) for rows in groups])
    return _compute_bounds(boxes)[None]


def _is_mostly_outside(outside_count: int, inside_count: int) -> bool:
    return outside_count >= max(_MIN_OUTSIDE_COUNT, _MIN_OUTSIDE_RATIO * inside_count)


def _compute_bounds(boxes: Floats) -> Floats:
    return np.r_[boxes[:, :2].min(0), boxes[:, 2:].max(0)]
