"""Which plots count as checked."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from fsodkit.counting.unmarked_plots import PlotComparison
from fsodkit.errors import InputError
from tests.counting.grid import (
    CHECKED,
    DETECTED,
    GRID,
    assert_refused,
    create_boxes,
    mark_plots,
    select_points,
    write_features,
)


def test_unchecked_plots_are_not_taken_for_empty_ones(cli, plots):
    write_features("checked.gpkg", shapely.points(select_points(GRID, plots[:24])), label="boat")
    assert_refused(cli("count", "found.gpkg", *CHECKED), "plots 25, 26, 27", "--checked all")
    assert (
        cli("count", "found.gpkg", *CHECKED, "--checked", "all", "--json").json["counts"]["boat"]["estimate"]
        < 2200
    )
    mark_plots(range(25))
    result = cli("count", "found.gpkg", *CHECKED, "--json").json
    assert result["plots"]["checked"] == 24
    assert result["counts"]["boat"]["estimate"] == pytest.approx(2500, rel=0.03)


def test_a_partly_corrected_copy_of_the_detections_is_refused(cli, plots):
    corrected = np.unique(np.r_[DETECTED, select_points(GRID, plots[:20])], axis=0)
    write_features("checked.gpkg", create_boxes(corrected), label="boat")
    assert_refused(cli("count", "found.gpkg", *CHECKED), "corrects nothing in the plots 21, 22")


def test_interval_allows_for_unmarked_plots_that_were_skipped(cli, plots):
    write_features(
        "checked.gpkg", shapely.points(select_points(GRID, plots[1::3] + plots[2::3])), label="boat"
    )
    result = cli("count", "found.gpkg", *CHECKED, "--json").json
    boat = result["counts"]["boat"]
    assert boat["low"] < boat["estimate"] < 2000
    assert 2500 < boat["high"] < 2700
    assert result["plots"]["doubtful"] == list(range(1, 31, 3))
    assert "the interval is widened" in result["warnings"][0]


def test_plots_after_a_skipped_one_are_not_used(cli, plots):
    mark_plots({1, 2, 3, 5, 6})
    result = cli("count", "found.gpkg", *CHECKED, "--json")
    assert result.json["plots"]["checked"] == 3
    assert "2 checked plots are not used until plot 4" in result.stderr
    mark_plots({1})
    assert cli("count", "found.gpkg", *CHECKED, "--json").json["counts"]["boat"]["estimate"] is None


def test_empty_or_uncorrected_truth_is_refused_unless_it_is_confirmed(cli, plots):
    assert_refused(cli("count", "found.gpkg", *CHECKED[:-1], "found.gpkg"), "no correction")
    Path("empty.csv").write_text("image,label,x,y\n")
    assert_refused(cli("count", "found.gpkg", *CHECKED[:-1], "empty.csv"), "no object in any plot")
    mark_plots(range(31))
    assert_refused(cli("count", "found.gpkg", *CHECKED[:-1], "empty.csv"), "--checked marked")
    boat = cli("count", "found.gpkg", *CHECKED[:-1], "empty.csv", "--checked", "marked", "--json").json[
        "counts"
    ]["boat"]
    assert boat["estimate"] < 5
    assert boat["precision"] < 0.005


def find_doubtful_plots(objects, detections, differences):
    """Return the indices of the doubtful plots and the warnings. The last counts are outside the plots."""
    warnings = []
    comparison = PlotComparison(*map(np.array, (objects, detections, differences)))
    return np.flatnonzero(comparison.find_doubtful_plots(Path("checked.gpkg"), warnings)).tolist(), warnings


@pytest.mark.parametrize(
    ("objects", "differences", "expected", "warning_count"),
    [
        ([9, 0, 9, 9, 9, 0], [19, 1, 19, 19, 19, 100], [], 0),
        ([9, 0, 9, 9, 0, 0], [19, 1, 19, 19, 10, 100], [1, 4], 1),
        ([0, 0, 0, 9, 9, 90], [10, 1, 10, 19, 19, 190], [], 1),
        ([12, 1, 10, 12, 12, 100], [2, 0, 0, 2, 2, 0], [1, 2], 1),
        ([12, 1, 10, 12, 12, 120], [2, 0, 0, 2, 2, 20], [], 0),
        ([10, 1, 10, 10, 10, 100], [0] * 6, [], 1),
    ],
    ids=["false-positive", "last-plot", "whole-scene", "copy", "whole-scene-matches", "unedited-copy"],
)
def test_unedited_dense_plots_are_doubtful_in_a_layer_drawn_for_the_plots(
    objects, differences, expected, warning_count
):
    indices, warnings = find_doubtful_plots(objects, [10, 1, 10, 10, 10, 100], differences)
    assert (indices, len(warnings)) == (expected, warning_count)


def test_partial_check_of_a_sparse_scene_is_refused():
    with pytest.raises(InputError, match="no object in the plots 11, 12"):
        find_doubtful_plots([1] * 10 + [0] * 21, [1] * 31, [2] * 10 + [1] * 21)
