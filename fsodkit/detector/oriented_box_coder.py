"""Regression deltas of oriented boxes, which are `CXCYWHR` as in `structures.oriented_boxes`.

An angle is a poor regression target: it wraps around, and swaps with the sides. The deltas here depend only
on the rectangle as a set of points, and continuously. They describe its covariance matrix, which is
R diag(width², height²) Rᵀ up to a factor, and the fourth harmonic of its angle, which orients a square.
"""

import torch
from torch import Tensor

from fsodkit.detector.boxes import compute_centres, compute_sizes

ORIENTED_DELTA_COUNT = 7
_MIN_SIDE_PX = 0.1
_MAX_DELTA = 4
_COVARIANCE_WEIGHT = 4
"""Of the covariance's angle against the fourth harmonic. They count equally at an aspect ratio of 1.6."""


def encode_oriented_boxes(oriented_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Return the (..., 7) deltas of (..., 5) `oriented_boxes` from their (..., 4) axis-aligned `boxes`.

    They are the centre's shift in box sizes (2), the log ratios of the standard deviations in x and y to the
    box's (2), the inverse tanh of the correlation, and the cosine and sine of four times the angle, which
    fade as the rectangle gets longer.
    """
    box_sizes = compute_sizes(boxes).clamp(min=_MIN_SIDE_PX)
    width, height = oriented_boxes[..., 2:4].clamp(min=_MIN_SIDE_PX).unbind(-1)
    angle = oriented_boxes[..., 4].deg2rad()
    mean = (width**2 + height**2) / 2
    half_difference = (width**2 - height**2) / 2
    cos = angle.cos()
    sin = angle.sin()
    deviations = torch.stack([(width * cos).hypot(height * sin), (width * sin).hypot(height * cos)], -1)
    covariance = -half_difference * (2 * angle).sin()
    correlation = (covariance / (width * height)).asinh()  # equal to its inverse tanh, without the pole
    squareness = 1 - (half_difference / mean) ** 2
    angle_terms = [correlation, squareness * (4 * angle).cos(), squareness * (4 * angle).sin()]
    shifts = (oriented_boxes[..., :2] - compute_centres(boxes)) / box_sizes
    return torch.cat([shifts, (deviations / box_sizes).log(), torch.stack(angle_terms, -1)], -1)


def decode_oriented_boxes(deltas: Tensor, boxes: Tensor) -> Tensor:
    """Return the (..., 5) oriented boxes, with angles within ±45°, that (..., 7) `deltas` make of `boxes`.

    Zero deltas give the (..., 4) `boxes` themselves.
    """
    deltas = deltas.clamp(-_MAX_DELTA, _MAX_DELTA)
    box_sizes = compute_sizes(boxes).clamp(min=_MIN_SIDE_PX)
    centres = compute_centres(boxes) + deltas[..., :2] * box_sizes
    x_deviation, y_deviation = (deltas[..., 2:4].exp() * box_sizes).unbind(-1)
    mean = (x_deviation**2 + y_deviation**2) / 2
    # The second harmonic: the elongation times the cosine and sine of twice the angle.
    cos2 = (x_deviation**2 - y_deviation**2) / (2 * mean)
    sin2 = -deltas[..., 4].tanh() * x_deviation * y_deviation / mean
    cos4 = deltas[..., 5] + _COVARIANCE_WEIGHT * (cos2**2 - sin2**2)
    sin4 = deltas[..., 6] + _COVARIANCE_WEIGHT * 2 * cos2 * sin2
    angle = sin4.atan2(cos4) / 4
    elongation = cos2 * (2 * angle).cos() + sin2 * (2 * angle).sin()
    sizes = (mean[..., None] * torch.stack([1 + elongation, 1 - elongation], -1)).clamp(min=0).sqrt()
    return torch.cat([centres, sizes.clamp(min=_MIN_SIDE_PX), angle.rad2deg()[..., None]], -1)
