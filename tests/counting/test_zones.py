"""Counts and areas by zone."""

import csv
from pathlib import Path

import pyogrio
import pytest
import shapely

from tests.counting.grid import (
    SCENE,
    assert_refused,
    write_features,
)


def test_layer_is_counted_by_zone_with_a_centre_on_the_boundary_counted_once(cli, found):
    result = cli("count", "found.gpkg", "--zones", "zones.gpkg", "-o", "counts.csv", "--json")
    assert result.json["counts"]["boat"]["detected"] == 1250
    assert result.json["counts"]["boat"]["estimate"] is None
    west = result.json["zones"]["west"]["boat"]
    assert (west["detected"], result.json["zones"]["east"]["boat"]["detected"]) == (500, 750)
    assert west["density_per_km2"] == pytest.approx(500 / (0.205 * 0.5), rel=2e-3)
    assert "detections, not verified objects" in result.stderr
    with Path("counts.csv").open() as file:
        rows = [(row["scope"], row["name"], row["detected"], row["estimate"]) for row in csv.DictReader(file)]
    assert rows == [("total", "", "1250", ""), ("zone", "west", "500", ""), ("zone", "east", "750", "")]


@pytest.mark.parametrize("images", [(), SCENE])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_zones_in_another_crs_give_the_same_counts_and_true_areas(cli, found, crs, images):
    parts = [shapely.box(0, 0, 200, 1000), shapely.box(100, 0, 400, 1000), shapely.box(0, 0, 1000, 500)]
    write_features("zones.gpkg", parts, crs, district=["west", "west", "north"])
    result = cli("count", "found.gpkg", *images, "--zones", "zones.gpkg", "--json")
    assert {name: zone["boat"]["detected"] for name, zone in result.json["zones"].items()} == {
        "west": 500,
        "north": 650,
    }
    assert result.json["zones"]["west"]["boat"]["area_km2"] == pytest.approx(0.1, rel=2e-3)
    assert "'west' and 'north' overlap" in result.stderr


@pytest.mark.parametrize("images", [(), SCENE])
def test_zones_that_declare_the_wrong_crs_are_refused(cli, found, images):
    wkb = shapely.to_wkb([shapely.box(500_000, 4_999_500, 500_500, 5_000_000)])
    pyogrio.raw.write("wrong.gpkg", wkb, [], [], geometry_type="Polygon", crs="EPSG:32632")
    assert_refused(cli("count", "found.gpkg", *images, "--zones", "wrong.gpkg"), "wrong.gpkg", "true CRS")


def test_an_empty_layer_has_no_detections(cli, found):
    write_features("found.gpkg", [], label="boat")
    for images in ((), SCENE):
        result = cli("count", "found.gpkg", *images, "--zones", "zones.gpkg", "--json").json
        assert (result["counts"], result["zones"]) == ({}, {"west": {}, "east": {}})
