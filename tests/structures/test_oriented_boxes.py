import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import (
    apply_oriented_nms,
    compute_corners,
    compute_minimum_rectangles,
    compute_oriented_boxes,
    compute_oriented_iou,
    convert_to_polygons,
)
from fsodkit.structures.shapely_conversion import convert_from_shapely


def draw_oriented_boxes(rng, count, extent_px=100):
    return rng.uniform((0, 0, 4, 4, -180), (extent_px, extent_px, 60, 60, 180), (count, 5))


def convert_to_shapes(oriented_boxes):
    return shapely.polygons(compute_corners(np.asarray(oriented_boxes, np.float64)))


def compute_shape_iou(first, second):
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def test_a_positive_angle_is_counter_clockwise_in_the_image():
    corners = compute_corners(np.array([[10.0, 20, 10, 5, np.degrees(np.arctan2(3, 4))]]))
    assert corners[0] == pytest.approx(np.array([[4.5, 21], [12.5, 15], [15.5, 19], [7.5, 25]]))


def test_a_row_without_a_polygon_gives_its_box():
    polygons = convert_to_polygons(np.array([[np.nan] * 5, [10, 20, 10, 4, 30]]))
    assert polygons.ring_counts.tolist() == [0, 1]
    oriented_boxes = compute_oriented_boxes(Instances.from_boxes([[0, 0, 4, 2], [4, 15, 16, 25]], polygons))
    assert oriented_boxes[0].tolist() == [2, 1, 4, 2, 0]
    assert sorted(oriented_boxes[1, 2:4]) == pytest.approx([4, 10])
    assert compute_minimum_rectangles(polygons[:1]).shape == (0, 5)


@given(st.integers(0, 10_000))
def test_minimum_rectangles_agree_with_shapely(seed):
    rng = np.random.default_rng(seed)
    rings = rng.normal(size=(300, 2, 9, 2)) * rng.uniform(1, 30, (300, 1, 1, 2)) @ rng.normal(size=(2, 2))
    shapes = shapely.multipolygons(shapely.polygons(rings + 1000))
    rectangles = shapely.polygons(compute_corners(compute_minimum_rectangles(convert_from_shapely(shapes))))
    assert shapely.covers(shapely.buffer(rectangles, 1e-6), shapely.convex_hull(shapes)).all()
    ratios = shapely.area(rectangles) / shapely.area(shapely.oriented_envelope(shapes))
    assert np.median(ratios) < 1.02
    assert ratios.max() < 1.1


@given(st.integers(0, 10_000), st.sampled_from([0, 1e-9, 1e-6, 1e-3, 20]), st.booleans())
def test_iou_agrees_with_shapely_also_for_coincident_edges(seed, noise, is_axis_aligned):
    rng = np.random.default_rng(seed)
    first = draw_oriented_boxes(rng, 100)
    if is_axis_aligned:
        first[:, 4] = 0
    second = first[:, [0, 1, 3, 2, 4]] + (0, 0, 0, 0, 90) + noise * rng.random((100, 5))
    expected = compute_shape_iou(convert_to_shapes(first), convert_to_shapes(second)) if noise > 1e-6 else 1
    assert compute_oriented_iou(first, second) == pytest.approx(expected, abs=1e-5)


def test_nms_keeps_slanted_neighbours_and_removes_duplicates():
    oriented_boxes = np.array([[50.0, 50, 60, 6, 45], [55, 55, 60, 6, 45], [50, 50, 6, 60, -45]])
    scores = np.array([0.5, 0.7, 0.9])
    assert apply_oriented_nms(oriented_boxes, scores, np.zeros(3), 0.5).tolist() == [2, 1]
    assert apply_oriented_nms(oriented_boxes, scores, np.arange(3), 0.5).tolist() == [2, 1, 0]
    assert apply_oriented_nms(oriented_boxes[:0], scores[:0], scores[:0], 0.5).tolist() == []


@given(st.integers(0, 10_000))
def test_nms_agrees_with_an_exhaustive_search_by_shapely(seed):
    rng = np.random.default_rng(seed)
    oriented_boxes = np.repeat(draw_oriented_boxes(rng, 15), 2, 0)
    oriented_boxes += rng.normal(size=(30, 5)) * rng.choice([0, 1e-5, 1e-3, 1], (30, 1))
    scores = rng.random(30)
    shapes = convert_to_shapes(oriented_boxes)
    expected = []
    for row in np.argsort(-scores).tolist():
        if (compute_shape_iou(shapes[expected], shapes[row]) <= 0.3).all():
            expected.append(row)
    kept = apply_oriented_nms(oriented_boxes, scores, np.zeros(30), 0.3)
    assert kept.tolist() == expected
