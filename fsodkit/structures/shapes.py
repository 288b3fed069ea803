"""The shapes of instances as shapely geometries: polygons, oriented boxes and COCO's rings."""

import numpy as np
lazy import shapely

from fsodkit.structures.boxes import Flags, Floats, compute_centres
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import Geometries, convert_to_shapely

_CLOSED_QUADRILATERAL_VERTEX_COUNT = 5


def build_shapes(instances: Instances) -> Geometries:
    """Return each instance's polygon, or its box if it has none."""
    shapes = convert_to_shapely(instances)
    is_box = shapely.is_missing(shapes)
    shapes[is_box] = shapely.box(*instances.boxes[is_box].T)
    return shapes


def build_geometries(instances: Instances, geometry: str) -> Geometries:
    """Return each instance as the `geometry` `box`, `oriented` (a quadrilateral), `polygon` or `point`."""
    if geometry == "box":
        return shapely.box(*instances.boxes.T)
    if geometry == "point":
        return shapely.points(compute_centres(instances.boxes))
    shapes = build_shapes(instances)
    return convert_to_quadrilaterals(shapes) if geometry == "oriented" else shapes


def find_quadrilaterals(shapes: Geometries) -> Flags:
    """Return the (N,) mask of the `shapes` that have four vertices."""
    return shapely.get_num_coordinates(shapes) == _CLOSED_QUADRILATERAL_VERTEX_COUNT


def convert_to_quadrilaterals(shapes: Geometries) -> Geometries:
    """Return `shapes`, with each that is not a quadrilateral replaced by its minimum rectangle."""
    quadrilaterals = shapes.copy()
    rows = ~find_quadrilaterals(shapes)
    quadrilaterals[rows] = shapely.oriented_envelope(shapes[rows])
    return quadrilaterals


def transform_each(shapes: Geometries, matrices: Floats) -> Geometries:
    """Return each of the N `shapes` after its own linear map, of the (N, 2, 2) `matrices`."""
    rows = np.repeat(np.arange(len(shapes)), shapely.get_num_coordinates(shapes))
    return shapely.transform(shapes, lambda xy: np.matvec(matrices[rows], xy))


def list_rings(shape: shapely.Geometry, point_radius: float) -> list[Floats]:
    """Return the (V, 2) closed rings that draw `shape`. A point is a circle of `point_radius`."""
    if isinstance(shape, shapely.Point):
        shape = shape.buffer(point_radius, quad_segs=3)
    return [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(shape))]


def list_coco_rings(shape: shapely.Geometry) -> list[Floats]:
    """Return the (V, 2) vertices of each part of the polygon or multipolygon `shape`.

    COCO has no holes, so each hole is joined to its part's exterior by a slit of no width.
    """
    if isinstance(shape, shapely.MultiPolygon):
        return [ring for part in shape.geoms for ring in list_coco_rings(part)]
    if not shapely.get_num_interior_rings(shape):
        return [shapely.get_coordinates(shape)[:-1]]
    ring, *holes = map(shapely.get_coordinates, shapely.get_rings(shapely.orient_polygons(shape)))
    for hole in holes:
        nearest = np.linalg.norm(ring - hole[0], axis=1).argmin()
        ring = np.concatenate([ring[: nearest + 1], hole, ring[nearest:]])
    return [ring[:-1]]
