"""Oriented boxes as NumPy arrays: conversion to and from `Polygons`, IoU and NMS.

An oriented box is torchvision's `CXCYWHR` on the last axis: its centre's x and y, its width and its height in
pixels, and the angle in degrees by which its width axis is rotated counter-clockwise in the image.
"""

from dataclasses import replace

import numpy as np

from fsodkit.structures.boxes import Flags, Floats, Ints, compute_areas, compute_centres, compute_sizes
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons

ORIENTED_NMS_IOU = 0.25
"""Distinct objects' oriented boxes hardly overlap, and a small error of angle halves a duplicate's IoU."""
_EPSILON = 1e-6
_MAX_INFORMATIVE_FILL = 0.8
_DIRECTION_COUNT = 32
_POLYGONS_PER_CHUNK = 256
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def compute_oriented_boxes(instances: Instances) -> Floats:
    """Return the (N, 5) minimum rectangle of each instance's polygon, or its box if it has none."""
    boxes = instances.boxes
    oriented_boxes = np.column_stack([compute_centres(boxes), compute_sizes(boxes), np.zeros(len(boxes))])
    if instances.polygons:
        oriented_boxes[instances.polygons.present] = compute_minimum_rectangles(instances.polygons)
    return oriented_boxes


def find_informative_polygons(instances: Instances) -> Flags:
    """Return an (N,) mask of the instances whose polygon covers at most 80% of their box.

    That excludes a box stored as a polygon, also one that a reprojection has rotated slightly.
    """
    if not instances.polygons:
        return np.zeros(len(instances), bool)
    areas = instances.polygons.compute_exterior_areas()
    return (areas > 0) & (areas <= _MAX_INFORMATIVE_FILL * compute_areas(instances.boxes))


def compute_minimum_rectangles(polygons: Polygons) -> Floats:
    """Return the (P, 5) enclosing rectangles of least area of the P instances that are `present`.

    The angle is chosen among the edges of the hull of the extreme vertices in 32 directions. That is
    exact for a rectangle, and close for any other polygon.
    """
    present = polygons[polygons.present]
    boundaries = [*range(0, len(present), _POLYGONS_PER_CHUNK), len(present)]
    return np.concatenate([np.empty((0, 5)), *map(_fit_rectangles, present.split(boundaries))])


def compute_corners(oriented_boxes: Floats) -> Floats:
    """Return the (..., 4, 2) corners of (..., 5) `oriented_boxes`, clockwise in the image."""
    offsets = _CORNER_SIGNS * oriented_boxes[..., None, 2:4] / 2
    return oriented_boxes[..., None, :2] + offsets @ _compute_axes(np.radians(oriented_boxes[..., 4]))


def convert_to_polygons(oriented_boxes: Floats) -> Polygons:
    """Return (N, 5) `oriented_boxes` as rings of four vertices. A row of NaN gives no ring."""
    is_present = ~np.isnan(oriented_boxes).any(1)
    corners = compute_corners(oriented_boxes[is_present].astype(np.float64))
    return replace(Polygons.from_rings(corners), ring_counts=is_present.astype(np.int64))


def compute_oriented_iou(first: Floats, second: Floats) -> Floats:
    """Return the (...) IoU of each pair of (..., 5) oriented boxes. The two arguments broadcast.

    torchvision's rotated `box_iou` is wrong for some pairs that nearly coincide, so it would keep duplicates.
    """
    offsets = compute_corners(first) - second[..., None, :2]
    corners = offsets @ _compute_axes(np.radians(second[..., 4])).mT
    half_width = second[..., None, 2] / 2
    half_height = second[..., None, 3] / 2
    # By Green's theorem, the intersection is -∮ y dx along `first`, with x and y clamped to `second`.
    x = corners[..., 0]
    y = corners[..., 1]
    dx = np.roll(x, -1, -1) - x
    slopes = (np.roll(y, -1, -1) - y) / np.where(np.abs(dx) < _EPSILON, np.inf, dx)
    start_x = x.clip(-half_width, half_width)
    end_x = (x + dx).clip(-half_width, half_width)
    start_y = y + slopes * (start_x - x)
    end_y = y + slopes * (end_x - x)
    intersection = ((start_x - end_x) * _average_clamped(start_y, end_y, half_height)).sum(-1)
    union = first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - intersection
    iou: Floats = intersection / union.clip(_EPSILON)
    return iou


