import numpy as np
import pytest
import shapely

from fsodkit.scenes.clipping import clip_to_windows
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely

WINDOWS = np.array([(0, 0, 100, 100), (80, 0, 180, 100)])


def clip(box=None, polygon=None, min_visible=0.5, **columns):
    boxes = Instances.from_boxes(
        box or polygon.bounds, polygons=convert_from_shapely(np.array([polygon])), ids=7, labels=2, **columns
    )
    return clip_to_windows(boxes, WINDOWS, min_visible)


def test_pieces_keep_their_object_and_a_small_one_is_an_ignore_region():
    pieces, counts = clip((90, 10, 130, 20))
    assert pieces.boxes.tolist() == [[90, 10, 100, 20], [10, 10, 50, 20]]
    assert (pieces.image_indices.tolist(), pieces.ids.tolist(), pieces.labels.tolist()) == (
        [0, 1],
        [7, 7],
        [2, 2],
    )
    assert (pieces.ignore.tolist(), pieces.areas.tolist()) == ([True, False], [100, 400])
    assert counts == {"pieces too cut to keep, marked as ignore regions": 1}
    assert not clip((90, 10, 130, 20), min_visible=0)[0].ignore.any()


def test_a_cut_objects_box_and_share_come_from_its_visible_outline():
    pieces, _ = clip(polygon=shapely.Polygon([(90, 10), (130, 10), (130, 50)]), areas=800)
    assert pieces.boxes.tolist() == [[90, 10, 100, 20], [10, 10, 50, 50]]
    assert pieces.areas.tolist() == [50, 800]
    assert convert_to_shapely(pieces)[1].equals(shapely.Polygon([(10, 10), (50, 10), (50, 50)]))


def test_an_outline_that_misses_the_window_leaves_nothing_though_its_box_enters():
    hook = shapely.box(100, 90, 110, 120) | shapely.box(90, 110, 110, 120)
    assert clip(polygon=hook)[0].image_indices.tolist() == [1]


def test_a_self_intersecting_outline_is_cut_too():
    pieces, _ = clip(polygon=shapely.Polygon([(60, 0), (100, 40), (100, 0), (60, 40)]), areas=800)
    assert pieces.boxes[1].tolist() == [0, 0, 20, 40]
    assert pieces.areas[1] == pytest.approx(400)


@pytest.mark.parametrize(("left", "dropped"), [(100, 0), (99.7, 1)])
def test_no_box_without_width_survives_clipping(left, dropped):
    pieces, counts = clip((left, 10, 120, 20), min_visible=0)
    assert pieces.image_indices.tolist() == [1]
    assert counts["pieces dropped as thinner than a pixel"] == dropped


def test_objects_that_no_tile_holds_are_counted():
    assert clip((0, 150, 10, 160))[1] == {"objects dropped as in no tile (on nodata, or without area)": 1}
    counts = clip((0, 60, 180, 140))[1]
    assert counts["objects longer than the overlap and whole in no tile (raise --overlap)"] == 1
    assert counts["objects left only as ignore regions (raise --overlap or --size)"] == 1
