import pytest
import torch

from fsodkit.detector.dense.calibration import SizeCalibration
from fsodkit.detector.dense.peaks import Peaks


def create_squares(sides, aspect=1.0):
    """Return squares around (100, 100), whose oriented boxes have the ratio `aspect` of width to length."""
    sides = torch.as_tensor(sides, dtype=torch.float32)[:, None]
    boxes = 100 + sides * torch.tensor([-0.5, -0.5, 0.5, 0.5])
    oriented_boxes = torch.tensor([100, 100, 0, 0, 30]) + sides * torch.tensor([0, 0, 1, aspect, 0])
    return Peaks(boxes, oriented_boxes, torch.ones(len(sides)), torch.zeros(len(sides), dtype=torch.long))


def calibrate(examples, detections):
    calibration = SizeCalibration(1)
    calibration.fit(examples, detections)
    return calibration(detections)


def get_sides(peaks):
    return (peaks.boxes[:, 2] - peaks.boxes[:, 0]).tolist()


@pytest.mark.parametrize(("example_power", "expected_power"), [(0.5, 1), (1.2, 1.2), (2, 1.3)])
def test_the_spread_of_sizes_widens_towards_the_examples(example_power, expected_power):
    ratios = torch.tensor([0.5, 1, 1, 1, 2])
    calibrated = calibrate(create_squares(32 * ratios**example_power), create_squares(32 * ratios))
    assert get_sides(calibrated) == pytest.approx((32 * ratios**expected_power).tolist(), rel=1e-4)


def test_the_mean_size_moves_part_of_the_way_about_the_centre():
    calibrated = calibrate(create_squares([20] * 5), create_squares([40] * 5))
    assert get_sides(calibrated) == pytest.approx([40 * 0.5**0.3] * 5, rel=1e-4)
    assert calibrated.oriented_boxes[0].tolist() == pytest.approx([100, 100, 32.49, 32.49, 30], rel=1e-4)


def test_oriented_boxes_narrow_to_the_aspect_ratio_of_the_examples():
    calibrated = calibrate(create_squares([40] * 5, aspect=0.25), create_squares([40] * 5, aspect=0.5))
    assert calibrated.oriented_boxes[0].tolist() == pytest.approx([100, 100, 40, 10, 30])


def test_four_examples_calibrate_nothing():
    assert get_sides(calibrate(create_squares([20] * 4), create_squares([40] * 5))) == [40] * 5