def apply_oriented_nms(oriented_boxes: Floats, scores: Floats, groups: Ints, iou_threshold: float) -> Ints:
    """Return the indices, by falling score, that non-maximum suppression keeps of (N, 5) `oriented_boxes`.

    A box is compared only with those whose circumcircles intersect its own.

    Args:
        scores: (N,).
        groups: (N,). Boxes of different groups never suppress each other.
    """
    order = np.argsort(-scores, kind="stable")
    ranked = oriented_boxes[order].astype(np.float64)
    groups = groups[order]
    radii = np.hypot(ranked[:, 2], ranked[:, 3]) / 2
    left_to_right = ranked[:, 0].argsort()
    sorted_x = ranked[left_to_right, 0]
    starts = sorted_x.searchsorted(ranked[:, 0] - radii - radii.max(initial=0))
    stops = sorted_x.searchsorted(ranked[:, 0] + radii + radii.max(initial=0))
    is_kept = np.ones(len(ranked), bool)
    for row in range(len(ranked)):
        if not is_kept[row]:
            continue
        others = left_to_right[starts[row] : stops[row]]
        others = others[(others > row) & is_kept[others] & (groups[others] == groups[row])]
        distances = np.hypot(*(ranked[others, :2] - ranked[row, :2]).T)
        others = others[distances < radii[others] + radii[row]]
        if len(others):
            is_kept[others] = compute_oriented_iou(ranked[others], ranked[row]) <= iou_threshold
    return order[is_kept]


def _average_clamped(start: Floats, end: Floats, limit: Floats) -> Floats:
    """Return the mean of the values from `start` to `end`, each clamped to ±`limit`."""

    def integrate(value: Floats) -> Floats:
        clamped = value.clip(-limit, limit)
        return clamped * (value - clamped / 2)

    is_constant = np.abs(end - start) < _EPSILON
    means = (integrate(end) - integrate(start)) / np.where(is_constant, 1, end - start)
    return np.where(is_constant, start.clip(-limit, limit), means)


def _compute_axes(angles: Floats) -> Floats:
    """Return (..., 2, 2) matrices whose rows are the width and height axes at `angles`, in radians."""
    cos = np.cos(angles)
    sin = np.sin(angles)
    return np.stack([cos, -sin, sin, cos], -1).reshape(*angles.shape, 2, 2)


def _fit_rectangles(polygons: Polygons) -> Floats:
    """Return `compute_minimum_rectangles` of `polygons` that are all present."""
    rows = np.arange(len(polygons))
    row_of_vertex = rows.repeat(polygons.ring_counts).repeat(polygons.vertex_counts)
    starts = row_of_vertex.searchsorted(rows)
    vertices = polygons.vertices
    directions = _compute_axes(np.linspace(0, 2 * np.pi, _DIRECTION_COUNT, endpoint=False))[:, 0]
    normalized = vertices
    # The second pass sees each polygon stretched to a square, so that a thin one loses no hull vertex.
    for _ in range(2):
        projections = normalized @ directions.T
        is_extreme = projections == np.maximum.reduceat(projections, starts)[row_of_vertex]
        hulls = vertices[np.maximum.reduceat(is_extreme * np.arange(len(vertices))[:, None], starts)]
        edges = np.roll(hulls, -1, 1) - hulls
        edge_angles = np.arctan2(-edges[..., 1], edges[..., 0])
        extents = np.ptp(_compute_axes(edge_angles) @ hulls.mT[:, None], axis=-1)
        angles = edge_angles[rows, extents.prod(-1).argmin(1)]
        axes = _compute_axes(angles)
        coordinates = np.matvec(axes[row_of_vertex], vertices)
        lows = np.minimum.reduceat(coordinates, starts)
        sizes = np.maximum.reduceat(coordinates, starts) - lows
        normalized = coordinates / sizes.clip(_EPSILON)[row_of_vertex]
    return np.column_stack([np.vecmat(lows + sizes / 2, axes), sizes, np.degrees(angles)])
