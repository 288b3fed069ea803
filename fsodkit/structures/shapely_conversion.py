"""Conversion between `Polygons` and arrays of shapely geometries."""

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from fsodkit.structures.boxes import Window
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons

type Geometries = NDArray[np.object_]
"""An (N,) array of shapely geometries, with None for a row that has none."""


def convert_from_shapely(geometries: Geometries) -> Polygons | None:
    """Return the rings of the polygons and multipolygons in `geometries`, or None if there is no ring."""
    if not geometries.astype(bool).any():
        return None
    parts, row_of_part = shapely.get_parts(geometries, return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    closed_counts = shapely.get_num_coordinates(rings).astype(np.int64)
    return Polygons(
        vertices=np.delete(shapely.get_coordinates(rings), closed_counts.cumsum() - 1, axis=0),
        vertex_counts=closed_counts - 1,
        is_hole=np.diff(part_of_ring, prepend=-1) == 0,
        ring_counts=np.bincount(row_of_part[part_of_ring], minlength=len(geometries)),
    )


def convert_to_shapely(instances: Instances) -> Geometries:
    """Return each instance's polygon, or its multipolygon if it has several exterior rings."""
    geometries = np.full(len(instances), None, object)
    polygons = instances.polygons
    if polygons is None or not len(polygons.vertices):
        return geometries
    counts = polygons.vertex_counts
    ends = counts.cumsum()
    closed = np.insert(polygons.vertices, ends, polygons.vertices[ends - counts], axis=0)
    rings = shapely.linearrings(closed, indices=np.repeat(np.arange(len(counts)), counts + 1))
    is_exterior = ~polygons.is_hole
    parts = shapely.polygons(rings, indices=is_exterior.cumsum() - 1)
    row_of_part = np.repeat(np.arange(len(instances)), polygons.ring_counts)[is_exterior]
    is_single = np.bincount(row_of_part)[row_of_part] == 1
    geometries[row_of_part[is_single]] = parts[is_single]
    if not is_single.all():
        shapely.multipolygons(parts[~is_single], indices=row_of_part[~is_single], out=geometries)
    return geometries


def get_window(region: shapely.Geometry) -> Window:
    """Return the smallest window of whole pixels that holds `region`."""
    x0, y0, x1, y1 = region.bounds
    return int(np.floor(x0)), int(np.floor(y0)), int(np.ceil(x1)), int(np.ceil(y1))
