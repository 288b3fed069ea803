"""What `find`, mining and PS-TTL share: comparing detections, and making pseudo-labels of them.

Instances are compared by oriented box if the detections have polygons, so that slanted neighbours stay apart.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms

from fsodkit.detector.matcher import match_boxes
from fsodkit.structures.boxes import Flags, Floats, Ints
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.oriented_boxes import (
    apply_oriented_nms,
    compute_oriented_boxes,
    compute_oriented_iou,
    find_informative_polygons,
)
from fsodkit.training.images import LabelledImage

_REFERENCE_COUNT = 10


def compute_top_scores(scores: Floats, labels: Ints, class_count: int) -> Floats:
    """Return the (classes,) mean of each class's ten best of (N,) `scores`; a missing one counts as 0.

    Thresholds are fractions of it, because every score is lower where more objects are unlabelled.
    """
    sums = [np.sort(scores[labels == label])[-_REFERENCE_COUNT:].sum() for label in range(class_count)]
    return np.array(sums) / _REFERENCE_COUNT


def suppress_duplicates(detections: Instances[Tensor], iou_threshold: float) -> Tensor:
    """Return the rows, by falling score, that class-agnostic NMS keeps of `detections` on the host."""
    if not detections.polygons:
        return nms(detections.boxes, detections.scores, iou_threshold)
    arrays = detections.to_numpy()
    groups = np.zeros(len(arrays), np.int64)
    return torch.from_numpy(
        apply_oriented_nms(compute_oriented_boxes(arrays), arrays.scores, groups, iou_threshold)
    )


def compute_best_iou(detections: Instances[Tensor], others: Instances[Tensor]) -> Tensor:
    """Return the (N,) IoU of each of `detections` with the one of `others` whose box overlaps it most."""
    iou, matches = match_boxes(detections.boxes, others.boxes)
    if not detections.polygons or not others.polygons:
        return iou
    rows = detections.polygons.present & others.polygons.present[matches.numpy()]
    oriented_iou = compute_oriented_iou(
        compute_oriented_boxes(detections.to_numpy()[rows]),
        compute_oriented_boxes(others.to_numpy())[matches.numpy()[rows]],
    )
    iou.numpy()[rows] = oriented_iou
    return iou


def create_pseudo_labels(detections: Instances, ignore: Flags) -> Instances:
    """Return `detections` as pseudo-labels, which are ignore regions where (N,) `ignore` is true.

    A slanted oriented box is kept, from which augmentation derives the rotated box. An upright one is not: it
    may enclose a round object, whose box it would inflate. An outline whose source is the segmenter is kept.
    """
    is_informative = find_informative_polygons(detections) | (
        detections.shape_sources == ShapeSource.SEGMENTER
    )
    return Instances.from_boxes(
        detections.boxes,
        detections.polygons and detections.polygons.mask_rows(is_informative),
        shape_sources=detections.shape_sources,
        scores=detections.scores,
        labels=detections.labels,
        ignore=ignore,
        origin=Origin.PSEUDO_LABEL,
    )


def count_pseudo_labels(images: Sequence[LabelledImage]) -> int:
    """Return the number of pseudo-labels in `images` that are trained on as objects."""
    instances = Instances.concatenate([image.instances for image in images])
    return int(((instances.origin == Origin.PSEUDO_LABEL) & ~instances.ignore).sum())
