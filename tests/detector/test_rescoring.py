import numpy as np
import pytest
import torch

from fsodkit.detector.feature_extractor import extract_crops
from fsodkit.detector.rescoring import find_group_boxes
from fsodkit.methods.rescorer_fitting import ExampleMemory, embed_shots, fit_rescorer, move_to_device
from fsodkit.structures.instances import Instances
from fsodkit.training.images import LabelledImage, Shot
from tests.tiny_model import CPU, build_tiny_detector, create_shots, draw_squares

FIRST_IMAGE = torch.tensor([0])


@pytest.fixture
def rescorer():
    (rescorer,) = build_tiny_detector(discriminant=True).rescorers
    fit_rescorer(
        rescorer, create_shots(), [draw_squares((8, 8, 0), side=192)], CPU, True, np.random.default_rng(0)
    )
    return rescorer


def test_a_crop_is_a_square_around_the_longer_side():
    ramp = torch.arange(200.0).expand(1, 3, 200, 200) + 0.5  # each pixel holds its centre's x
    crop = extract_crops(ramp, torch.tensor([[90.0, 50, 110, 150]]), FIRST_IMAGE)[0, 0]
    half_cell = 130 / 96 / 2
    assert crop[48, [0, -1]].tolist() == pytest.approx([35 + half_cell, 165 - half_cell], abs=0.01)


def test_beyond_the_image_a_crop_has_the_fill_value():
    crop = extract_crops(torch.zeros(1, 3, 100, 100), torch.tensor([[0.0, 0, 100, 100]]), FIRST_IMAGE)[0, 0]
    assert crop[48, [0, 48, -1]].tolist() == pytest.approx([114, 0, 114], abs=0.01)


@pytest.mark.parametrize(
    ("columns", "is_group"),
    [
        ({}, True),
        ({"scores": [0.9, 0.8, 0.7]}, False),
        ({"labels": [1, 1, 2]}, False),
        ({"image_indices": [0, 0, 1]}, False),
    ],
)
def test_a_group_holds_two_good_detections_of_its_class_and_image(columns, is_group):
    boxes = [[0, 0, 20, 10], [0, 0, 10, 10], [10, 0, 20, 10]]
    detections = Instances.from_boxes(boxes, **{"scores": [0.9, 0.8, 0.8]} | columns).to(CPU.device)
    assert find_group_boxes(detections, detections.scores).tolist() == [is_group, False, False]


def test_novel_scores_are_averaged_with_the_similarity_and_base_scores_are_kept(rescorer):
    images = CPU.stack_images([draw_squares((16, 16, 1), (128, 128, 0), side=192).read()])
    similar = [16, 16, 48, 48]
    dissimilar = [128, 128, 160, 160]
    boxes = [similar, dissimilar, dissimilar, similar]
    detections = Instances.from_boxes(boxes, scores=[0.6, 0.6, 0.6, 0.08], labels=[1, 1, 0, 1])
    assert rescorer(images, detections.to(CPU.device)).tolist() == pytest.approx([0.8, 0.3, 0.6, 0.04])


def test_each_image_has_all_strong_detections_rescored_and_only_64_weak_ones(rescorer):
    images = CPU.stack_images([draw_squares((32, 32, 1)).read()] * 2)
    scores = [0.2] * 70 + [0.4] * 70 + [0.15] * 5
    detections = Instances.from_boxes(
        [[32, 32, 64, 64]] * 145, scores=scores, labels=1, image_indices=[0] * 140 + [1] * 5
    )
    is_rescored = rescorer(images, detections.to(CPU.device)) > torch.tensor(scores)
    assert is_rescored.tolist() == [True] * 64 + [False] * 6 + [True] * 75


def test_pseudo_labels_in_the_memory_raise_the_similarity_of_their_appearance(rescorer):
    green_square = draw_squares((32, 32, 1)).read()[..., [0, 2, 1]]
    boxes = np.array([[32.0, 32, 64, 64]])
    features = rescorer.extractor.embed_boxes(*move_to_device(green_square, boxes, CPU))

    def compute_similarity():
        return rescorer.compute_similarity(features, torch.tensor([1])).item()

    initial = compute_similarity()
    memory = ExampleMemory(rescorer, create_shots(), CPU, True)
    memory.add_examples(green_square, Instances.from_boxes(boxes, labels=0))
    assert compute_similarity() == initial < 0.9
    memory.add_examples(green_square, Instances.from_boxes(boxes.repeat(3, 0), labels=1))
    assert compute_similarity() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("overhead", [True, False])
def test_a_shot_is_invariant_to_a_vertical_flip_only_in_overhead_imagery(rescorer, overhead):
    square = draw_squares((32, 32, 1))
    pixels = square.read().copy()
    pixels[32:44, 32:44] = 255
    flips = pixels, pixels[:, ::-1].copy(), pixels[::-1].copy()
    shots = [Shot(LabelledImage.from_array(flip, square.instances), 1) for flip in flips]
    (original, horizontal, vertical), _ = embed_shots(rescorer, shots, CPU, overhead)
    assert torch.allclose(original, horizontal, atol=1e-4)
    assert torch.allclose(original, vertical, atol=1e-4) == overhead
