"""The segmenter, with its published weights, and the planning of its inputs."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from fsodkit.detector.crop_packing import CANVAS_PX, pack_crops, plan_crops
from fsodkit.detector.segmenter import DEFAULT_SEGMENTER, ImageSource, Masks, Segmenter, refine_prompts
from fsodkit.errors import InputError
from fsodkit.runtime.device import Runtime

ELLIPSE_BOXES = np.array([[30.0, 40, 70, 60], [500, 100, 520, 140], [10, 20, 110, 80]])
IMAGE_INDICES = np.array([0, 0, 1])


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(Runtime.select("cpu"), hf_hub_download(DEFAULT_SEGMENTER, "model.safetensors"))


@pytest.fixture
def images():
    canvases = [PIL.Image.new("RGB", size, (30, 60, 90)) for size in [(600, 200), (120, 100)]]
    for box, index in zip(ELLIPSE_BOXES, IMAGE_INDICES, strict=True):
        PIL.ImageDraw.Draw(canvases[index]).ellipse((box - [0, 0, 1, 1]).tolist(), (230, 220, 200))
    return ImageSource.from_arrays([np.array(canvas) for canvas in canvases])


def measure_masks(masks):
    """Return the (N, K) areas and the (N, K, 2) centroids, in image pixels."""
    inside = masks.logits > 0
    cell_sizes = (masks.windows[:, None, 2:] - masks.windows[:, None, :2]) / inside.shape[-1]
    centres = np.arange(inside.shape[-1]) + 0.5
    counts = inside.sum((2, 3)).clip(1)
    centroids = np.stack([inside.sum(2) @ centres, inside.sum(3) @ centres], -1) / counts[..., None]
    return counts * cell_sizes.prod(-1), centroids * cell_sizes + masks.windows[:, None, :2]


def test_box_and_point_prompts_recover_ellipses_in_several_images(segmenter, images):
    sizes = ELLIPSE_BOXES[:, 2:] - ELLIPSE_BOXES[:, :2]
    centres = ELLIPSE_BOXES[:, :2] + sizes / 2
    expected_areas = np.pi / 4 * sizes.prod(1)

    masks = Masks.concatenate(list(segmenter.segment_boxes(images, ELLIPSE_BOXES, IMAGE_INDICES)))
    areas, centroids = measure_masks(masks)
    assert areas[:, 0] == pytest.approx(expected_areas, rel=0.1)
    assert centroids[:, 0] == pytest.approx(centres, abs=1.5)

    masks = Masks.concatenate(list(segmenter.segment_points(images, centres, IMAGE_INDICES, sizes.max(1))))
    areas, _ = measure_masks(masks)
    assert areas.shape == (3, 3)
    assert areas[range(3), masks.predicted_iou.argmax(1)] == pytest.approx(expected_areas, rel=0.15)


def test_second_prompts_have_a_point_on_the_mask_and_a_box_that_grows_with_its_fill():
    logits = np.full((2, 48, 48), -8, np.float32)
    logits[0, 10:30, 10:30] = 8
    logits[1, 10:15, 10:30] = 8  # a quarter of the box, without its centre
    boxes, points = refine_prompts(logits, np.array([[40.0, 40, 120, 120]] * 2))
    assert boxes == pytest.approx(np.array([[32, 32, 128, 128], [39.5, 39.5, 120.5, 120.5]]))
    assert points.tolist() == [[78, 78], [78, 58]]


def test_mask_is_independent_of_haze(segmenter, images):
    hazy = ImageSource(images.sizes, lambda *arguments: images.read(*arguments) // 4 + 100)
    clear_mask, hazy_mask = (
        next(segmenter.segment_boxes(source, ELLIPSE_BOXES[:1], IMAGE_INDICES[:1]))
        for source in (images, hazy)
    )
    assert np.abs(clear_mask.logits - hazy_mask.logits).mean() < 0.3


def test_weights_of_another_model_are_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=r"other\.safetensors could not be loaded"):
        Segmenter(Runtime.select("cpu"), str(tmp_path / "other.safetensors"))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 300), st.integers(0, 2**16))
def test_canvases_hold_each_box_once_without_overlap(box_count, seed):
    rng = np.random.default_rng(seed)
    image_sizes = np.array([[900, 700], [40, 3000]])
    image_indices = rng.integers(0, 2, box_count)
    corners = rng.random((box_count, 2)) * (image_sizes[image_indices] - 1)
    boxes = np.hstack([corners, corners + rng.lognormal(3, 1, (box_count, 2))])
    boxes = np.minimum(boxes, np.tile(image_sizes[image_indices], 2))
    packed = []
    for canvas in pack_crops(plan_crops(boxes, image_indices, image_sizes)):
        coverage = np.zeros((CANVAS_PX, CANVAS_PX), int)
        for crop, x, y in canvas:
            coverage[y : y + crop.size[1], x : x + crop.size[0]] += 1
            packed += crop.prompt_indices.tolist()
            assert (image_indices[crop.prompt_indices] == crop.image_index).all()
            assert (boxes[crop.prompt_indices, :2] >= crop.window[:2]).all()
            assert (boxes[crop.prompt_indices, 2:] <= crop.window[2:]).all()
        assert coverage.astype(bool).sum() == sum(np.prod(crop.size) for crop, _, _ in canvas)
    assert sorted(packed) == list(range(box_count))
