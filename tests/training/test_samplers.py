import numpy as np
import pytest

from fsodkit.training.samplers import BalancedSampler, RepeatSampler, repeat_object
from tests.tiny_model import COLOURS, create_shots, draw_squares


@pytest.mark.parametrize("axis", [0, 1])
def test_every_copy_has_its_label_and_neighbours_move_aside(axis):
    image = draw_squares((8, 8, 1), (56, 56, 0)).mark_partially_labelled(1)
    longer, row = repeat_object(image, image.instances.boxes[0], axis, count=3, gap_px=2)
    assert (longer.width, longer.height)[axis] == 96 + 2 * 36 and longer.partially_labelled
    assert longer.instances.boxes[:, axis].tolist() == [8, 44, 80, 128]
    assert (row[axis::2].tolist(), row[1 - axis :: 2].tolist()) == ([8, 112], [8, 40])
    for (x, y, right, bottom), label in zip(
        longer.instances.boxes.astype(int), longer.instances.labels, strict=True
    ):
        assert (longer.read()[y:bottom, x:right] == COLOURS[label]).all()


@pytest.mark.parametrize(("fraction", "counts"), [(0, {1}), (0.5, {1, 2, 3}), (1, {2, 3})])
def test_the_fraction_of_objects_that_are_repeated(fraction, counts):
    objects, rng = (
        RepeatSampler(BalancedSampler.from_shots(create_shots()), fraction),
        np.random.default_rng(0),
    )
    assert {len(objects.draw(rng)[0].instances) for _ in range(30)} == counts


@pytest.mark.parametrize(("balance", "probability"), [(0, 0.25), (1, 0.5)])
def test_class_balance_moves_from_even_images_to_even_classes(balance, probability):
    images = [draw_squares((0, 0, 0), (40, 40, 0))] * 3 + [draw_squares((0, 0, 1))]
    sampler = BalancedSampler.from_classes(images, range(2), balance)
    assert 1 - sampler.cumulative_weights[-2] == pytest.approx(probability)
