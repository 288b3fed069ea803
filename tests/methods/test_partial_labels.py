import numpy as np
import pytest

from fsodkit.methods.partial_labels import mark_partial_images
from fsodkit.structures.instances import Instances
from fsodkit.training.images import LabelledImage

HARBOUR, COURT, SHIP = range(3)


def create_image(labels):
    instances = Instances.from_boxes([[0, 0, 4, 4]] * len(labels), labels=labels)
    return LabelledImage.from_array(np.zeros((8, 8, 3), np.uint8), instances)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([[SHIP, HARBOUR], [SHIP], [HARBOUR], [COURT], []], [1, 1, 1, 0, 0]),
        ([[SHIP, HARBOUR], *[[SHIP]] * 4, [HARBOUR], [COURT]], [1, 1, 1, 1, 1, 0, 0]),
        ([[SHIP, HARBOUR], [HARBOUR], [HARBOUR]], [1, 0, 0]),
        ([[SHIP], []], [1, 0]),
        ([[HARBOUR]], [0]),
        ([], []),
    ],
    ids=["associated", "coincidence", "only background", "no base object", "no shot", "no image"],
)
def test_images_are_partial_if_they_hold_a_shot_or_a_class_that_accompanies_shots(images, expected):
    marked = mark_partial_images([create_image(labels) for labels in images], 2)
    assert [image.partially_labelled for image in marked] == expected
