import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from fsodkit.training.copy_paste import overlay_object, paste_objects
from fsodkit.training.images import LabelledImage
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.transforms import crop_random_object, warp_image
from tests.tiny_model import draw_squares

PLAIN = TrainingSettings(recolour=0, focus=1)


def compute_bounds(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(st.integers(0, 10_000))
def test_a_box_stays_on_its_object_through_any_augmentation(seed):
    sampler = BalancedSampler.from_classes([draw_squares((150, 20, 0), side=200)], range(1), 0)
    sample = crop_random_object(sampler, PLAIN, 96, np.random.default_rng(seed))
    assert sample.instances.boxes[0] == pytest.approx(compute_bounds(sample.image[..., 0] > 165), abs=1)
    assert not sample.instances.ignore[0]


def test_a_rotated_box_grows_far_less_than_a_rotated_square():
    rotation = np.sqrt(0.5) * np.array([[1, -1], [1, 1]])
    sample = warp_image(draw_squares((32, 32, 0)), np.array([48.0, 48]), rotation, 96, 96)
    assert sample.instances.boxes[0] == pytest.approx(
        [30.55, 30.55, 65.45, 65.45], abs=0.01
    )  # the square spans 45 px


@given(st.integers(0, 10_000))
def test_pasted_shots_are_labelled_and_cover_no_label(seed):
    rng = np.random.default_rng(seed)
    backgrounds = [draw_squares(side=256)]
    sample = crop_random_object(
        BalancedSampler.from_classes([draw_squares((100, 100, 0), side=256)], range(1), 0), PLAIN, 192, rng
    )
    augmented = paste_objects(
        sample,
        BalancedSampler.from_classes([draw_squares((32, 32, 1))], range(1, 2), 0),
        backgrounds,
        PLAIN,
        rng,
    )
    assert np.array_equal(augmented.image[..., 0] > 200, sample.image[..., 0] > 200)
    pasted = augmented.instances.boxes[augmented.instances.labels == 1]
    area = (pasted[:, 2:] - pasted[:, :2]).prod(1).sum()
    assert (augmented.image[..., 2] > 165).sum() == pytest.approx(area, rel=0.1)


def overlay_squares(sides, seed):
    """Overlay one of these white squares on a black sample of 128 px, whose centre is labelled."""
    images = []
    for side in sides:
        pixels = np.pad(np.full((side, side, 3), 255, np.uint8), ((side, side), (side, side), (0, 0)))
        instances = Instances.from_boxes([[side, side, 2 * side, 2 * side]], labels=[1])
        images.append(LabelledImage.from_array(pixels, instances))
    sample = Sample(np.zeros((128, 128, 3), np.uint8), Instances.from_boxes([[60, 60, 68, 68]], labels=[0]))
    settings = TrainingSettings(recolour=0, zoom=(1, 1))
    objects = BalancedSampler.from_classes(images, range(1, 2), 0)
    return overlay_object(sample, objects, [draw_squares(side=256)], settings, np.random.default_rng(seed))


@given(st.integers(0, 10_000))
def test_an_overlaid_object_is_reduced_to_fit_and_hides_the_label_under_it(seed):
    sample = overlay_squares([300], seed)
    is_object = sample.image[..., 0] > 200
    assert sample.instances.labels.tolist() == ([1] if is_object.any() else [])
    for box in sample.instances.boxes:
        assert box == pytest.approx(compute_bounds(is_object), abs=1.5)
        assert 79 <= box[2] - box[0] <= 106  # 127 px, less margins of 10 to 30%


def test_objects_are_overlaid_in_proportion_to_their_size():
    instances = Instances.concatenate([overlay_squares([10, 40], seed).instances for seed in range(300)])
    boxes = instances.boxes[instances.labels == 1]
    assert np.mean(boxes[:, 2] - boxes[:, 0] > 20) == pytest.approx(0.8, abs=0.07)
