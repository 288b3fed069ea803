"""From a segmenter's mask to a polygon, and from a polygon to an oriented box."""

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from fsodkit.formats.readers.segmentation import polygonize_mask
from fsodkit.structures.boxes import (
    OUTWARD,
    Flags,
    Floats,
    compute_centres,
    compute_iou,
    compute_sizes,
    intersect_boxes,
)
from fsodkit.structures.shapely_conversion import Geometries
from fsodkit.structures.shapes import transform_each

GRID_PX = 0.01
"""The precision of every output coordinate."""

_BOX_MARGIN = 0.2
"""How far a mask may extend beyond its box, as a fraction of the box's size."""
_MIN_BOX_IOU = 0.4
"""Between a box and the bounds of its mask, below which the two disagree."""
_INSIDE_PRIOR_LOGIT = 7
_OUTSIDE_PRIOR_LOGIT = 3
_MIN_HOLE_FRACTION = 0.05
_CONTACT_DISTANCE = 0.01
"""Within which a shape touches its rectangle, as a fraction of the rectangle's perimeter."""
_MIN_CONTACT_FRACTION = 0.45
_MIN_SYMMETRY_IOU = 0.55
_AXIS_ANGLES = np.radians(np.arange(0, 180, 3))
_MIN_CELL_COUNT = 128
_MAX_CELL_COUNT = 640
_MIN_TRIMMED_ASPECT_RATIO = 1.5
_TRIMMED_FRACTION = 0.01
"""Of a mask's area, on each long side of its rectangle."""
_STRIP_EDGES = np.linspace(0, 1, 33)


def extract_polygon(
    logits: NDArray[np.float32], window: Floats, box: Floats, image_box: Floats
) -> shapely.Polygon | None:
    """Return the largest region of a mask as a valid, simplified polygon; None if it disagrees with `box`.

    Args:
        logits: (S, S), positive inside the mask.
        window: (4,) the box that `logits` cover, in image pixels.
        box: (4,) the detection that prompted the mask.
        image_box: (4,) the image's bounds.
    """
    padded_box = box + OUTWARD * _BOX_MARGIN * np.tile(compute_sizes(box), 2)
    region = intersect_boxes(intersect_boxes(padded_box, window), image_box)
    size = compute_sizes(region)
    if size.min() <= 0:
        return None
    cell_px = size.max() / np.clip(2 * size.max(), _MIN_CELL_COUNT, _MAX_CELL_COUNT)
    cell_counts = np.ceil(size / cell_px).astype(int)
    source = (region - np.tile(window[:2], 2)) / np.tile(compute_sizes(window), 2) * len(logits)
    resampled = Image.fromarray(logits).resize(
        tuple(cell_counts), Image.Resampling.BILINEAR, tuple(source.clip(0, len(logits)))
    )
    regions = polygonize_mask(_add_box_prior(np.asarray(resampled), region, box) > 0, 0, 0)
    if regions is None:
        return None
    largest = max(shapely.get_parts(regions), key=shapely.area)
    holes = [
        ring for ring in largest.interiors if shapely.Polygon(ring).area > _MIN_HOLE_FRACTION * largest.area
    ]
    polygon = shapely.transform(
        shapely.Polygon(largest.exterior, holes), lambda xy: xy * size / cell_counts + region[:2]
    )
    tolerance_px = max(1.5 * cell_px, min(size.max() / 80, 1))
    polygon = shapely.set_precision(polygon.simplify(tolerance_px), GRID_PX)
    if polygon.is_empty or compute_iou(np.array(polygon.bounds), box) < _MIN_BOX_IOU:
        return None
    return polygon


def _add_box_prior(logits: NDArray[np.float32], region: Floats, box: Floats) -> Floats:
    """Return the (H, W) `logits` of `region`, raised inside `box` and lowered outside it.

    That decides only pixels that the segmenter is unsure of, such as shaded parts of a roof. The prior is
    weak for a mask that fills little of its box, as the box says little about a thin or diagonal object.
    """
    bounds = (region.reshape(2, 2) - compute_centres(box)) / (compute_sizes(box) / 2)
    x, y = (
        np.linspace(start, stop, 2 * count + 1)[1::2]
        for start, stop, count in zip(*bounds, logits.shape[::-1], strict=True)
    )
    fill = np.mean(logits > 0, where=np.maximum(abs(x), abs(y[:, None])) <= 1)
    squared_radii = np.hypot(x**2, y[:, None] ** 2)  # 1 on a squircle inscribed in the box
    weights = np.where(squared_radii < 1, _INSIDE_PRIOR_LOGIT, _OUTSIDE_PRIOR_LOGIT)
    return logits + weights * fill**2 * (1 - squared_radii)


