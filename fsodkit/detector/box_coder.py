"""Faster R-CNN's box deltas: the shift of the centre in anchor sizes, and the log ratio of the sizes."""

import math

import torch
from torch import Tensor

from fsodkit.detector.boxes import compute_centres, compute_sizes

_MAX_LOG_RATIO = math.log(1000 / 16)


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) deltas that turn (..., 4) `anchors` into `boxes`."""
    anchor_sizes = compute_sizes(anchors)
    shifts = (compute_centres(boxes) - compute_centres(anchors)) / anchor_sizes
    return torch.cat([shifts, (compute_sizes(boxes) / anchor_sizes).log()], -1)


def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) boxes that (..., 4) `deltas` make of `anchors`."""
    anchor_sizes = compute_sizes(anchors)
    centres = compute_centres(anchors) + deltas[..., :2] * anchor_sizes
    half_sizes = deltas[..., 2:].clamp(max=_MAX_LOG_RATIO).exp() * anchor_sizes / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)
