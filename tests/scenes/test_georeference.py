import numpy as np
import pytest
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine

from fsodkit.errors import InputError
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import noise, write


def georeference(path):
    with Scene(path) as scene:
        return scene.georeference


def unit(index):
    return np.eye(20)[index].tolist()


# Each puts the position 30, 10 px at 3° E, 42° N, in a scene of 40 × 20 px.
GCPS = [GroundControlPoint(y, x, 2.97 + x / 1000, 42.01 - y / 1000) for x in (0, 40) for y in (0, 20)]
RPCS = RPC(
    height_off=100, height_scale=1, lat_off=42, lat_scale=0.01, long_off=3, long_scale=0.01,
    line_off=9.5, line_scale=10, samp_off=29.5, samp_scale=10,  # RPCs count from a pixel's centre
    line_num_coeff=np.negative(unit(2)).tolist(), line_den_coeff=unit(0),
    samp_num_coeff=unit(1), samp_den_coeff=unit(0),
)  # fmt: skip
MODELS = {
    "affine": {"crs": "EPSG:4326", "transform": Affine(0.001, 0, 2.97, 0, -0.001, 42.01)},
    "control points only": {"crs": "EPSG:4326", "gcps": GCPS},
    "RPCs only": {"rpcs": RPCS},
}


@pytest.mark.parametrize("model", MODELS)
def test_known_longitude_and_latitude_in_a_scene_and_in_its_tile(model, cli, tmp_path):
    path = write(tmp_path / "a.tif", noise(3, 20, 40), **MODELS[model])
    scene = georeference(path)
    assert CRS.from_wkt(scene.crs).to_epsg() == 4326
    assert scene.to_map([(30, 10), (0, 0)]) == pytest.approx(np.array([(3, 42), (2.97, 42.01)]), abs=1e-6)
    assert scene.to_pixels([(3, 42)])[0] == pytest.approx((30, 10), abs=1e-3)
    assert scene.to_map([]).shape == (0, 2)
    for suffix in ("tif", "png", "jpg"):
        tiles = cli("tile", path, "--size", 16, "--overlap", 4, "--format", suffix).path
        tile = georeference(tiles / f"images/a_24_4.{suffix}")
        assert tile.to_map([(6, 6)])[0] == pytest.approx((3, 42), abs=1e-6)


@pytest.mark.parametrize(
    ("crs", "x", "y", "step", "metres"),
    [
        ("EPSG:32631", 500_000, 4_650_000, 0.5, 0.5 / 0.9996),
        ("EPSG:2263", 1_000_000, 200_000, 1, 0.3048),  # US survey feet
        ("EPSG:3857", 0, 8_399_738, 1, 0.501),  # Web Mercator doubles lengths at 60° N
        ("EPSG:4326", 10, 60, 1e-5, (0.558 * 1.114) ** 0.5),
        ('LOCAL_CS["site",UNIT["foot",0.3048]]', 100, 100, 2, 0.6096),
    ],
)
def test_resolution_is_in_true_metres(crs, x, y, step, metres, tmp_path):
    path = write(tmp_path / "a.tif", noise(1, 4, 4), crs=crs, transform=Affine(step, 0, x, 0, -step, y))
    assert georeference(path).resolution_m == pytest.approx(metres, rel=1e-3)


@pytest.mark.parametrize("prj", ["a.prj", "a.PRJ"])
def test_a_world_file_places_an_image_once_a_prj_names_its_crs(tmp_path, prj):
    path = write(tmp_path / "a.png", noise(3, 4, 4))
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n500001\n4649999\n")
    assert georeference(path) is None
    (tmp_path / prj).write_text(CRS.from_epsg(32631).to_wkt(version="WKT1_ESRI"), encoding="utf-8-sig")
    assert georeference(path).to_map([(0, 0), (4, 1)]).tolist() == [
        [500_000, 4_650_000],
        [500_008, 4_649_998],
    ]
    (tmp_path / prj).write_text("UTM, I think")
    with pytest.raises(InputError, match=r"(?i)a\.prj: not a coordinate system"):
        georeference(path)


def test_a_crs_without_a_position_places_nothing(tmp_path):
    assert (
        georeference(write(tmp_path / "a.tif", noise(1, 4, 4), crs="EPSG:32631", transform=Affine.identity()))
        is None
    )
