from pathlib import Path

import pytest
import shapely

from fsodkit.counting.plots import read_plots
from tests.counting.grid import (
    DETECTED,
    GRID,
    SCENE,
    create_boxes,
    select_points,
    write_features,
    write_raster,
)


@pytest.fixture
def found(cli):
    write_raster("scene.tif")
    write_features("found.gpkg", create_boxes(DETECTED), label="boat", score=0.9)
    halves = [shapely.box(0, 0, 410, 1000), shapely.box(410, 0, 1000, 1000)]
    write_features("zones.gpkg", halves, name=["west", "east"])


@pytest.fixture
def plots(cli, found, monkeypatch):
    """Thirty plots, with their objects as points in checked.gpkg. No overview image is drawn, for speed."""
    monkeypatch.setattr("fsodkit.stages.count_build._draw_overview", lambda *_: None)
    assert cli("count", "found.gpkg", *SCENE, "--sample", 30, "-o", "plots.csv").path
    plots = read_plots(Path("plots.csv"))
    write_features("checked.gpkg", shapely.points(select_points(GRID, plots)), label="boat")
    return plots
