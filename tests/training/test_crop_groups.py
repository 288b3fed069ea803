"""The crop sizes and default schedules, as the number and the sizes of the objects change."""

import numpy as np
import pytest

from fsodkit.methods.base import FinetuneMethod
from fsodkit.methods.supervised import BaseTraining
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.instances import Instances
from fsodkit.training.crop_groups import CropGroups, list_crop_sizes
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.samplers import BalancedSampler
from tests.tiny_model import CPU, StubData, build_tiny_detector


def create_image(side, label=0, count=1):
    instances = Instances.from_boxes([[0, 0, side, side]] * count, labels=label)
    return LabelledImage.from_array(np.zeros((side, side, 3), np.uint8), instances)


def create_sampler(*sides):
    return BalancedSampler.from_classes([create_image(side) for side in sides], range(1), 0)


def create_finetuning(sides, shot_count):
    settings = FinetuneSettings(shots=shot_count, second_opinion=False, collage=0, repeat=0, focus=1)
    detector = FinetuneMethod.build_detector(settings, build_tiny_detector(novel=0), 1, len(sides), False)
    shots = [Shot(create_image(side, label), 1) for label, side in enumerate([600, *sides])] * shot_count
    return FinetuneMethod(detector, CPU, settings, StubData(shots, [create_image(600)]))


def test_each_object_keeps_its_probability_and_large_ones_are_only_in_large_passes():
    samplers = [create_sampler(200, 10, 10, 90), create_sampler(10, 90), create_sampler(10), create_sampler()]
    crop_groups = CropGroups(samplers, [100, 200, 300])
    groups = crop_groups.groups
    assert [group.probability for group in groups] == pytest.approx([0.5, 0.25, 0.25])
    assert crop_groups.mean_size**2 == pytest.approx(37_500)
    weights = [[group.samplers[index].weights.tolist() for group in groups] for index in range(3)]
    assert weights == [[[0, 0.5, 0.5, 0], [0, 0, 0, 1], [1, 0, 0, 0]], [[1, 0], [0, 1], [0, 1]], [[1]] * 3]


@pytest.mark.parametrize(("side", "expected"), [(10, 100), (90, 200), (500, 300)])
def test_objects_of_one_size_get_one_crop_size(side, expected):
    groups = CropGroups([create_sampler(side, side)], [100, 200, 300])
    assert groups.draw(np.random.default_rng(0)).crop_size == groups.mean_size == expected


@pytest.mark.parametrize(
    ("max_size", "expected"), [(256, [256]), (288, [256, 288]), (768, [256, 384, 544, 768])]
)
def test_crop_sizes_grow_by_about_half(max_size, expected):
    assert list_crop_sizes(256, max_size) == expected


def test_one_large_class_enlarges_only_its_own_samples():
    method = create_finetuning([30, 30, 400], 10)
    sampler = method.build_sampler()
    rng = np.random.default_rng(0)
    samples = [sample for _ in range(20) for sample in sampler(range(1), rng)]
    sizes = {(int(sample.instances.labels[0]), len(sample.image)) for sample in samples}
    assert sizes == {(1, 256), (2, 256), (3, 480)}
    # 1.3 × 1,600 / 2 crops of 384 px, as crops with a mean area of (2 × 256² + 480²) / 3, in batches of 4.
    assert method.step_count == 319


def test_finetune_steps_grow_with_the_shots():
    assert [create_finetuning([30] * 3, count).step_count for count in (10, 20, 50)] == [585, 762, 1015]


@pytest.mark.parametrize(
    ("object_count", "expected"), [(100, 500), (5_000, 2_532), (20_000, 5_063), (1_000_000, 13_500)]
)
def test_base_training_steps_grow_with_the_objects_up_to_a_limit(object_count, expected):
    method = BaseTraining(
        build_tiny_detector(novel=0), CPU, TrainingSettings(), [create_image(30)], object_count
    )
    assert method.step_count == expected


def test_a_crowd_of_small_objects_does_not_hide_a_large_class():
    images = [create_image(10, count=1000), create_image(500, label=1)]
    method = BaseTraining(build_tiny_detector(base=2, novel=0), CPU, TrainingSettings(), images, 1001)
    assert [group[:2] for group in method.crop_groups.groups] == [
        (256, pytest.approx(0.5)),
        (608, pytest.approx(0.5)),
    ]
