import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp

from fsodkit.scenes.reader import Scene
from fsodkit.scenes.tile_writer import TileWriter


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    "kinds",
    ["blue green red", "gray alpha", "red green blue undefined alpha", "red green blue alpha undefined"],
)
def test_a_geotiff_tile_keeps_what_each_band_is(kinds, tmp_path):
    kinds = tuple(ColorInterp[name] for name in kinds.split())
    shape = 40, 40, len(kinds)
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", *shape, dtype="uint8", photometric="minisblack"
    ) as f:
        f.colorinterp = kinds
        f.write(np.full(shape[::-1], 255, np.uint8))
    with Scene(tmp_path / "a.tif") as scene:
        assert TileWriter(scene, "tif").write(scene.read((0, 0, 40, 40)), 0, 0, tmp_path / "tile.tif")
    with rasterio.open(tmp_path / "tile.tif") as tile:
        assert tile.colorinterp == kinds


def test_a_jpeg_tile_without_a_georeference_keeps_its_stretch(tmp_path):
    values = np.tile(np.arange(100, 4100, 100, dtype=np.uint16), (40, 1))
    window = (0, 0, 40, 40)
    Image.fromarray(values).save(tmp_path / "a.png")
    with Scene(tmp_path / "a.png") as scene:
        assert TileWriter(scene, "jpg").write(scene.read(window), 0, 0, tmp_path / "tile.jpg")
        with Scene(tmp_path / "tile.jpg") as tile:
            assert (tile.rendered, tile.radiometry) == (True, scene.radiometry)
            assert tile.picture(window)[0] == pytest.approx(scene.picture(window)[0].astype(int), abs=3)
