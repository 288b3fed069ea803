"""A model's preprocessing, from its training data to prediction."""

import json
from pathlib import Path

import numpy as np
import pytest

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.artifacts.store import Workspace
from fsodkit.data.reader import ImageReader
from fsodkit.data.training_set import apply_data_bands, create_card
from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.detector import DetectorSettings
from fsodkit.stages.tile import tile
from tests.scenes.rasters import noise, render_scene, write
from tests.stub_detector import StubDetector, make_model, use_detector

PERCENTILE = InputSpec(scaling="percentile")
SMALL_TILES = ("--size", 64, "--overlap", 0)


def write_cloudy_scene(**options):
    values = noise(3, 128, 128, "uint16", 400, 1400)
    values[:, 80:110, 80:110] = 9000
    return write(Path("a.tif"), values, **options)


def write_labels():
    coco = {
        "images": [{"id": 1, "file_name": "a.tif", "width": 128, "height": 128}],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20]}],
    }
    Path("labels.json").write_text(json.dumps(coco))
    return "labels.json"


def read_tiles_card(tiles_directory):
    tiles = Workspace.open(None).resolve(tiles_directory, ("tiles",), hint="")
    card = create_card(read_tiles(tiles_directory), DetectorSettings(), tiles, None)
    return ModelCard.model_validate_json(card.model_dump_json())


def test_a_card_without_scaling_keeps_its_stretch_and_indices_in_training(cli):
    stored = {"detector": {}, "classes": ["ship"], "object_px": 20, "largest_px": 40, "bands": [3, 2, 1]}
    card = ModelCard.model_validate(stored)
    assert card.input_spec == InputSpec(bands=(3, 2, 1), channel_count=3, scaling="percentile")
    path = write_cloudy_scene(descriptions="red green blue")
    tiles = read_tiles(cli("tile", path, "--bands", "3,2,1", *SMALL_TILES).path)
    expected, _ = render_scene(path, (0, 0, 64, 64), input_spec=card.input_spec)
    assert expected.max() == 70
    assert np.array_equal(ImageReader(card).open_image(tiles.images[0], tiles.instances).read(), expected)
    assert render_scene(tiles.images[0].path)[0].max() == 255


def test_a_rendered_tile_with_another_scaling_is_an_error(cli):
    path = write_cloudy_scene()
    arguments = ("tile", path, "--format", "png", *SMALL_TILES)
    with pytest.raises(InputError, match="--set scaling=percentile"):
        render_scene(read_tiles(cli(*arguments).path).images[0].path, input_spec=PERCENTILE)
    tiles = read_tiles(cli(*arguments, "--set", "scaling=percentile").path)
    assert render_scene(tiles.images[0].path, input_spec=PERCENTILE)[0].max() == 70


@pytest.mark.parametrize("scaling", ["robust", "percentile"])
def test_a_model_has_the_scaling_of_its_training_tiles(scaling, cli):
    tiles = cli("tile", write_cloudy_scene(), "--labels", write_labels(), "--set", f"scaling={scaling}").path
    assert read_tiles_card(tiles).scaling == scaling


@pytest.mark.parametrize("tile_format", ["tif", "png", "jpg"])
def test_predict_matches_the_bands_of_the_training_tiles_by_name(tile_format, cli, monkeypatch):
    write(Path("a.tif"), noise(4, 128, 128), descriptions="blue green red nir")
    tiles = cli("tile", "a.tif", "--labels", write_labels(), "--bands", "4,3,2", "--format", tile_format).path
    spec = read_tiles_card(tiles).input_spec
    make_model(**dict(spec))
    detector = use_detector(monkeypatch, StubDetector())
    images = []
    detector.predict_image = record_images(images, detector.predict_image)
    values = np.broadcast_to(np.uint8([10, 20, 30, 40])[:, None, None], (4, 64, 64))
    write(Path("b.tif"), values, descriptions="red green blue nir")
    write(Path("c.tif"), values[:3])

    assert cli("predict", "b.tif").exit_code == 0
    assert cli("predict", "b.tif", "--bands", "4,3,2").exit_code == 0
    assert [image[0, 0].tolist() for image in images] == [[40, 10, 20], [40, 30, 20]]
    result = cli("predict", "c.tif")
    assert result.exit_code == 2
    assert "no band named nir" in result.stderr
    model_tiles = read_tiles(tile("b.tif", input_spec=spec).path)
    assert render_scene(model_tiles.images[0].path, input_spec=spec)[0][0, 0].tolist() == [40, 10, 20]


@pytest.mark.parametrize(("scaling", "expected"), [("robust", (3, 2, 1)), ("percentile", None)])
def test_fine_tuning_adopts_the_explicit_bands_of_its_data(scaling, expected, cli):
    directory = cli("tile", write_cloudy_scene(), "--labels", write_labels(), "--bands", "3,2,1").path
    tiles = Workspace.open(None).resolve(directory, ("tiles",), hint="")
    card = ModelCard(detector={}, classes=("ship",), object_px=20, largest_px=40, scaling=scaling)
    assert apply_data_bands(card, read_tiles(directory), tiles).bands == expected


def record_images(images, detect):
    def detect_and_record(image):
        images.append(image)
        return detect(image)

    return detect_and_record


def test_tile_omits_a_scene_that_the_coco_file_omits(cli):
    write(Path("b.tif"), noise(3, 128, 128))
    result = cli("tile", write_cloudy_scene(), "b.tif", "--labels", write_labels())
    assert [image.scene for image in read_tiles(result.path).images] == ["a"]
    assert "left out" in result.stderr


def test_tile_applies_config_then_set_then_flags(cli):
    Path("tile.toml").write_text('size = 32\noverlap = 8\nformat = "jpg"')
    arguments = ("--config", "tile.toml", "--set", "size=100", "--set", "overlap=1", "--overlap", 90)
    images = read_tiles(cli("tile", write_cloudy_scene(), *arguments).path).images
    assert [Path(image.path).name for image in images[:4]] == [f"a_{x}_0.jpg" for x in (0, 10, 20, 28)]
