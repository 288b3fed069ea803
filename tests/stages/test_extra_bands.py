"""Training and prediction with four bands, on objects that only the fourth band shows."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fsodkit import load_model
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.shots import read_shots
from fsodkit.artifacts.store import Artifact
from fsodkit.detector.backbone import Backbone
from fsodkit.errors import InputError
from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.boxes import compute_iou
from fsodkit.structures.instances import Instances
from fsodkit.training.copy_paste import paste_objects
from fsodkit.training.images import LabelledImage
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.transforms import apply_strong_augmentation, crop_random_object, jitter_colours
from tests.scenes.rasters import write

SMALL_MODEL_ARGS = ("--set", "detector.channels=32", "--set", "detector.hidden=64")
QUICK_ARGS = ("--set", "crop=96", "--set", "batch=4")


def draw_scene(seed):
    """Return (4, 128, 128) noise, and the boxes of a bright and a dark square in its fourth band."""
    rng = np.random.default_rng(seed)
    values = rng.integers(90, 130, (4, 128, 128), np.uint8)
    corners = rng.integers(4, 30, (2, 2)) + np.array([[0, 0], [64, 64]])
    for (x, y), level in zip(corners, (240, 10), strict=True):
        values[3, y : y + 30, x : x + 30] = level
    return values, np.hstack([corners, corners + 30])


@pytest.fixture
def splits(cli):
    rows = ["image_path,xmin,ymin,xmax,ymax,label"]
    for index in range(8):
        values, boxes = draw_scene(index)
        write(Path(f"images/{index}.tif"), values, descriptions="red green blue nir")
        for box, label in zip(boxes.tolist(), ("bright", "dark"), strict=True):
            rows.append(",".join(map(str, [f"{index}.tif", *box, label])))
    Path("labels.csv").write_text("\n".join(rows))
    return cli("prepare-splits", "images", "--labels", "labels.csv", "--novel", "dark").path


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_extra_channels_start_from_the_rgb_model_and_train_in_a_frozen_stem(name):
    backbone = Backbone(name, False)
    images = torch.rand(1, 5, 64, 64) * 255
    expected = backbone(images[:, :3])[-1]
    backbone.set_channel_count(5)
    backbone.freeze_up_to(32)
    output = backbone(images)[-1]
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    output.square().sum().backward()
    (extra,) = (parameter for parameter in backbone.parameters() if parameter.requires_grad)
    assert extra.shape[1] == 2
    assert extra.grad.abs().sum() > 0
    backbone.set_channel_count(3)
    assert torch.equal(backbone(images)[-1], expected)


def test_augmentation_keeps_an_extra_band_aligned():
    values, boxes = draw_scene(0)
    image = LabelledImage.from_array(values[[3, 1, 2, 3]].transpose(1, 2, 0), Instances.from_boxes(boxes))
    objects = BalancedSampler.from_classes([image], range(1), 0)
    settings = TrainingSettings(recolour=0, rotate=1)
    rng = np.random.default_rng(0)
    sample = crop_random_object(objects, settings, 160, rng)
    pasted = paste_objects(sample, objects, [image], settings, rng)
    assert not np.array_equal(pasted.image, sample.image)
    assert np.array_equal(pasted.image[..., 3], pasted.image[..., 0])
    assert apply_strong_augmentation(pasted.image, rng).shape == (160, 160, 4)
    four, three = (jitter_colours(sample.image[..., :n], 0.3, np.random.default_rng(1)) for n in (4, 3))
    assert np.array_equal(four[..., :3], three)
    assert not np.array_equal(four[..., 3], sample.image[..., 3])


def test_every_stage_uses_the_fourth_band(splits, cli, tiny_weights):
    arguments = ("--backbone", tiny_weights, "--steps", 100, *QUICK_ARGS, *SMALL_MODEL_ARGS)
    base = load_model(cli("base-train", "--bands", "all", "--set", "optimiser=adamw", *arguments).path)
    values, boxes = draw_scene(100)
    pixels = values.transpose(1, 2, 0)
    assert compute_iou(base.predict(pixels, min_score=0).boxes[0], boxes[0]) > 0.5
    with pytest.raises(InputError, match=r"no band that matches band 4 \(nir\)"):
        base.predict(pixels[..., :3])

    assert cli("finetune", "--shots", 2, "--steps", 2, *QUICK_ARGS).path
    adapted = Artifact.open(cli("ttl", "--steps", 1, "--set", "crop=96", "--set", "sure=none").path)
    assert read_card(adapted).bands == (1, 2, 3, 4)
    assert {shot.pixels[..., 3].max() for shot in read_shots(adapted)} == {240}
    evaluation = cli("evaluate", "--set", "unit=tile", "--json")
    assert json.loads(evaluation.stdout)["metrics"]["base"]["ap50"] > 0.5


def test_a_frozen_backbone_cannot_gain_bands(splits, cli, tiny_weights):
    assert cli("base-train", "--backbone", tiny_weights, "--steps", 1, *QUICK_ARGS, *SMALL_MODEL_ARGS).path
    arguments = ("finetune", "--shots", 2, "--steps", 1, "--bands", "1,2,3,4", *QUICK_ARGS)
    result = cli(*arguments)
    assert result.exit_code == 2
    assert "The base model takes 3 bands, and 4 are selected" in result.stderr
    model = cli(*arguments, "--set", "keep_base=false", "--set", "mining_rounds=0").path
    assert load_model(model).detector.backbone.channel_count == 4


def test_all_requires_the_same_band_count_in_every_scene(splits, cli, tiny_weights):
    for index in range(4):
        write(Path(f"images/{index}.tif"), draw_scene(index)[0][:3])
    assert cli("prepare-splits", "images", "--labels", "labels.csv", "--novel", "dark").path
    result = cli("base-train", "--backbone", tiny_weights, "--bands", "all")
    assert result.exit_code == 2
    assert "Give --bands the indices that every scene has" in result.stderr


def test_find_stores_its_bands_in_the_model(splits, cli, tiny_weights):
    arguments = ("--examples", "labels.csv", "--backbone", tiny_weights, "--steps", 2, "--bands", "all")
    assert cli("find", "images", *arguments).path
    assert load_model().card.bands == (1, 2, 3, 4)
