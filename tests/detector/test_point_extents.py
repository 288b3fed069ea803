"""The choice among a point's candidate masks."""

import numpy as np
import pytest

from fsodkit.detector.point_extents import PointPrompts, estimate_boxes
from fsodkit.detector.segmenter import ImageSource
from tests.stub_segmenter import StubSegmenter


def estimate_sides(nested_sides, drawn_sizes=()):
    """Return the side chosen for each point, which lies in concentric squares of these sides."""
    pixels = np.zeros((200, 200 * len(nested_sides), 3), np.uint8)
    points = np.array([(100 + 200 * index, 100) for index in range(len(nested_sides))])
    for (x, y), sides in zip(points, nested_sides, strict=True):
        for channel, side in enumerate(sides):
            pixels[y - side // 2 : y + side // 2, x - side // 2 : x + side // 2, channel] = 255
    prompts = PointPrompts(points.astype(float), np.zeros(len(points), int), np.ones(len(points)))
    images = ImageSource.from_arrays([pixels])
    boxes, _ = estimate_boxes(StubSegmenter(), images, prompts, np.array(drawn_sizes))
    return boxes[:, 2] - boxes[:, 0]


def test_points_take_the_size_that_their_class_shares():
    assert estimate_sides([(10, 40), (44, 130), (36,), (12, 42, 120)]) == pytest.approx(
        [40, 44, 36, 42], abs=2
    )


@pytest.mark.parametrize("side", [16, 60])
def test_box_examples_set_the_size(side):
    assert estimate_sides([(16, 60)] * 2, [side]) == pytest.approx([side, side], abs=2)
