import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.inference.planning import plan_windows


def test_small_image_is_one_window():
    assert plan_windows(1000, 700, 1, 1280, 200).tolist() == [[0, 0, 1000, 700]]


def test_windows_shrink_to_just_cover_the_scene():
    assert plan_windows(1400, 500, 1, 1280, 200).tolist() == [[0, 0, 800, 500], [600, 0, 1400, 500]]


def test_window_and_overlap_are_in_model_pixels():
    assert plan_windows(1000, 100, 2, 1280, 200).tolist() == [[0, 0, 550, 100], [450, 0, 1000, 100]]


def test_elongated_scene_is_split_along_its_length_without_padding():
    windows = plan_windows(6402, 525, 1, 1280, 200)
    assert windows[:, [1, 3]].tolist() == [[0, 525]] * 6
    assert windows[[0, -1]][:, [0, 2]].tolist() == [[0, 1234], [5168, 6402]]


@given(st.integers(1, 30_000), st.floats(0.1, 8), st.integers(128, 2000), st.floats(0.02, 0.5))
def test_windows_cover_every_pixel_with_the_overlap(width, scale, window_size, overlap_fraction):
    overlap = int(window_size * overlap_fraction)
    start, _, end, _ = plan_windows(width, 1, scale, window_size, overlap).T
    assert (start[0], end[-1]) == (0, width)
    assert (np.diff(start) > 0).all()
    assert ((end[:-1] - start[1:]) * scale >= overlap - 1e-9).all()
    assert ((end - start) * scale <= window_size + 1e-9).all()
