import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsodkit.inference.merge import merge_detections, rescore_unmatched_fragments
from fsodkit.inference.planning import plan_windows
from fsodkit.structures.boxes import compute_areas, compute_iou, intersect_boxes
from fsodkit.structures.instances import Instances

SIDE = 600
LEFT, RIGHT = (0, 0, 300, 300), (200, 0, 500, 300)


def merged(box, score, window, windows, overlap=100, label=0):
    """Sorted rows of box and score."""
    windows = np.array(windows, float)
    result = merge_detections(
        Instances.from_boxes(box, scores=score, labels=label), np.array(window, int), windows
    )
    scene = np.concatenate([windows[:, :2].min(0), windows[:, 2:].max(0)])
    rows = np.column_stack([result.instances.boxes, rescore_unmatched_fragments(result, scene, overlap)])
    return sorted(rows[rows[:, 4] > 0].round(6).tolist())


def across_seam(left, right):
    """Merge the `(x0, y0, x1, y1, score)` rows of two windows that share x 200 to 300."""
    rows = np.reshape([*left, *right], (-1, 5))
    return merged(rows[:, :4], rows[:, 4], [0] * len(left) + [1] * len(right), [LEFT, RIGHT])


def pieces(objects, windows):
    """What a perfect detector reports: each piece's box, object and window."""
    index, window = (axis.ravel() for axis in np.meshgrid(np.arange(len(objects)), np.arange(len(windows))))
    box = intersect_boxes(objects[index], windows[window].astype(float))
    seen = compute_areas(box) > 0
    return box[seen], index[seen], window[seen]


@st.composite
def packed_objects(draw):
    """Touching boxes, from slivers to most of the scene: the scene is split again and again."""
    cells = [[0, 0, SIDE, SIDE]]
    for _ in range(draw(st.integers(1, 40))):
        cell, axis = cells[draw(st.integers(0, len(cells) - 1))], draw(st.integers(0, 1))
        if cell[axis + 2] - cell[axis] > 1:
            cells.append(cell.copy())
            cell[axis + 2] = cells[-1][axis] = draw(st.integers(cell[axis] + 1, cell[axis + 2] - 1))
    return np.array(draw(st.lists(st.sampled_from(cells), min_size=1, unique_by=tuple)), float)


@settings(max_examples=150)
@given(
    packed_objects(),
    st.integers(128, 400),
    st.integers(32, 64),
    st.integers(0, 399),
    st.integers(0, 399),
    st.booleans(),
)
def test_shifting_the_grid_changes_no_box(objects, size, overlap, dx, dy, equal_scores):
    stride = size - overlap
    x, y = np.meshgrid(*(np.arange(-(shift % stride), SIDE - overlap, stride) for shift in (dx, dy)))
    windows = np.stack([x, y, x + size, y + size], -1).reshape(-1, 4).clip(0, SIDE)
    score = np.ones(len(objects)) if equal_scores else np.linspace(0.05, 1, len(objects)).round(3)
    box, index, window = pieces(objects, windows)
    assert merged(box, score[index], window, windows, overlap) == sorted(np.c_[objects, score].tolist())


def test_an_object_on_a_seam_gets_one_box_from_the_window_that_saw_it_whole():
    assert across_seam([(280, 50, 300, 90, 0.95)], [(281, 51, 340, 89, 0.8)]) == [[281, 51, 340, 89, 0.8]]


def test_boxes_that_one_window_told_apart_are_never_fused():
    pair = [(220, 50, 260, 90, 0.9), (224, 52, 264, 92, 0.8)]
    assert across_seam(pair, [(222, 51, 262, 91, 0.7)]) == [list(row) for row in pair]


def test_boxes_told_apart_are_not_fused_through_a_third_window():
    windows = [(0, 0, 300, 300), (100, 0, 400, 300), (150, 0, 450, 300)]
    x = np.array([200, 212, 202, 210])
    rows = merged(np.c_[x, x * 0 + 50, x + 60, x * 0 + 90], 0.9, [0, 0, 1, 2], windows)
    assert [row[0] for row in rows] == [200, 212]


def test_classes_are_merged_apart():
    assert len(merged([(220, 50, 260, 90)] * 2, 0.9, [0, 1], [LEFT, RIGHT], label=[0, 1])) == 2


