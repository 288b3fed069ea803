import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fsodkit.errors import InputError
from fsodkit.scenes import bands, pixels
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import noise, render_scene, write


def radiometry(path, **options):
    with Scene(path, **options) as scene:
        return scene.radiometry


def test_8_bit_colours_are_unchanged(tmp_path):
    values = noise(3, 20, 30)
    rgb, valid = render_scene(write(tmp_path / "a.png", values), (5, 2, 25, 12))
    assert np.array_equal(rgb, values[:, 2:12, 5:25].transpose(1, 2, 0))
    assert valid.all()


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("int16", -9999), ("float32", -9999)])
def test_deep_data_is_not_black_and_its_stretch_is_the_scenes_not_the_windows(dtype, nodata, tmp_path):
    values = np.full((1, 2, 201), nodata, dtype)
    values[0, 0] = np.arange(1000, 1201)
    path = write(tmp_path / "a.tif", values, nodata=nodata)
    assert radiometry(path).stretch == ((1001, 1199),)
    rgb, valid = render_scene(path)
    assert rgb[0, [0, 1, 67, 199, 200], 0].tolist() == [0, 0, 85, 255, 255]
    assert valid.tolist() == [[True] * 201, [False] * 201]
    assert not rgb[1].any()
    assert np.array_equal(render_scene(path, (60, 0, 70, 1))[0], rgb[:1, 60:70])


def test_a_scene_that_is_mostly_shadow_is_lifted(tmp_path):
    values = np.array([100] * 10 + [300] * 80 + [1100] * 10, "uint16").reshape(1, 1, -1)
    rgb, _ = render_scene(write(tmp_path / "a.tif", values))
    assert rgb[0, [0, 50, 99], 0].tolist() == [0, 90, 255]  # 0.2 ** 0.65 of 255


def test_stretch_ignores_an_undeclared_collar_and_the_files_layout(tmp_path):
    values = noise(1, 1100, 1100, "uint16", 5000, 6000)
    values[..., :500] = 0
    striped, tiled = (radiometry(write(tmp_path / f"{t}.tif", values, tiled=t)) for t in (False, True))
    assert striped == tiled
    assert striped.stretch[0] == pytest.approx((5005, 5995), abs=3)


def test_stretch_finds_a_small_island_of_data(tmp_path):
    values = np.zeros((1, 2000, 2000), "uint16")
    values[:, :40, :40] = noise(1, 40, 40, "uint16", 5000, 6000)
    assert radiometry(write(tmp_path / "a.tif", values, nodata=0)).stretch[0] == pytest.approx(
        (5000, 6000), abs=30
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("nodata", [None, np.nan, -3.4e38])
def test_nan_and_float_fill_are_nodata_declared_or_not(nodata, tmp_path):
    values = np.array([[[np.nan, -3.4e38, np.inf, 1, 2, 3]]], "float32")
    rgb, valid = render_scene(write(tmp_path / "a.tif", values, nodata=nodata))
    assert valid[0].tolist() == [False, False, False, True, True, True]
    assert rgb[0, :, 0].tolist() == pytest.approx([0, 0, 0, 0, 127.5, 255], abs=0.5)


def test_nodata_255_neither_hides_nor_blackens_bright_pixels(tmp_path):
    values = np.array([[[255, 255]], [[250, 255]], [[240, 255]]], "uint8")
    rgb, valid = render_scene(write(tmp_path / "a.tif", values, nodata=255))
    assert rgb[0].tolist() == [[255, 250, 240], [255, 255, 255]]
    assert valid[0].tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kinds": "blue green red undefined"}, (3, 2, 1)),
        ({"descriptions": "coastal Blue Green Red"}, (4, 3, 2)),
        ({"kinds": "gray undefined undefined undefined"}, (1, 2, 3)),
    ],
)
def test_bands_are_those_the_file_calls_red_green_and_blue(options, expected, tmp_path, caplog):
    bands._warn_once.cache_clear()
    path = write(tmp_path / "a.tif", noise(4, 4, 4, "uint16"), **options)
    assert radiometry(path).bands == expected
    assert ("showing 1,2,3" in caplog.text) == (expected == (1, 2, 3))
    assert radiometry(path, bands=(4, 1, 2)).bands == (4, 1, 2)
    with pytest.raises(
        InputError, match=r"a\.tif: invalid bands 5,1,2: expected band indices in the range 1-4"
    ):
        radiometry(path, bands=(5, 1, 2))


