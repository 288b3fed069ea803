import io
import threading

import numpy as np
import PIL.Image
import pytest
import rasterio

from fsodkit.errors import InputError
from fsodkit.review import tiles
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.sources import find_scenes
from tests.label_files import NORTH_UP, UTM


@pytest.fixture
def image(tmp_path):
    """A 16-bit gradient of 1100 × 600 px."""
    values = np.add.outer(np.arange(600) * 3, np.arange(1100) * 5).astype(np.uint16) + 100
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 1100, 600, 1, UTM, NORTH_UP, "uint16") as raster:
        raster.write(values, 1)
    return find_scenes(tmp_path / "a.tif")[0]


def decode(png):
    return np.array(PIL.Image.open(io.BytesIO(png))).astype(int)


def test_edge_tile_has_the_scene_stretch_and_transparent_padding(image):
    scene_tiles = tiles.SceneTiles(image, InputSpec())
    tile = decode(scene_tiles.render(1, 2, 1))
    with Scene(image.path) as scene:
        expected = scene.picture((0, 0, 1100, 600))[0][512:, 1024:]
    assert np.array_equal(tile[:88, :76, :3], expected)
    assert (tile[..., 3] > 0).sum() == 88 * 76
    with pytest.raises(InputError, match="outside the scene"):
        scene_tiles.render(1, 3, 0)


def test_memory_overview_matches_a_direct_read(image, monkeypatch):
    expected = decode(tiles.SceneTiles(image, InputSpec()).render(4, 0, 0))
    monkeypatch.setattr(tiles, "_MAX_DIRECT_READ_PX", 1000)
    monkeypatch.setattr(tiles, "_MAX_OVERVIEW_SIZE_PX", 600)
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    scene_tiles = tiles.SceneTiles(image, InputSpec())
    monkeypatch.delattr(Scene, "picture")
    assert (scene_tiles.overview_factor, scene_tiles.overview_progress) == (2, 1)
    assert np.abs(decode(scene_tiles.render(4, 0, 0)) - expected).max() <= 2
