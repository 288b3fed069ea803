"""Estimates from checked plots."""

import numpy as np
import pytest
import shapely

from tests.counting.grid import (
    CHECKED,
    DETECTED,
    GRID,
    SCENE,
    assert_refused,
    create_boxes,
    select_points,
    write_features,
    write_raster,
)


def test_checked_plots_correct_the_count_in_total_and_by_zone(cli, plots):
    result = cli("count", "found.gpkg", *CHECKED, "--zones", "zones.gpkg", "--json").json
    boat = result["counts"]["boat"]
    assert boat["detected"] == 1250
    assert 2350 < boat["low"] < 2500 < boat["high"] < 2650
    assert (boat["precision"], boat["recall"]) == pytest.approx((1, 0.5), abs=0.03)
    west = result["zones"]["west"]["boat"]
    assert 900 < west["low"] < 1000 < west["high"] < 1100
    assert west["estimate"] + result["zones"]["east"]["boat"]["estimate"] == pytest.approx(
        boat["estimate"], abs=1
    )


def test_checking_every_plot_gives_the_exact_count(cli, found):
    cli("count", "found.gpkg", *SCENE, "--sample", 1000, "-o", "plots.csv")
    write_features("checked.gpkg", [shapely.multipoints(GRID[:-7])])
    result = cli("count", "found.gpkg", *CHECKED, "--json")
    assert [result.json["counts"]["boat"][key] for key in ("estimate", "low", "high")] == [2493] * 3
    assert "exact" in result.stderr


def test_plots_with_no_error_still_give_an_interval(cli, plots):
    write_features("checked.gpkg", shapely.points(DETECTED), label="boat")
    boat = cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]["boat"]
    assert 1225 < boat["low"] < boat["estimate"] == 1250 < boat["high"] < 1275


def test_detections_that_learned_from_the_plots_do_not_bias_the_estimate(cli, plots):
    expected = cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]["boat"]
    fitted = np.unique(np.r_[DETECTED, select_points(GRID, plots)], axis=0)
    write_features("found.gpkg", create_boxes(fitted), label="boat", score=0.9)
    boat = cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]["boat"]
    assert boat == expected | {"detected": len(fitted), "precision": None, "recall": None}
    assert_refused(cli("count", "found.gpkg", *CHECKED, "-w", "other"), "drawn for other detections")
    write_raster("scene.tif", values=np.full((1, 1000, 1000), 91, np.uint8))
    assert_refused(cli("count", "found.gpkg", *CHECKED), "drawn on other imagery")


def test_class_names_of_checked_objects(cli, plots):
    expected = cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]["boat"]
    points = shapely.points(select_points(GRID, plots))

    def count_with_labels(first_label, others="boat", extra=()):
        shapes = [*points, *extra]
        write_features("checked.gpkg", shapes, label=[*[others] * (len(shapes) - 1), first_label])
        return cli("count", "found.gpkg", *CHECKED, "--json")

    assert count_with_labels("", " BOAT").json["counts"] == {"boat": expected}
    assert count_with_labels("boat", extra=points[:1]).json["counts"] == {"boat": expected}
    assert_refused(count_with_labels("boats"), "'boats'", "spell them alike")
    assert_refused(count_with_labels("ship", "ship"), "'ship'", "spell them alike")
    counts = count_with_labels("jetty", extra=points[:1]).json["counts"]
    assert counts["boat"] == expected
    assert (counts["jetty"]["detected"], counts["jetty"]["recall"]) == (0, 0)
    assert counts["jetty"]["estimate"] > 1