def test_an_object_larger_than_the_overlap_is_joined_though_its_pieces_stop_short_of_the_edges():
    assert across_seam([(100, 50, 286, 120, 0.9)], [(213, 52, 420, 123, 0.7)]) == [[100, 50, 420, 123, 0.9]]


def test_a_slanted_object_is_joined_though_its_pieces_differ_in_height():
    assert across_seam([(130, 30, 300, 200, 0.9)], [(200, 100, 370, 270, 0.9)]) == [[130, 30, 370, 270, 0.9]]


def test_a_large_object_is_joined_when_one_of_four_windows_misses_it():
    windows = plan_windows(500, 500, 1, 300, 100)
    box, _, window = pieces(np.array([[120.0, 130, 390, 380]]), windows)
    assert merged(box[1:], 0.9, window[1:], windows) == [[120, 130, 390, 380, 0.9]]


def test_a_weak_box_that_fits_better_does_not_take_the_place_of_the_real_piece():
    rows = across_seam([(100, 50, 300, 120, 0.9)], [(203, 53, 420, 123, 0.9), (200, 50, 310, 120, 0.02)])
    assert [row for row in rows if row[4] > 0.1] == [[100, 50, 420, 123, 0.9]]


def test_a_weak_box_does_not_stretch_a_sure_one():
    assert across_seam([(190, 50, 280, 90, 0.9)], [(200, 50, 480, 90, 0.02)]) == [[190, 50, 280, 90, 0.9]]


def test_a_weak_piece_completes_an_object_that_is_cut():
    assert across_seam([(100, 50, 300, 90, 0.9)], [(200, 50, 330, 90, 0.1)]) == [[100, 50, 330, 90, 0.9]]


def test_a_poorly_drawn_piece_of_an_object_seen_whole_is_dropped():
    assert across_seam([(290, 50, 300, 58, 0.8)], [(270, 50, 350, 90, 0.9)]) == [[270, 50, 350, 90, 0.9]]


@pytest.mark.parametrize(("xmin", "score"), [(270, 0.4), (100, 0.8)])
def test_an_unconfirmed_piece_is_doubted_only_if_the_next_window_saw_all_of_it(xmin, score):
    assert across_seam([(xmin, 50, 300, 90, 0.8)], []) == [[xmin, 50, 300, 90, score]]


def test_nothing_merges_to_nothing():
    assert across_seam([], []) == []


def test_a_jittery_detector_with_false_boxes_gives_one_box_an_object_in_a_full_car_park():
    random = np.random.default_rng(0)
    x, y = (axis.ravel() for axis in np.meshgrid(np.arange(5, 1950, 23), np.arange(5, 1950, 47)))
    cars, windows = np.c_[x, y, x + 21, y + 44].astype(float), plan_windows(2000, 2000, 1, 500, 96)
    box, index, window = pieces(cars, windows)
    noticed = (compute_areas(box) == compute_areas(cars[index])) | (random.random(len(box)) < 0.7)
    box, window = box[noticed], window[noticed]
    score = np.r_[random.uniform(0.6, 1, len(box)), random.uniform(0.01, 0.1, len(box))]
    box = np.r_[
        box + random.uniform(-3, 3, box.shape), box + np.tile(random.uniform(-20, 20, (len(box), 2)), 2)
    ]
    box = intersect_boxes(box, windows[window := np.tile(window, 2)])
    real = compute_areas(box) > 0
    rows = np.array(merged(box[real], score[real], window[real], windows, 96))
    found = rows[rows[:, 4] >= 0.5, :4]
    column, row = (((found[:, :2] + found[:, 2:]) / 2 - 4) // (23, 47)).astype(int).T
    nearest = row * len(np.unique(x)) + column
    assert sorted(nearest) == list(range(len(cars)))
    assert compute_iou(found, cars[nearest]).min() > 0.55


def test_a_hundred_thousand_boxes_merge():
    x, y = (axis.ravel() for axis in np.meshgrid(np.arange(0, 3000, 10), np.arange(0, 1800, 10)))
    objects, windows = np.c_[x, y, x + 9, y + 9].astype(float), plan_windows(3000, 1800, 1, 640, 200)
    box, _, window = pieces(objects, windows)
    assert len(box) > 100_000
    result = merge_detections(Instances.from_boxes(box), window, windows.astype(float)).instances.boxes
    assert np.array_equal(result[np.lexsort(result.T)], objects)
