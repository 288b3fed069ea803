"""Which ground is counted: nodata, plain images, overlapping scenes and seams."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio import Affine

from fsodkit.counting.plots import read_plots
from tests.counting.grid import (
    DETECTED,
    GRID,
    SCENE,
    assert_refused,
    create_boxes,
    write_features,
    write_raster,
)
from tests.stub_detector import NORTH_UP, UTM, StubDetector, make_model, use_detector, write_scene

pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")


def test_nodata_is_excluded_from_areas_and_plots_but_a_saturated_object_is_not(cli, found):
    values = np.full((1, 1000, 1000), 90, np.uint8)
    values[:, :, 400:] = 255
    values[:, 5:15, 5:15] = 255
    write_raster("scene.tif", values=values, nodata=255)
    result = cli("count", "found.gpkg", *SCENE, "--zones", "zones.gpkg", "--sample", 1000, "--json")
    assert result.json["counts"]["boat"]["detected"] == 500
    assert result.json["counts"]["boat"]["area_km2"] == pytest.approx(0.1, rel=2e-3)
    assert result.json["zones"]["east"]["boat"]["coverage"] == 0
    assert result.json["zones"]["east"]["boat"]["density_per_km2"] is None
    assert "750 detections of found.gpkg are not counted" in result.stderr
    assert max(plot.xmax_px for plot in read_plots(Path(result.json["artifact"], "plots.csv"))) == 400


@pytest.mark.parametrize("suffix", [".csv", ".gpkg"])
def test_directory_of_plain_images(cli, suffix):
    Path("images").mkdir()
    for name in "abc":
        Image.new("RGB", (300, 200)).save(f"images/{name}.png")
    Path("found.csv").write_text(
        "image,label,xmin,ymin,xmax,ymax\na.png,seal,10,10,30,30\nb.png,seal,10,10,30,30\n"
    )
    if suffix == ".csv":
        Path("checked.csv").write_text("Image;X;Y\na.png;20,5;20\nc.png;20;20\nc.png;50;20\n")
    else:
        write_features(
            "checked.gpkg",
            shapely.points([(20, 20), (20, 20), (50, 20)]),
            None,
            image=["a.png", "c.png", "c.png"],
        )
    cli("count", "found.csv", "--images", "images", "--sample", 30, "-o", f"plots{suffix}")
    checked = ("--plots", f"plots{suffix}", "--truth", f"checked{suffix}")
    result = cli("count", "found.csv", "--images", "images", *checked, "--json").json
    seal = result["counts"]["seal"]
    assert (seal["detected"], seal["estimate"], seal["precision"], seal["density_per_km2"]) == (
        2,
        3,
        0.5,
        None,
    )
    assert seal["recall"] == pytest.approx(1 / 3, abs=1e-4)
    assert {name: scene["seal"]["detected"] for name, scene in result["scenes"].items()} == {
        "a.png": 1,
        "b.png": 1,
        "c.png": 0,
    }


@pytest.mark.parametrize("detections", ["found.gpkg", "found.csv"])
def test_overlapping_scenes_count_each_object_and_area_once(cli, found, detections):
    write_raster("left.tif", (600, 1000))
    write_raster("right.tif", (600, 1000), NORTH_UP @ Affine.translation(400, 0))
    rows = [
        f"{name},boat,0.9,{x - offset - 5},{y - 5},{x - offset + 5},{y + 5}"
        for name, offset in (("left.tif", 0), ("right.tif", 400))
        for x, y in DETECTED
        if 0 < x - offset < 600
    ]
    Path("found.csv").write_text("\n".join(["image,label,score,xmin,ymin,xmax,ymax", *rows]))
    scenes = ("--images", "right.tif", "--images", "left.tif")
    cli("count", detections, *scenes, "--sample", 1000, "-o", "plots.gpkg")
    write_features("checked.gpkg", shapely.points(GRID))
    result = cli("count", detections, *scenes, "--plots", "plots.gpkg", "--truth", "checked.gpkg", "--json")
    boat = result.json["counts"]["boat"]
    assert (boat["detected"], boat["estimate"]) == (1250, 2500)
    assert boat["area_km2"] == pytest.approx(0.25, rel=2e-3)


def test_two_dates_in_one_count_are_refused(cli, found):
    shutil.copy("scene.tif", "july.tif")
    assert_refused(cli("count", "found.gpkg", *SCENE, "--images", "july.tif"), "counted twice")
    write_features(
        "both.gpkg", create_boxes(GRID), image=np.where(GRID[:, 1] % 40 == 10, "scene.tif", "july.tif")
    )
    assert_refused(cli("count", "both.gpkg"), "count twice")
    assert cli("count", "both.gpkg", *SCENE, "--json").json["counts"]["object"]["detected"] == 1250


@pytest.mark.parametrize(
    ("transform", "crs"),
    [
        (NORTH_UP @ Affine.rotation(30), UTM),
        (Affine(5e-6, 0, 179.9993, 0, -5e-6, -17), "EPSG:4326"),
        (NORTH_UP, None),
    ],
    ids=["rotated", "antimeridian", "no-crs"],
)
def test_artifact_and_its_exports_count_an_object_on_a_seam_once(cli, monkeypatch, transform, crs):
    make_model()
    use_detector(monkeypatch, StubDetector())
    left = [(10, 20, 50, 40, 0, 90), (100, 20, 140, 40, 0, 20), (190, 100, 200, 130, 0, 90)]
    write_scene("left.tif", (200, 200), left, transform, crs)
    write_scene(
        "right.tif", (200, 200), [(0, 100, 30, 130, 0, 90)], transform @ Affine.translation(200, 0), crs
    )
    cli("predict", "left.tif", "right.tif", "-o", "found.gpkg")
    cli("predict", "left.tif", "right.tif", "-o", "all.csv", "--min-score", 0)
    cli("count", "--sample", 30, "-o", "plots.gpkg")
    Path("checked.csv").write_text("image,label,x,y\nleft,ship,30,30\nleft,ship,120,30\nright,ship,10,115\n")
    for detections in ("detections:v1", "found.gpkg", "all.csv"):
        result = cli("count", detections, "--plots", "plots.gpkg", "--truth", "checked.csv", "--json").json
        ship = result["counts"]["ship"]
        assert (ship["detected"], ship["estimate"], ship["precision"]) == (2, 3, 1)
        assert result["scenes"]["right.tif"]["ship"]["detected"] == 1
    assert cli("count", "all.csv", "--json").json["counts"]["ship"]["detected"] == 2
