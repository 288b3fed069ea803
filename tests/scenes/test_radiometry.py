import numpy as np
import pytest

from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import noise, render_scene, write

PERCENTILE = InputSpec(scaling="percentile")


def make_background(band_count=3, size=200, dtype="uint16"):
    return noise(band_count, size, size, dtype, 400, 1400)


def fit_limits(values):
    return Scene(values.transpose(1, 2, 0)).radiometry.stretch[0]


@pytest.mark.parametrize("size", [200, 1100])
@pytest.mark.parametrize(
    ("dtype", "fill_value"),
    [("int16", -9999), ("int16", -32768), ("int16", 32767), ("uint16", 65535), ("float32", -999)],
)
def test_an_undeclared_fill_value_equals_a_declared_one(dtype, fill_value, size, tmp_path):
    values = make_background(size=size, dtype=dtype)
    values[:, : size // 4] = fill_value
    rgb, valid = render_scene(write(tmp_path / "undeclared.tif", values))
    expected_rgb, _ = render_scene(write(tmp_path / "declared.tif", values, nodata=fill_value))
    assert np.array_equal(rgb, expected_rgb)
    assert np.array_equal(valid, values[0] != fill_value)


@pytest.mark.parametrize(
    ("fill_value", "scale", "dtype", "rows"),
    [
        (-1, 1e-4, "float32", slice(50)),
        (255, 1e-4, "float32", slice(50)),
        (1, 1, "uint16", slice(50)),
        (65535, 1, "uint16", slice(10, None, 30)),
    ],
)
def test_small_fill_values_and_dropped_scan_lines_are_masked(fill_value, scale, dtype, rows):
    values = (make_background() * scale).astype(dtype)
    values[:, rows] = fill_value
    valid = Scene(np.moveaxis(values, 0, -1)).picture((0, 0, *values.shape[:0:-1]))[1]
    assert np.array_equal(valid, values[0] != fill_value)


def test_negative_data_has_no_fill_value():
    values = noise(1, 100, 100, "int16", -110, -95)
    assert Scene(values[0]).picture((0, 0, 100, 100))[1].all()


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("size", [200, 1100])
@pytest.mark.parametrize("cloud_fraction", [0.03, 0.2, 0.45])
def test_a_cloud_is_excluded_from_the_stretch(cloud_fraction, size, band_count):
    values = make_background(band_count, size)
    cloud_size = round(size * cloud_fraction**0.5)
    values[:, 20 : 20 + cloud_size, 20 : 20 + cloud_size] = noise(
        1, cloud_size, cloud_size, "uint16", 8000, 9999
    )
    assert fit_limits(values) == pytest.approx((405, 1395), abs=3)


def test_the_soft_edge_of_a_cloud_is_excluded_from_the_stretch():
    distance = np.hypot(*np.mgrid[-100:100, -100:100])
    opacity = np.clip((55 - distance) / 25, 0, 1)
    values = make_background() * (1 - opacity) + 9000 * opacity
    assert fit_limits(values) == pytest.approx((405, 1395), abs=10)


@pytest.mark.parametrize("ship_value", [5000, 65535])
def test_small_bright_ships_stay_valid_and_distinct_from_the_sea(ship_value, tmp_path):
    values = noise(1, 200, 200, "uint16", 50, 300)
    for row in range(20, 180, 30):
        values[:, row : row + 6, 50:74] = ship_value
    rgb, valid = render_scene(write(tmp_path / "a.tif", values))
    is_ship = values[0] == ship_value
    assert valid.all()
    assert rgb[is_ship].min() == 255
    assert rgb[~is_ship].max() < 50


def test_speckled_land_is_not_a_cloud():
    values = np.random.default_rng(0).gamma(4, 25, (1, 200, 200))
    values[:, :, :60] *= 30
    assert fit_limits(values)[1] == np.percentile(values, 99.5)


def test_land_beside_dark_water_is_not_a_cloud():
    values = make_background()
    values[:, :, 60:] = noise(3, 200, 140, "uint16", 330, 370)
    assert fit_limits(values)[1] == np.percentile(values[0], 99.5)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        ("float32", 1),
        ("uint16", 1),
        ("int32", 1),
        ("uint16", 257),
        ("float32", 1 / 255),
        ("float64", 1 / 255),
    ],
)
def test_byte_values_in_another_type_are_unchanged(dtype, factor, tmp_path):
    values = noise(3, 30, 30, "uint8", 40, 160)
    path = write(tmp_path / "a.tif", (values * np.float64(factor)).astype(dtype))
    assert np.array_equal(render_scene(path)[0], values.transpose(1, 2, 0))


def test_reflectance_is_stretched():
    values = np.random.default_rng(0).uniform(0.02, 0.3, (3, 100, 100))
    assert fit_limits(values) == pytest.approx((0.0214, 0.2986), abs=0.001)


@pytest.mark.parametrize(
    ("outlier", "expected"), [(-9999, (-9999, 200)), (9000, (100, 9000)), (150, (100, 200))]
)
def test_percentile_scaling_includes_every_valid_pixel(outlier, expected):
    values = np.full((100, 100), 100, "int16")
    values[50:] = 200
    values[:20] = outlier
    assert Scene(values, input_spec=PERCENTILE).radiometry.stretch == (expected,)
