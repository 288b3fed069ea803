import numpy as np
import shapely

from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely

TRIANGLE = shapely.Polygon([(0, 0), (4, 0), (4, 3)])
FRAME = shapely.box(10, 10, 20, 20) - shapely.box(12, 12, 14, 14)


def test_round_trip_preserves_parts_holes_and_missing_rows():
    geometries = np.array([None, TRIANGLE, shapely.MultiPolygon([FRAME, TRIANGLE]), None, FRAME, None])
    polygons = convert_from_shapely(geometries)
    assert polygons.ring_counts.tolist() == [0, 1, 3, 0, 2, 0]
    assert polygons.vertex_counts.tolist() == [3, 4, 4, 3, 4, 4]
    assert polygons.is_hole.tolist() == [False, False, True, False, False, True]
    restored = convert_to_shapely(Instances.from_boxes(np.zeros((6, 4)), polygons))
    assert shapely.to_wkb(restored).tolist() == shapely.to_wkb(geometries).tolist()


def test_rows_without_a_polygon_give_none():
    assert convert_from_shapely(np.array([None, shapely.Polygon()])) is None
    assert convert_to_shapely(Instances.from_boxes([(0, 0, 1, 1)])).tolist() == [None]
