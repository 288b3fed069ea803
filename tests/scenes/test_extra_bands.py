"""Reading more than three bands."""

import numpy as np
import pytest

from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import noise, render_scene, write

LAYOUTS = {
    "rgb": (3, "uint8", None),
    "default rgbx": (4, "uint8", None),
    "rgbn": (4, "uint8", "red green blue nir"),
    "bgrn": (4, "uint16", "blue green red nir"),
    "nrgb": (4, "uint16", "nir red green blue"),
    "rgbt": (4, "uint16", "red green blue thermal"),
    "rgben": (5, "uint8", "red green blue red_edge nir"),
    "unnamed 4": (4, "uint16", None),
    "unnamed 5": (5, "uint16", None),
    "vv vh": (2, "float32", "VV VH"),
    "vh vv": (2, "float32", "VH VV"),
    "grey": (1, "uint16", None),
}


def write_layout(directory, name):
    count, dtype, descriptions = LAYOUTS[name]
    return write(directory / f"{name}.tif", noise(count, 8, 8, dtype), descriptions=descriptions)


def match_bands(directory, training, training_bands, prediction, explicit_bands=None):
    with Scene(write_layout(directory, training)) as scene:
        layouts = (scene.band_layout,)
    spec = InputSpec(bands=training_bands, band_layouts=layouts, channel_count=len(training_bands))
    with Scene(write_layout(directory, prediction), explicit_bands, input_spec=spec) as scene:
        return scene.radiometry.bands


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rgb", (1, 2, 3)),
        ("default rgbx", (1, 2, 3, 4)),
        ("bgrn", (3, 2, 1, 4)),
        ("nrgb", (2, 3, 4, 1)),
        ("unnamed 5", (1, 2, 3, 4, 5)),
        ("vv vh", (1, 1, 1, 2)),
        ("grey", (1,)),
    ],
)
def test_all_selects_the_display_bands_first(name, expected, tmp_path):
    with Scene(write_layout(tmp_path, name), "all") as scene:
        assert scene.radiometry.bands == expected


def test_all_excludes_a_transparency_mask():
    pixels = noise(4, 32, 32).transpose(1, 2, 0)
    pixels[..., 3] = 255
    assert Scene(pixels, "all").radiometry.bands == (1, 2, 3)
    assert Scene(pixels, "all", alpha="data").radiometry.bands == (1, 2, 3, 4)


@pytest.mark.parametrize("size", [None, (20, 20), (100, 100)])
def test_extra_bands_do_not_change_the_display_channels(size, tmp_path):
    values = noise(5, 96, 96, "float32", 400, 1400)
    values[3] = np.linspace(-5, 5, 96)  # elevation, with its own fill value
    values[3, :4] = -9999
    values[4] = values[0]
    path = write(tmp_path / "a.tif", values)
    with Scene(path, (1, 2, 3)) as scene:
        expected, _ = scene.picture((0, 0, 96, 96), size)
    with Scene(path, "all") as scene:
        pixels, _ = scene.read_pixels((0, 0, 96, 96), size)
        assert np.array_equal(scene.picture((0, 0, 96, 96), size)[0], expected)
        assert scene.radiometry.stretch[3] == (-5, 5)
    assert np.array_equal(pixels[..., :3], expected)
    assert np.array_equal(pixels[..., 4], expected[..., 0])


@pytest.mark.parametrize(
    ("training", "training_bands", "prediction", "expected"),
    [
        ("rgbn", (1, 2, 3, 4), "bgrn", (3, 2, 1, 4)),
        ("rgbn", (1, 2, 3, 4), "rgben", (1, 2, 3, 5)),
        ("rgbn", (1, 2, 3, 4), "default rgbx", (1, 2, 3, 4)),
        ("rgbn", (4, 1, 2, 3), "bgrn", (4, 3, 2, 1)),
        ("default rgbx", (1, 2, 3, 4), "nrgb", (2, 3, 4, 1)),
        ("default rgbx", (1, 2, 3, 4), "unnamed 4", (1, 2, 3, 4)),
        ("vv vh", (1, 1, 1, 2), "vh vv", (2, 2, 2, 1)),
    ],
)
def test_extra_bands_are_matched_by_name(training, training_bands, prediction, expected, tmp_path):
    assert match_bands(tmp_path, training, training_bands, prediction) == expected
    assert match_bands(tmp_path, training, training_bands, prediction, "all") == expected


@pytest.mark.parametrize("prediction", ["rgb", "rgbt", "unnamed 5", "grey"])
def test_a_scene_without_the_extra_band_is_an_error(prediction, tmp_path):
    with pytest.raises(InputError, match=rf"{prediction}.tif: has no band that matches band 4 \(nir\)"):
        match_bands(tmp_path, "rgbn", (1, 2, 3, 4), prediction)


@pytest.mark.parametrize(
    ("training_bands", "explicit_bands"),
    [((1, 2, 3), (1, 2, 3, 4)), ((1, 2, 3), "all"), ((1, 2, 3, 4), (1, 2, 3))],
)
def test_explicit_bands_must_fit_the_model(training_bands, explicit_bands, tmp_path):
    with pytest.raises(InputError, match=f"the model takes {len(training_bands)} bands"):
        match_bands(tmp_path, "rgbn", training_bands, "rgbn", explicit_bands)


def test_a_band_count_above_the_limit_is_an_error(tmp_path):
    with pytest.raises(InputError, match="65 bands are selected, above the limit of 64"):
        render_scene(write(tmp_path / "a.tif", noise(65, 4, 4)), bands="all")


def test_a_tile_gives_its_extra_bands_only_to_a_model_that_takes_them(cli, tmp_path):
    path = write(tmp_path / "a.tif", noise(4, 96, 96, "uint16", 400, 1400))
    arguments = ("tile", path, "--bands", "ALL", "--size", 64, "--overlap", 0)
    tile_path = cli(*arguments).path / "images/a_0_0.tif"
    window = (0, 0, 64, 64)
    with Scene(path, "all") as scene:
        expected, _ = scene.read_pixels(window)
    for spec, count in [(InputSpec(), 4), (InputSpec(bands="all"), 4), (InputSpec(channel_count=3), 3)]:
        with Scene(tile_path, input_spec=spec) as scene:
            assert np.array_equal(scene.read_pixels(window)[0], expected[..., :count])
    result = cli(*arguments, "--format", "png")
    assert result.exit_code == 2
    assert "Use --format tif" in result.stderr
