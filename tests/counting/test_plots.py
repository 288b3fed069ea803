"""Drawing plots, and reading the plots file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio.warp import transform as warp

from fsodkit.counting.plots import read_plots, write_plot_table
from tests.counting.grid import CHECKED, GRID, SCENE, assert_refused, create_boxes, mark_plots, write_features
from tests.stub_detector import NORTH_UP, UTM


@pytest.mark.parametrize("name", ["plots.gpkg", "plots.geojson"])
def test_plot_layer_shows_the_plots_and_gives_the_estimate_in_another_workspace(cli, plots, name):
    expected = cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]
    cli("count", "found.gpkg", *SCENE, "--sample", 30, "-o", name)
    metadata, _, wkb, _ = pyogrio.raw.read(name)
    corners = np.reshape(plots[0].window_px, (2, 2))
    expected_corner = warp(UTM, metadata["crs"], *(NORTH_UP @ corners.T))[0][0]
    assert shapely.from_wkb(wkb[0]).bounds[0] == pytest.approx(expected_corner, abs=1e-6)
    write_features("all.geojson", create_boxes(GRID), "EPSG:4326", label="Boat")
    result = cli(
        "count", "found.gpkg", *SCENE, "--plots", name, "--truth", "all.geojson", "-w", "other", "--json"
    )
    assert result.json["counts"] == expected


def test_the_threshold_and_aoi_of_the_draw_are_required(cli, found):
    write_features(
        "found.gpkg", create_boxes(GRID), label="boat", score=np.where(GRID[:, 1] % 40 == 10, 0.9, 0.2)
    )
    write_features("aoi.gpkg", [shapely.Polygon([(0, 0), (1000, 0), (0, 1000)])])
    write_features("checked.gpkg", shapely.points(GRID), label="boat")
    aoi = ("--aoi", "aoi.gpkg")
    cli("count", "found.gpkg", *SCENE, *aoi, "--min-score", 0.5, "--sample", 30, "-o", "plots.csv")
    boat = cli("count", "found.gpkg", *CHECKED, *aoi, "--json").json["counts"]["boat"]
    assert boat["detected"] == 625
    assert boat["low"] <= 1225 <= boat["high"]
    assert_refused(cli("count", "found.gpkg", *CHECKED), "drawn in another area")
    assert_refused(
        cli("count", "found.gpkg", *CHECKED, *aoi, "--min-score", 0.1, "-w", "other"), "--min-score (0.5)"
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plots: plots[:3] + plots[4:], "plot 4 is missing"),
        (lambda plots: plots + plots[:1], "plot 1 is repeated"),
        (lambda plots: [replace(plot, probability=0.01) for plot in plots], "changed or rounded"),
    ],
)
def test_edited_plots_are_refused(cli, plots, edit, message):
    write_plot_table(Path("plots.csv"), edit(plots))
    assert_refused(cli("count", "found.gpkg", *CHECKED), message)


def test_plots_saved_by_a_spreadsheet_are_read(cli, plots):
    header, *rows = Path("plots.csv").read_text().replace(",", ";").replace(";0.", ";0,").splitlines()
    Path("plots.csv").write_text(
        "\r\n".join(["Plots", header.upper(), *reversed(rows), ";" * 13]), "utf-8-sig"
    )
    assert read_plots(Path("plots.csv")) == plots


def test_polygons_drawn_by_hand_are_not_plots(cli, plots):
    result = cli("count", "found.gpkg", *SCENE, "--plots", "zones.gpkg", "--truth", "checked.gpkg")
    assert_refused(result, "probabilities are unknown")


def test_a_larger_sample_keeps_the_plots_and_their_marks(cli, found):
    cli("count", "found.gpkg", *SCENE, "--sample", 5, "--seed", 7, "-o", "plots.csv")
    mark_plots({1, 2})
    assert cli("count", "found.gpkg", *SCENE, "--sample", 9, "--plots", "plots.csv", "-o", "more.csv").path
    extended = read_plots(Path("more.csv"))
    assert (len(extended), extended[:5]) == (9, read_plots(Path("plots.csv")))
    assert_refused(cli("count", "found.gpkg", *SCENE, "--sample", 9, "-o", "plots.csv"), "was edited")


def test_a_scene_with_no_detection_is_sampled_by_area(cli, found):
    Path("found.csv").write_text("image,label,score,xmin,ymin,xmax,ymax\n")
    assert cli("count", "found.csv", *SCENE, "--sample", 3, "-o", "plots.csv").path
    write_features("checked.gpkg", shapely.points(GRID), label="boat")
    assert cli("count", "found.csv", *CHECKED, "--json").json["counts"]["boat"]["estimate"] == 2500
