"""The change between two dates."""

from rasterio import Affine

from fsodkit.counting.change import compute_change
from fsodkit.report.counts import build_tables
from tests.counting.grid import (
    CHECKED,
    GRID,
    SCENE,
    assert_refused,
    create_boxes,
    write_features,
    write_raster,
)
from tests.stub_detector import NORTH_UP


def test_change_between_dates_has_an_interval_and_needs_the_same_area(cli, plots):
    june = cli("count", "found.gpkg", *CHECKED, "--zones", "zones.gpkg", "--tag", "june", "--json").json[
        "counts"
    ]["boat"]
    write_features("july.gpkg", create_boxes(GRID[:2000]), label="Boat")
    since = ("--since", "counts:june")
    result = cli("count", "july.gpkg", *SCENE, *since, "--json")
    assert result.json["change"]["counts"]["Boat"] == {
        "detected": 750,
        "estimate": None,
        "low": None,
        "high": None,
    }
    assert "change is in detections" in result.stderr
    cli("count", "july.gpkg", *SCENE, "--sample", 1000, "-o", "july.csv")
    checked = ("--plots", "july.csv", "--truth", "july.gpkg", "--checked", "all", "--zones", "zones.gpkg")
    change = cli("count", "july.gpkg", *SCENE, *checked, *since, "--json").json["change"]
    limits = [change["counts"]["Boat"][key] for key in ("low", "estimate", "high")]
    assert limits == [2000 - june[key] for key in ("high", "estimate", "low")]
    assert change["zones"]["west"]["Boat"]["low"] < -200 < change["zones"]["west"]["Boat"]["high"]
    write_raster("shifted.tif", transform=NORTH_UP @ Affine.translation(300, 0))
    assert_refused(cli("count", "july.gpkg", "--images", "shifted.tif", *since), "covers another area")


def test_class_of_one_date_has_no_detections_on_the_other():
    def summarize(**counts):
        records = {
            name: {"detected": count, "estimate": None, "area_km2": 1} for name, count in counts.items()
        }
        return {"counts": records, "zones": {}, "scenes": {}, "centre": None}

    later = summarize(boat=7, buoy=1)
    change = compute_change(summarize(boat=3, raft=2), later, "counts:june", [])
    (table,) = build_tables(later | {"change": change}, 10)
    assert table.rows == [["boat", "7", "+4"], ["buoy", "1", "+1"], ["raft", "0", "-2"]]
