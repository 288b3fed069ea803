import numpy as np
import pytest

from fsodkit.methods.presence import find_absent_classes
from fsodkit.structures.instances import Instances


def create_detections(*scores, label=1):
    return Instances.from_boxes(np.zeros((len(scores), 4)), scores=scores, labels=label)


@pytest.mark.parametrize(
    ("windows", "absent"),
    [
        ([create_detections()], [1]),
        ([create_detections(0.95, 0.95, 0.85)], [1]),
        ([create_detections(0.95), create_detections(), create_detections(0.95, 0.95)], []),
        ([create_detections(0.95, 0.95, 0.95, label=0)], [1]),
        ([create_detections(*[0.75] * 26), create_detections(0.95, 0.95, 0.95)], []),
        ([create_detections(*[0.75] * 28), create_detections(0.95, 0.95, 0.95)], [1]),
        ([create_detections(*[0.65] * 99), create_detections(0.95, 0.95, 0.95)], []),
    ],
)
def test_a_class_needs_three_confident_detections_that_are_a_tenth_of_its_labels(windows, absent):
    assert find_absent_classes(windows, range(1, 2), label_score=0.7, confident_score=0.9) == absent


def test_windows_are_consumed_only_until_every_class_is_present():
    confident = [0.95] * 3
    windows = [
        create_detections(*confident),
        create_detections(*[0.75] * 99),
        create_detections(*confident, label=2),
        create_detections(),
    ]
    assert find_absent_classes(windows, range(1, 4), label_score=0.7, confident_score=0.9) == [3]
    unread = iter(windows)
    assert (
        find_absent_classes(unread, range(1, 3), label_score=0.7, confident_score=0.9) == []
        and len(list(unread)) == 1
    )
