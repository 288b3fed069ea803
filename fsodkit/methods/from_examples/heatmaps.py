"""The dense head's targets and losses, for samples in which most objects have no label."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from fsodkit.detector.dense.head import OUTPUT_PX, DenseOutput, compute_cell_centres
from fsodkit.detector.dense.peaks import compute_box_coordinates, compute_radii
from fsodkit.detector.oriented_box_coder import ORIENTED_DELTA_COUNT, encode_oriented_boxes
from fsodkit.detector.rpn import Losses
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.oriented_boxes import compute_oriented_boxes

_SIGMA_FRACTION = 0.15
"""Of an object's sides."""
_SIGMA_RANGE_PX = 2.5, 8
_MIN_IGNORED_HEAT = 0.1
_MIN_REGRESSED_HEAT = 0.2
_UNLABELLED_PEAK_WEIGHT = 0.2
_HOST = torch.device("cpu")


class DenseTargets(NamedTuple):
    """The targets of H × W cells, with or without a batch axis in front."""

    heat: Tensor
    """(H, W, classes) a Gaussian at each object, whose highest cell is 1."""
    is_ignored: Tensor
    """(H, W) near the centre of a possible object."""
    is_known: Tensor
    """(H, W) inside a labelled object or a known false positive, where no unlabelled object can be."""
    boxes: Tensor
    """(H, W, 4) of the nearest object."""
    oriented_deltas: Tensor
    """(H, W, 7) of that object."""
    box_weights: Tensor
    """(H, W) of that object's box in the loss."""
    oriented_weights: Tensor
    """(H, W) of its oriented box; 0 where that is unknown."""


def render_targets(instances: Instances, side_px: int, class_count: int) -> DenseTargets:
    """Return the targets of `instances` in a square sample of `side_px` pixels."""
    height = width = side_px // OUTPUT_PX
    centres = compute_cell_centres(height, width, _HOST).flatten(0, 1)
    flags = torch.zeros(len(centres), dtype=torch.bool)
    heat = torch.zeros(len(centres), class_count)
    boxes = torch.zeros(len(centres), 4)
    deltas = torch.zeros(len(centres), ORIENTED_DELTA_COUNT)
    is_ignored = is_known = flags
    box_weights = oriented_weights = flags.float()
    if len(instances):
        tensors = instances.to(_HOST)
        oriented_boxes = torch.from_numpy(compute_oriented_boxes(instances)).float()
        oriented_boxes[:, 2:4].clamp_(min=1)
        sigmas = (_SIGMA_FRACTION * oriented_boxes[:, 2:4]).clamp(*_SIGMA_RANGE_PX)
        exponents = -(compute_box_coordinates(centres[:, None], oriented_boxes) / sigmas).square().sum(2) / 2
        gaussians = (exponents - exponents.amax(0)).clamp(min=-20).exp()
        is_inside = compute_radii(centres, oriented_boxes) < 1
        is_candidate = tensors.origin == Origin.CANDIDATE
        is_object = ~tensors.ignore & (tensors.origin != Origin.NEGATIVE)
        values, nearest = (gaussians * is_object).max(1)
        heat.scatter_(1, tensors.labels[nearest, None], values[:, None])
        is_ignored = torch.where(is_candidate, gaussians > _MIN_IGNORED_HEAT, is_inside)[
            :, tensors.ignore
        ].any(1)
        is_ignored &= values < 0.3
        is_known = is_inside[:, ~tensors.ignore].any(1) | (values > _MIN_REGRESSED_HEAT)
        boxes = tensors.boxes[nearest]
        deltas = encode_oriented_boxes(oriented_boxes, tensors.boxes)[nearest]
        box_weights = values * (values > _MIN_REGRESSED_HEAT) * tensors.scores[nearest]
        if instances.polygons:
            is_outlined = torch.from_numpy(instances.polygons.present & (instances.scores == 1))
            oriented_weights = box_weights * is_outlined[nearest]
    columns = heat, is_ignored, is_known, boxes, deltas, box_weights, oriented_weights
    return DenseTargets(*(column.unflatten(0, (height, width)) for column in columns))


def compute_dense_losses(output: DenseOutput, targets: DenseTargets) -> Losses:
    """Return the heatmap, box and oriented-box losses of a batch.

    An unlabelled cell is a negative, but a weak one where the head itself predicts a peak. So the head learns
    that the space between two objects is background, without learning that the objects are.
    """
    logits = output.logits
    with torch.no_grad():
        best_logits = logits.amax(3)
        is_peak = best_logits == functional.max_pool2d(best_logits, 3, 1, 1)
        is_near_peak = functional.max_pool2d(is_peak.float(), 5, 1, 2) > 0
        weights = (
            torch.where(is_near_peak & ~targets.is_known, _UNLABELLED_PEAK_WEIGHT, 1) * ~targets.is_ignored
        )
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets.heat, reduction="none")
    focal = cross_entropy * (logits.sigmoid() - targets.heat).square() * weights[..., None]

    cells = targets.box_weights.nonzero(as_tuple=True)
    box_weights = functional.normalize(targets.box_weights[cells], p=1, dim=0, eps=1)
    outline_weights = functional.normalize(targets.oriented_weights[cells], p=1, dim=0, eps=1)
    box_errors = generalized_box_iou_loss(output.decode_boxes(cells), targets.boxes[cells])
    oriented_errors = (output.oriented_deltas[cells] - targets.oriented_deltas[cells]).abs().sum(1)
    return {
        "heatmap": 2 * focal.sum() / targets.heat.sum().clamp(min=len(logits)),
        "box": 3 * (box_errors * box_weights).sum(),
        "oriented_box": 0.3 * (oriented_errors * outline_weights).sum(),
    }
