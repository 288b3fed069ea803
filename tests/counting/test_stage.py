"""`count` as a stage: its artifact, outputs and usage errors."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

import fsodkit
from fsodkit.settings.count import CountSettings
from tests.counting.grid import CHECKED, SCENE, assert_refused, write_features
from tests.stub_detector import StubDetector, make_model, use_detector, write_scene


def test_names_stay_text_in_the_report_and_the_table(cli, plots):
    write_features("zones.gpkg", [shapely.box(0, 0, 500, 500)], name="=<script>")
    artifact = cli("count", "found.gpkg", *CHECKED, "--zones", "zones.gpkg", "-o", "report.html").path
    page = Path("report.html").read_text()
    assert "=&lt;script&gt;" in page
    assert "Objects in scene.tif" in page
    assert "zone,'=<script>,boat,325," in (artifact / "counts.csv").read_text()


def test_predict_ends_with_counts_an_overview_and_a_command_that_keeps_its_aoi(cli, monkeypatch):
    make_model()
    use_detector(monkeypatch, StubDetector())
    objects = [(10, 20, 50, 40, 0, 90), (100, 20, 140, 40, 0, 20), (300, 100, 340, 160, 1, 70)]
    write_scene("scene.tif", (400, 200), objects)
    write_features("aoi.gpkg", [shapely.box(0, 0, 200, 200)])
    result = cli("predict", "scene.tif", "--aoi", "aoi.gpkg", "-o", "found.gpkg")
    assert "ship: 1 detection\nstorage tank: 0 detections" in result.stderr
    assert str(result.path / "overview.jpg") in result.stderr
    overview = np.array(Image.open(result.path / "overview.jpg")).astype(int)
    rows, columns = np.nonzero(np.abs(overview[36:] - (255, 214, 10)).max(2) < 50)
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == pytest.approx((65, 119, 303, 238), abs=2)

    drawn = cli(*shlex.split(result.stderr.splitlines()[-1].partition(": fsodkit")[2]))
    write_features("checked.gpkg", shapely.points([(30, 30), (120, 30), (320, 130)]), label="ship")
    counts = cli(*shlex.split(drawn.stderr.splitlines()[-1])[1:], "--json").json["counts"]
    assert (counts["ship"]["detected"], counts["ship"]["estimate"]) == (1, 2)
    assert counts["ship"]["area_km2"] == pytest.approx(0.01, rel=2e-3)
    assert (
        cli("count", "found.gpkg", "--json").json["counts"]["ship"]["area_km2"] == counts["ship"]["area_km2"]
    )
    Path("aoi.gpkg").unlink()
    assert_refused(cli("count"), "covers only the AOI")


def test_python_function_returns_the_artifact_and_reuses_it(found):
    settings = CountSettings(sample=4)
    artifact = fsodkit.count("found.gpkg", images="scene.tif", settings=settings)
    assert (artifact.id, artifact.manifest.summary["plots"]["drawn"]) == ("counts:v1", 4)
    assert fsodkit.count("found.gpkg", images="scene.tif", settings=settings).reused


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--sample", 30), "--images"),
        (("--truth", "found.gpkg"), "needs --plots"),
        ((*SCENE, "--sample", 30, "-o", "plots.shp"), "unsupported suffix"),
        (("--zones", "zones.gpkg", "--zone-field", "code"), "no field 'code'"),
        (("--zones", "missing.gpkg"), "no such file"),
    ],
)
def test_bad_usage_is_refused(cli, found, arguments, message):
    assert_refused(cli("count", "found.gpkg", *arguments), message)


def test_layer_whose_coordinates_are_text_is_refused(cli):
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Point", "coordinates": ["3", "45"]}}
    Path("found.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    assert_refused(cli("count", "found.geojson"), "none has a valid geometry")


def test_total_row_of_a_spreadsheet_is_no_detection(cli):
    rows = ["image,label,xmin,ymin,xmax,ymax", "a.png,boat,1,1,9,9", "a.png,boat,2,2,8,8", "Total,,3,3,17,17"]
    Path("found.csv").write_text("\n".join(rows))
    counts = cli("count", "found.csv", "--json").json["counts"]
    assert {name: record["detected"] for name, record in counts.items()} == {"boat": 2}
