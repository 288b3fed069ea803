"""Arithmetic on NumPy arrays of boxes.

A box is `xmin, ymin, xmax, ymax` on the last axis: continuous, zero-based, from the top-left pixel's corner.
Functions of two arrays work element by element, and broadcast.
"""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Flags = NDArray[np.bool_]

type Window = tuple[int, int, int, int]
"""`xmin, ymin, xmax, ymax` in whole pixels."""

OUTWARD = np.array([-1.0, -1.0, 1.0, 1.0])
"""Multiplying boxes by this makes each side's coordinate increase away from the box."""

_SUPERELLIPSE_EXPONENT = 1.6
"""1 would rotate a box as a rectangle, which inflates most objects; 2 as an ellipse, which shrinks some."""


def compute_sizes(boxes: Floats) -> Floats:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_centres(boxes: Floats) -> Floats:
    """Return the (..., 2) centres of (..., 4) `boxes`, as x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: Floats) -> Floats:
    """Return the (...) areas of (..., 4) `boxes`; 0 for a box whose corners are inverted."""
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def intersect_boxes(first: Floats, second: Floats) -> Floats:
    """Return the (..., 4) intersection of each pair. It has no area where the two are disjoint."""
    return np.minimum(first * OUTWARD, second * OUTWARD) * OUTWARD


def compute_iou(first: Floats, second: Floats) -> Floats:
    """Return the (...) intersection over union of each pair."""
    intersection = compute_areas(intersect_boxes(first, second))
    return intersection / (compute_areas(first) + compute_areas(second) - intersection).clip(1e-12)


def compute_ioa(first: Floats, second: Floats) -> Floats:
    """Return the (...) intersection of each pair over the area of `first`."""
    return compute_areas(intersect_boxes(first, second)) / compute_areas(first).clip(1e-12)


def convert_to_xywh(boxes: Floats) -> Floats:
    """Return (..., 4) `boxes` as COCO's `x, y, width, height`."""
    return np.concatenate([boxes[..., :2], compute_sizes(boxes)], -1)


def convert_from_xywh(xywh: Floats) -> Floats:
    """Return COCO's (..., 4) `x, y, width, height` as corners."""
    return np.concatenate([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]], -1)


def transform_sizes(sizes: Floats, matrix: Floats) -> Floats:
    """Estimate the (..., 2) box sizes of objects after the (2, 2) linear map `matrix`.

    An object is modelled as a superellipse inscribed in its box. The result is exact for right angles.
    """
    exponent = _SUPERELLIPSE_EXPONENT
    return (sizes**exponent @ (np.abs(matrix) ** exponent).T) ** (1 / exponent)


def transform_boxes(boxes: Floats, affine: Floats) -> Floats:
    """Return (N, 4) `boxes` after the (2, 3) `affine`, with sizes as `transform_sizes` estimates them."""
    matrix = affine[:, :2]
    offset = affine[:, 2]
    if matrix[0, 1] == matrix[1, 0] == 0 and matrix.min() >= 0:  # exact, so whole pixels stay whole
        return boxes * np.tile(matrix.diagonal(), 2) + np.tile(offset, 2)
    centres = compute_centres(boxes) @ matrix.T + offset
    half_sizes = transform_sizes(compute_sizes(boxes), matrix) / 2
    return np.hstack([centres - half_sizes, centres + half_sizes])
