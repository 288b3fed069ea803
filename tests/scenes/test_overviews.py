import numpy as np
import pytest
import rasterio
from rasterio.enums import Resampling

from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from tests.http_server import serve_directory
from tests.scenes.rasters import UTM, noise, write


def read_reduced(path, window, size, **options):
    with Scene(path, **options) as scene:
        return scene.picture(window, size)


def build_overviews(path):
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4, 8], Resampling.average)
    return path


def test_only_robust_scaling_reads_overviews(tmp_path):
    path = build_overviews(write(tmp_path / "a.tif", np.full((1, 256, 256), 50, "uint8"), **UTM))
    with rasterio.open(path, "r+") as dataset:
        dataset.write(np.full((1, 256, 256), 200, "uint8"))
    window = (0, 0, 256, 256)
    assert (read_reduced(path, window, (32, 32))[0] == 50).all()
    assert (read_reduced(path, window, (200, 200))[0] == 200).all()
    assert (read_reduced(path, window, (32, 32), input_spec=InputSpec(scaling="percentile"))[0] == 200).all()


@pytest.mark.parametrize("size", [(50, 40), (83, 67), (130, 104)])
def test_an_overview_read_preserves_positions_and_the_mask(size, tmp_path):
    values = np.uint8(np.mgrid[:501, :503].sum(axis=0, keepdims=True) // 4)
    path = write(tmp_path / "a.tif", values, mask=np.tile(np.arange(503) < 400, (501, 1)), **UTM)
    window = (103, 181, 503, 501)
    expected_rgb, expected_valid = read_reduced(path, window, size)
    rgb, valid = read_reduced(build_overviews(path), window, size)
    interior = np.s_[:, : int(size[0] * 0.68)]
    assert np.abs(rgb.astype(int) - expected_rgb)[interior].max() <= 2
    assert np.abs(valid.sum(axis=1) - expected_valid.sum(axis=1)).max() <= 1


def test_near_infrared_tagged_alpha_does_not_mask_an_overview_read(tmp_path):
    values = noise(4, 512, 512)
    values[:3] = 90
    values[3, :200] = 0
    path = write(tmp_path / "a.tif", values, driver="COG", blocksize=128, **UTM)
    rgb, valid = read_reduced(path, (0, 0, 512, 512), (128, 128))
    assert valid.all()
    assert (rgb == 90).all()


@pytest.mark.parametrize("band_count", [3, 4])
def test_a_reduced_read_over_http_requests_only_the_overview(band_count, tmp_path, monkeypatch):
    options = {"driver": "COG", "blocksize": 256, "compress": "none", "resampling": "average"}
    path = write(tmp_path / "a.tif", noise(band_count, 2048, 2048), **options, **UTM)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    window = (0, 0, 2048, 2048)
    with serve_directory(tmp_path) as url:
        image = read_reduced(f"{url}/a.tif", window, (256, 256))
    transferred_bytes = sum(map(int, (tmp_path / "bytes-sent").read_text().split()))
    np.testing.assert_equal(image, read_reduced(path, window, (256, 256)))
    assert 0 < transferred_bytes < path.stat().st_size / 20
