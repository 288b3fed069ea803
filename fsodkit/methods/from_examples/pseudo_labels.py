"""Turning one round's detections into the next round's labels."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fsodkit.detector.dense.peaks import Peaks, compute_radii
from fsodkit.detector.matcher import match_boxes
from fsodkit.methods.from_examples.snapping import WindowMasks
from fsodkit.methods.outlines import (
    UNIT_CIRCLE,
    snap_boxes,
    stretch_to_boxes,
)
from fsodkit.methods.pseudo_labels import compute_top_scores
from fsodkit.structures.boxes import Floats, compute_centres
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.oriented_boxes import compute_corners, compute_oriented_boxes
from fsodkit.structures.polygons import Polygons
from fsodkit.training.images import LabelledImage

CONFIDENT_FRACTION = 0.4
"""Of the reference score: the detections from which a class's statistics are taken."""
_MIN_REFERENCE_SCORE = 0.3
_MIN_CANDIDATE_FRACTION = 0.3
_MAX_CLUTTER_WEIGHT = 0.5
_PREVIOUS_ROUND_WEIGHT = 0.3
_UNSNAPPED_BOX_WEIGHT = 0.1
"""A box that is the head's own prediction teaches it little."""
_HOST = torch.device("cpu")


def remove_labelled(peaks: Peaks, image: LabelledImage) -> Peaks:
    """Return the `peaks` of `image` that match none of its examples and rejects."""
    labels = image.instances
    if not len(labels):
        return peaks
    oriented_boxes = torch.from_numpy(compute_oriented_boxes(labels)).float()
    radii = compute_radii(peaks.oriented_boxes[:, :2], oriented_boxes).amin(1)
    is_new = (radii > 0.7) & (match_boxes(peaks.boxes, labels.to(_HOST).boxes)[0] < 0.7)
    return peaks.select(is_new)


def average_rounds(peaks: Peaks, previous: Peaks) -> Peaks:
    """Return `peaks` averaged with their matches in the `previous` round, where no match scores 0."""
    if not len(previous.boxes):
        return peaks
    iou, matches = match_boxes(peaks.boxes, previous.boxes)
    weights = _PREVIOUS_ROUND_WEIGHT * ((iou > 0.5) & (previous.labels[matches] == peaks.labels))
    return peaks._replace(
        boxes=peaks.boxes.lerp(previous.boxes[matches], weights[:, None]),
        scores=(1 - _PREVIOUS_ROUND_WEIGHT) * peaks.scores + weights * previous.scores[matches],
    )


def compute_reference_scores(peaks: list[Peaks], class_count: int) -> Floats:
    """Return the (classes,) scores of which thresholds are fractions: `compute_top_scores` of `peaks`."""
    scores = torch.cat([part.scores for part in peaks]).numpy()
    labels = torch.cat([part.labels for part in peaks]).numpy()
    return compute_top_scores(scores, labels, class_count).clip(_MIN_REFERENCE_SCORE)


def label_image(
    image: LabelledImage,
    peaks: Peaks,
    similarities: Tensor,
    masks: WindowMasks,
    references: Floats,
    threshold: float,
) -> LabelledImage:
    """Return `image` with its `peaks` as pseudo-labels, candidates and negatives.

    A peak that has one of `masks` moves towards it if the two agree, and is trusted less if they do not. The
    score of a pseudo-label is the weight of its box in the loss.

    Args:
        similarities: (N,) the weights of `Similarity`. A peak is a negative if its weight is so low
            that it is no longer a candidate.
        references: (classes,) from `compute_reference_scores`.
        threshold: The fraction of its class's reference that a pseudo-label scores.
    """
    boxes, oriented_boxes, scores, labels = (column.numpy().copy() for column in peaks)
    fractions = scores / references[labels]
    corners = compute_corners(oriented_boxes)
    outlines = UNIT_CIRCLE @ (corners[:, [1, 3]] - corners[:, :1])
    box_weights = np.full(len(boxes), _UNSNAPPED_BOX_WEIGHT)

    mask_indices = masks.match(peaks)
    rows = np.flatnonzero(mask_indices >= 0)
    hulls = masks.hulls[mask_indices[rows]]
    boxes[rows], agrees, factors = snap_boxes(boxes[rows], hulls)
    fractions[rows] *= factors
    rows = rows[agrees]
    outlines[rows] = hulls[agrees]
    box_weights[rows] = 1

    origin = np.where(fractions >= threshold, Origin.PSEUDO_LABEL, Origin.CANDIDATE)
    is_candidate = fractions > _MIN_CANDIDATE_FRACTION
    is_clutter = ~is_candidate & (similarities.numpy() < _MAX_CLUTTER_WEIGHT)
    origin[is_clutter] = Origin.NEGATIVE
    if image.complete_area:
        origin[image.complete_area.contains(compute_centres(boxes))] = Origin.NEGATIVE
    added = Instances.from_boxes(
        boxes,
        Polygons.from_rings(stretch_to_boxes(outlines, boxes)),
        scores=box_weights,
        labels=labels,
        ignore=origin == Origin.CANDIDATE,
        origin=origin,
    )
    added = added[is_candidate | is_clutter]
    return replace(image, instances=Instances.concatenate([image.instances, added]))