@pytest.mark.parametrize("water_rows", [5, 10])
def test_near_infrared_tagged_alpha_does_not_blank_the_scene(water_rows, tmp_path):
    values = noise(4, 10, 10)
    values[3, :water_rows] = 0
    path = write(tmp_path / "a.tif", values, kinds="red green blue alpha")
    rgb, valid = render_scene(path)
    assert valid.all()
    assert np.array_equal(rgb, values[:3].transpose(1, 2, 0))
    assert render_scene(path, alpha="mask")[1].sum() == 100 - 10 * water_rows


@pytest.mark.parametrize("kinds", ["red green blue undefined alpha", "red green blue alpha", "gray alpha"])
def test_a_real_alpha_band_hides_pixels_wherever_it_is(kinds, tmp_path):
    values = noise(len(kinds.split()), 10, 10)
    values[-1] = 255
    values[-1, :3] = 0
    path = write(tmp_path / "a.tif", values, kinds=kinds)
    rgb, valid = render_scene(path)
    assert np.array_equal(valid, values[-1] > 0)
    assert np.array_equal(rgb[..., 0], values[0] * valid)
    assert render_scene(path, alpha="data")[1].all()


def test_a_palette_gives_its_colours_and_transparency(tmp_path):
    image = Image.fromarray(np.array([[0, 1, 2]], "uint8"))
    image.putpalette([9, 9, 9, 200, 10, 20, 0, 90, 250])
    image.save(tmp_path / "a.png", transparency=0)
    rgb, valid = render_scene(tmp_path / "a.png")
    assert rgb[0].tolist() == [[0, 0, 0], [200, 10, 20], [0, 90, 250]]
    assert valid[0].tolist() == [False, True, True]


def test_jpeg_2000_is_read(tmp_path):
    values = noise(3, 32, 32)
    path = write(tmp_path / "a.jp2", values, reversible="yes", quality=100)
    assert np.array_equal(render_scene(path)[0], values.transpose(1, 2, 0))


def test_shrinking_averages_and_keeps_positions(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "_CHUNK_PX", 5000)
    values = np.full((1, 403, 801), 10, "uint8")
    values[0, :, 1::2] = 210
    values[0, 202:, 400:] = 0
    with Scene(write(tmp_path / "a.tif", values, nodata=0)) as scene:
        rgb, valid = scene.picture((0, 0, 801, 403), (40, 20))
        assert scene.picture((0, 0, 2, 1), (8, 3))[0][1, :, 0].tolist() == [
            10,
            10,
            35,
            85,
            135,
            185,
            210,
            210,
        ]
    assert rgb.shape == (20, 40, 3)
    assert rgb[:9, :39] == pytest.approx(110, abs=1)
    assert not valid[10:, 20:].any()
    assert valid.sum() == 600


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("how", ["threads", "fork", "spawn"])
def test_workers_read_by_path_while_the_parent_holds_a_handle(how, tmp_path):
    path = write(tmp_path / "a.tif", noise(3, 64, 64, "uint16"), compress="deflate")
    windows = [(0, y, 64, y + 8) for y in range(0, 64, 8)]
    pool = (
        ThreadPoolExecutor(2)
        if how == "threads"
        else ProcessPoolExecutor(2, multiprocessing.get_context(how))
    )
    with Scene(path) as scene, pool:
        whole, _ = scene.picture((0, 0, 64, 64))
        assert np.array_equal(
            np.vstack([rgb for rgb, _ in pool.map(render_scene, [path] * 8, windows)]), whole
        )


def test_a_626_megapixel_image_opens_and_pillows_guard_is_left_alone(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    write(tmp_path / "part.png", np.full((1, 4, 4), 7, "uint8"))
    (tmp_path / "a.vrt").write_text(
        '<VRTDataset rasterXSize="25020" rasterYSize="25020"><VRTRasterBand dataType="Byte" band="1">'
        '<SimpleSource><SourceFilename relativeToVRT="1">part.png</SourceFilename>'
        '<SrcRect xOff="0" yOff="0" xSize="4" ySize="4"/>'
        '<DstRect xOff="25016" yOff="25016" xSize="4" ySize="4"/>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    assert render_scene(tmp_path / "a.vrt", (25014, 25019, 25018, 25020))[0][0, :, 0].tolist() == [0, 0, 7, 7]
    assert limit == Image.MAX_IMAGE_PIXELS < 25020**2
