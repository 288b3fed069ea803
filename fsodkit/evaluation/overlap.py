"""How well a detection agrees with an object: by box IoU, rotated IoU, mask IoU or centre distance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
lazy from pycocotools import mask as coco_mask

from fsodkit.errors import InputError
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.boxes import (
    OUTWARD,
    Floats,
    Ints,
    compute_centres,
    compute_ioa,
    compute_iou,
    compute_sizes,
)
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import Geometries
from fsodkit.structures.shapes import build_shapes, convert_to_quadrilaterals, list_coco_rings
from fsodkit.structures.spatial_index import find_intersecting_pairs

_MAX_MASK_SIDE_PX = 46_000
"""pycocotools indexes the pixels of a mask with a signed 32-bit integer."""


class Overlaps(NamedTuple):
    """P pairs of a detection and an object in one image."""

    detection_rows: Ints
    object_rows: Ints
    iou: Floats
    """(P,). For points it is 1 - distance / (2 × max distance), which is 0.5 at the max distance."""
    ioa: Floats
    """(P,) the fraction of the detection that is inside the object."""


@dataclass(frozen=True)
class OverlapMeasure:
    """The comparison of `geometry`. An instance that has no polygon is compared as its box."""

    geometry: Geometry = "box"
    images: Sequence[Image] = ()
    """Masks are clipped to those of known size."""
    max_distances_px: Floats | None = None
    """For points, the (image count,) distance within which centres match. None: half an object's size."""
    max_distance: str | None = None
    """That distance as text, such as `6m`."""

    @property
    def description(self) -> str:
        """What detections are matched by, for a table's caption."""
        limit = self.max_distance or "half the object's size"
        names = {"box": "box IoU", "oriented": "rotated IoU", "polygon": "mask IoU"}
        return names.get(self.geometry, f"centre distance, within {limit}")

    def find_overlaps(self, detections: Instances, objects: Instances) -> Iterator[Overlaps]:
        """Yield one or more batches of the pairs that may overlap. A detection's pairs are in one batch."""
        if self.geometry == "point":
            return self._find_point_overlaps(detections, objects)
        if self.geometry == "box":
            return _find_box_overlaps(detections, objects)
        return self._find_shape_overlaps(detections, objects)

    def _find_point_overlaps(self, detections: Instances, objects: Instances) -> Iterator[Overlaps]:
        points = compute_centres(detections.boxes)
        centres = compute_centres(objects.boxes)
        half_sizes = compute_sizes(objects.boxes) / 2
        if self.max_distances_px is None:
            max_distances = half_sizes.mean(1)
        else:
            max_distances = self.max_distances_px[objects.image_indices]
        search_boxes = np.tile(centres, 2) + OUTWARD * np.tile(half_sizes.clip(2 * max_distances[:, None]), 2)
        for rows, object_rows in find_intersecting_pairs(
            np.tile(points, 2), search_boxes, detections.image_indices, objects.image_indices
        ):
            offsets = points[rows] - centres[object_rows]
            similarity = 1 - np.hypot(*offsets.T) / (2 * max_distances[object_rows]).clip(1e-12)
            is_inside = (np.abs(offsets) <= half_sizes[object_rows]).all(1)
            yield Overlaps(rows, object_rows, similarity.clip(0), is_inside.astype(np.float64))

    def _find_shape_overlaps(self, detections: Instances, objects: Instances) -> Iterator[Overlaps]:
        shapes = build_shapes(detections)
        object_shapes = build_shapes(objects)
        if self.geometry == "oriented":
            shapes = convert_to_quadrilaterals(shapes)
            object_shapes = np.where(objects.ignore, object_shapes, convert_to_quadrilaterals(object_shapes))
        for rows, object_rows in find_intersecting_pairs(
            shapely.bounds(shapes),
            shapely.bounds(object_shapes),
            detections.image_indices,
            objects.image_indices,
        ):
            first = shapes[rows]
            second = object_shapes[object_rows]
            if self.geometry == "oriented":
                areas = shapely.area([first, second, shapely.intersection(first, second)])
            else:
                images = [self.images[index] for index in detections.image_indices[rows]]
                areas = _count_mask_pixels(first, second, images)
            first_areas, second_areas, intersections = areas
            iou = intersections / (first_areas + second_areas - intersections).clip(1e-12)
            yield Overlaps(rows, object_rows, iou, intersections / first_areas.clip(1e-12))


BOX_OVERLAP = OverlapMeasure()


def _find_box_overlaps(detections: Instances, objects: Instances) -> Iterator[Overlaps]:
    for rows, object_rows in find_intersecting_pairs(
        detections.boxes, objects.boxes, detections.image_indices, objects.image_indices
    ):
        boxes = detections.boxes[rows]
        object_boxes = objects.boxes[object_rows]
        yield Overlaps(rows, object_rows, compute_iou(boxes, object_boxes), compute_ioa(boxes, object_boxes))


def _count_mask_pixels(first: Geometries, second: Geometries, images: Sequence[Image]) -> Floats:
    """Return the (3, P) pixel counts of the `first` masks, the `second` masks and their intersections.

    pycocotools rasterizes each pair in the window of their image that holds both, so any scene size will do.
    """
    counts = np.zeros((3, len(first)))
    bounds = np.maximum(shapely.bounds(first) * OUTWARD, shapely.bounds(second) * OUTWARD)
    limits = np.reshape([(image.width or np.inf, image.height or np.inf) * 2 for image in images], (-1, 4))
    windows = (np.ceil(bounds + 1) * OUTWARD).clip(0, limits)
    if (extents := compute_sizes(bounds * OUTWARD)).max(initial=0) > _MAX_MASK_SIDE_PX:
        raise InputError(
            f"{images[int(extents.max(1).argmax())].path}: a shape spans {extents.max():,.0f} px, above the "
            f"limit of {_MAX_MASK_SIDE_PX:,} px for mask IoU. Correct it, or use --geometry oriented."
        )
    sizes = compute_sizes(windows).astype(int)
    for pair in np.flatnonzero(sizes.all(1)):
        width, height = sizes[pair].tolist()
        masks = []
        for shape in (first[pair], second[pair]):
            rings = [_translate_ring(ring, windows[pair, :2]) for ring in list_coco_rings(shape)]
            masks.append(coco_mask.merge(coco_mask.frPyObjects(rings, height, width)))
        counts[:, pair] = coco_mask.area([*masks, coco_mask.merge(masks, intersect=True)])
    return counts


def _translate_ring(ring: Floats, origin: Floats) -> list[float]:
    """Return the (V, 2) `ring` as a flat list, relative to the whole pixel `origin`.

    pycocotools rounds to a fifth of a pixel. Rounding first keeps the translation from changing a tie.
    """
    rounded = np.where(ring > 0, np.floor(5 * ring + 0.5) / 5, ring)
    coordinates: list[float] = (rounded - origin).ravel().tolist()
    return coordinates
