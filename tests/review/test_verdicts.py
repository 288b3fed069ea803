import numpy as np
import pytest

from fsodkit.review.features import Feature, Role
from fsodkit.review.verdicts import SceneDetections, compute_typical_sizes, expand_points
from fsodkit.structures.instances import Instances

# The first two are adjacent objects whose boxes have an IoU of 0.6.
DETECTIONS = SceneDetections(
    Instances.from_boxes([(0, 0, 20, 20), (5, 0, 25, 20), (50, 0, 70, 20)], scores=[0.9, 0.8, 0.7])
)


@pytest.mark.parametrize(
    ("role", "box", "expected"),
    [
        (Role.REJECTS, (5, 0, 25, 20), [1]),
        (Role.EXAMPLES, (51, 1, 71, 21), [2]),
        (Role.EXAMPLES, (50, 0, 58, 20), []),
        (Role.EXAMPLES, (62, 12, 62, 12), [2]),
        (Role.REJECTS, (68, 10, 68, 10), []),
        (Role.COMPLETE, (12, 0, 61, 11), [1, 2]),
        (Role.TRUTH, (50, 0, 70, 20), []),
    ],
)
def test_feature_settles_its_own_detections(role, box, expected):
    assert np.flatnonzero(DETECTIONS.find_reviewed([Feature.from_box(role, 0, box)])).tolist() == expected


def test_scene_without_detections_has_none_reviewed():
    features = [Feature.from_box(role, 0, (0, 0, 9, 9)) for role in Role]
    assert SceneDetections(Instances.from_boxes()).find_reviewed(features).tolist() == []


def test_point_takes_its_detection_or_the_typical_size():
    objects = Instances.from_boxes(
        [(61, 11, 61, 11), (100, 100, 100, 100), (200, 0, 210, 30)], labels=[0, 1, 0]
    )
    boxes = expand_points(objects, DETECTIONS, compute_typical_sizes(objects, 2)).boxes
    assert boxes.tolist() == [[50, 0, 70, 20], [95, 85, 105, 115], [200, 0, 210, 30]]


def test_point_beside_a_marked_box_does_not_take_the_same_detection():
    objects = Instances.from_boxes([(50, 0, 70, 20), (65, 10, 65, 10)])
    boxes = expand_points(objects, DETECTIONS, compute_typical_sizes(objects, 1)).boxes
    assert boxes.tolist() == [[50, 0, 70, 20], [55, 0, 75, 20]]
