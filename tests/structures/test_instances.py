import subprocess
import sys

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.polygons import Polygons

DIAMOND = [(10, 0), (20, 10), (10, 20), (0, 10)]


def create_polygons(*rings):
    """One instance for each ring; an empty ring is an instance without a polygon."""
    counts = np.array([len(ring) for ring in rings if len(ring)], np.int64)
    vertices = np.array([vertex for ring in rings for vertex in ring], float).reshape(-1, 2)
    return Polygons(vertices, counts, np.zeros(len(counts), bool), np.array([min(len(r), 1) for r in rings]))


def test_selecting_and_concatenating_keep_each_polygon_with_its_row():
    triangle = [(0, 0), (4, 0), (0, 4)]
    boxes = [[0, 0, 20, 20], [1, 1, 2, 2], [0, 0, 4, 4]]
    instances = Instances.from_boxes(boxes, create_polygons(DIAMOND, [], triangle), image_indices=[1, 0, 1])
    joined = Instances.concatenate([Instances.from_boxes([5, 5, 6, 6]), instances[np.array([2, 1, 0])]])
    assert joined.ids.tolist() == [1, 3, 2, 1]
    assert joined.polygons.present.tolist() == [False, True, False, True]
    assert joined.polygons.compute_bounds().tolist() == [[0, 0, 4, 4], [0, 0, 20, 20]]
    first, second = joined.split_by_image(2)
    assert (len(first), len(first.polygons.vertices)) == (2, 0)
    assert second.polygons.vertices.tolist() == [*map(list, triangle), *map(list, DIAMOND)]


def test_a_rotated_box_follows_its_polygon_and_is_estimated_without_one():
    instances = Instances.from_boxes([[0, 0, 20, 20]] * 2, create_polygons(DIAMOND, []))
    rotated = instances.transform([[1, -1, 0], [1, 1, 0]])  # 45 degrees, and a scale of root 2
    assert rotated.boxes[0].tolist() == [-10, 10, 10, 30]
    assert rotated.boxes[1] == pytest.approx([-15.42, 4.58, 15.42, 35.42], abs=0.01)
    assert rotated.areas.tolist() == [800, 800]


def test_clipping_drops_empty_boxes_and_ignores_truncated_objects_but_not_negatives():
    boxes = [[-5, 0, 15, 10], [-18, 0, 2, 10], [-18, 0, 2, 10], [0, -10, 10, 0], [30, 0, 40, 10]]
    origin = [Origin.ANNOTATION, Origin.ANNOTATION, Origin.NEGATIVE, Origin.ANNOTATION, Origin.ANNOTATION]
    clipped = Instances.from_boxes(boxes, origin=origin).clip((0, 0, 20, 20), min_visible=0.4)
    assert clipped.boxes.tolist() == [[0, 0, 15, 10], [0, 0, 2, 10], [0, 0, 2, 10]]
    assert clipped.ignore.tolist() == [False, True, False]


@given(st.integers(-5, 19), st.integers(-5, 19), st.integers(1, 25), st.integers(1, 25))
def test_a_clipped_polygon_equals_shapelys_intersection(x, y, width, height):
    window = (x + 0.25, y + 0.5, x + width + 0.25, y + height + 0.5)
    clipped = Instances.from_boxes([0, 0, 20, 20], create_polygons(DIAMOND)).clip(window)
    expected = shapely.Polygon(DIAMOND).intersection(shapely.box(*window))
    assert len(clipped) == (expected.area > 0)
    if len(clipped):
        assert clipped.boxes[0] == pytest.approx(expected.bounds)
        assert shapely.Polygon(clipped.polygons.vertices).area == pytest.approx(expected.area)


def test_tensors_round_trip():
    tensors = Instances.from_boxes([[0, 1, 2, 3], [4, 5, 6, 8]], labels=[7, 9]).to(torch.device("cpu"))
    assert tensors.boxes.dtype == torch.float32
    arrays = Instances.concatenate([tensors[tensors.labels == 9], tensors]).to_numpy()
    assert (arrays.labels.tolist(), arrays.areas.tolist()) == ([9, 7, 9], [6, 4, 6])


def test_arrays_need_neither_torch_nor_shapely():
    script = (
        "import sys; from fsodkit.structures.instances import Instances;"
        "Instances.concatenate([Instances.from_boxes([0, 0, 1, 1])]).translate(1, 1).clip((0, 0, 9, 9));"
        "print(sorted({'torch', 'shapely'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_box_that_is_not_the_bounds_of_its_polygon_survives_flips_and_clipping():
    instances = Instances.from_boxes([2, 2, 18, 18], create_polygons(DIAMOND))
    flipped = instances.transform([[0, -2, 40], [1, 0, 0]])
    assert flipped.clip((0, 0, 38, 30)).boxes[0] == pytest.approx([4, 2, 36, 18])


def test_a_tensor_of_one_index_selects_a_polygon():
    instances = Instances.from_boxes([[1, 1, 2, 2], [0, 0, 20, 20]], create_polygons([], DIAMOND))
    selected = instances.to(torch.device("cpu"))[torch.tensor([1])]
    assert selected.polygons.compute_exterior_areas().tolist() == [200]