def fit_rectangles(shapes: Geometries, ground_matrices: Floats, is_mask: Flags) -> Geometries:
    """Return the minimum rectangle of each of the N `shapes`, with right angles on the ground.

    `ground_matrices` are the (N, 2, 2) maps from pixels to the ground, which differ from a rotation and
    scaling where pixels are not square. The rectangles of the shapes in the (N,) `is_mask` disregard small
    protrusions from their long sides.

    A shape that touches its minimum rectangle only with its tips, as an aircraft does with a diagonal one,
    gets the minimum rectangle along its axis of symmetry, if it has one.
    """
    ground_shapes = transform_each(shapes, ground_matrices)
    rectangles = shapely.oriented_envelope(ground_shapes)
    perimeters = shapely.length(rectangles)
    padded = shapely.buffer(ground_shapes, _CONTACT_DISTANCE * perimeters, quad_segs=1)
    contacts = shapely.length(shapely.intersection(shapely.boundary(rectangles), padded))
    for row, shape in enumerate(ground_shapes):
        if contacts[row] < _MIN_CONTACT_FRACTION * perimeters[row]:
            rectangles[row] = _fit_symmetric_rectangle(shape) or rectangles[row]
        if is_mask[row]:
            rectangles[row] = _trim_width(rectangles[row], shape)
    rectangles = transform_each(rectangles, np.linalg.inv(ground_matrices))
    return shapely.transform(rectangles, lambda xy: xy.round(2))


def _trim_width(rectangle: shapely.Polygon, shape: shapely.Geometry) -> shapely.Polygon:
    """Return an elongated `rectangle` without the protrusions from the long sides of its `shape`.

    A mask's protrusions, such as shadows, only ever widen its minimum rectangle. Each long side is therefore
    extrapolated from a quantile of the area, which is exact for a rectangular `shape`.
    """
    corners = shapely.get_coordinates(rectangle)
    sides = corners[[1, 3]] - corners[0]
    lengths = np.linalg.norm(sides, axis=1)
    if lengths.max() < _MIN_TRIMMED_ASPECT_RATIO * lengths.min():
        return rectangle
    axes = sides[np.argsort(lengths)]
    normalized = shapely.transform(shape, lambda xy: (xy - corners[0]) @ np.linalg.inv(axes))
    areas = shapely.area(shapely.intersection(normalized, shapely.box(-1, -1, _STRIP_EDGES, 2)))
    quantiles = np.interp([_TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION], areas / areas[-1], _STRIP_EDGES)
    start, stop = quantiles.mean() + (quantiles - quantiles.mean()) / (1 - 2 * _TRIMMED_FRACTION)
    trimmed = shapely.box(max(start, 0), 0, min(stop, 1), 1)
    return shapely.transform(trimmed, lambda xy: xy @ axes + corners[0])


def _fit_symmetric_rectangle(shape: shapely.Geometry) -> shapely.Polygon | None:
    """Return the rectangle around `shape` along the axis that best mirrors it; None if no axis does."""
    centroid = shapely.get_coordinates(shape.centroid)
    centred = shapely.transform(shape, lambda xy: xy - centroid)
    cos = np.cos(_AXIS_ANGLES)
    sin = np.sin(_AXIS_ANGLES)
    rotations = np.column_stack([cos, sin, -sin, cos]).reshape(-1, 2, 2)
    mirrored = transform_each(np.full(len(rotations), centred), rotations.mT * (1, -1) @ rotations)
    intersections = shapely.area(shapely.intersection(centred, mirrored))
    iou = intersections / (2 * shape.area - intersections)
    if iou.max() < _MIN_SYMMETRY_IOU:
        return None
    rotation = rotations[iou.argmax()]
    envelope = shapely.transform(centred, lambda xy: xy @ rotation.T).envelope
    return shapely.transform(envelope, lambda xy: xy @ rotation + centroid)
