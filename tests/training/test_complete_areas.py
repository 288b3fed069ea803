"""Complete areas in the windows that training samples."""

from dataclasses import replace

import numpy as np
import shapely

from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely
from fsodkit.training.images import LabelledImage
from fsodkit.training.window_selection import select_windows


def create_image(area, size=100):
    pixels = np.random.default_rng(0).integers(0, 255, (size, size, 3), np.uint8)
    image = LabelledImage.from_array(pixels, Instances.from_boxes())
    return replace(image, complete_area=convert_from_shapely(np.array([area])))


def test_contains_matches_shapely_after_a_crop():
    rng = np.random.default_rng(0)
    for _ in range(20):
        discs = shapely.buffer(shapely.points(rng.uniform(0, 100, (12, 2))), rng.uniform(5, 25, 12))
        area = shapely.union_all(discs[:8]) - shapely.union_all(shapely.buffer(discs[8:], -4))
        points = rng.uniform(0, 70, (500, 2))
        cropped = create_image(area).crop((10, 20, 80, 90)).complete_area
        expected = shapely.contains_xy(area, *(points + np.array([10, 20])).T)
        assert cropped.contains(points).tolist() == expected.tolist()


def test_crop_outside_the_area_or_inside_its_hole_has_none():
    image = create_image(shapely.box(0, 0, 60, 60) - shapely.box(10, 10, 50, 50))
    assert image.crop((20, 20, 40, 40)).complete_area is None
    assert image.crop((60, 0, 100, 100)).complete_area is None
    assert image.crop((40, 40, 100, 100)).complete_area.compute_total_area() == 300


def test_windows_with_the_largest_complete_areas_are_selected_once():
    image = create_image(shapely.box(0, 0, 25, 10))
    windows = [image.crop((x, y, x + 10, y + 10)) for y in range(0, 100, 10) for x in range(0, 100, 10)]
    for seed in range(5):
        selected = [window.window for window in select_windows(windows, 400, np.random.default_rng(seed))]
        assert selected[:2] == [(0, 0, 10, 10), (10, 0, 20, 10)]
        assert len(set(selected)) == len(selected) == 4
    assert len(select_windows(windows, 1e6, np.random.default_rng(0))) == 100
