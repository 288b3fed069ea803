"""A scene with a grid of objects, and the files that `count` reads about it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.warp import transform as warp

from fsodkit.counting.plots import read_plots, write_plot_table
from tests.stub_detector import NORTH_UP, UTM

# A 1,000 px scene of 0.25 km² has 2,500 boats on a grid. Every second row is detected, so any plot whose
# height is a multiple of 40 px has twice as many objects as detections.
GRID = np.array([(x, y) for y in range(10, 1000, 20) for x in range(10, 1000, 20)], float)
DETECTED = GRID[GRID[:, 1] % 40 == 10]
SCENE = ("--images", "scene.tif")
CHECKED = (*SCENE, "--plots", "plots.csv", "--truth", "checked.gpkg")


def write_raster(path, size=(1000, 1000), transform=NORTH_UP, values=None, **profile):
    values = np.full((1, size[1], size[0]), 90, np.uint8) if values is None else values
    shape = {"count": len(values), "height": values.shape[1], "width": values.shape[2], "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", crs=UTM, transform=transform, **shape, **profile) as raster:
        raster.write(values)


def write_features(path, shapes_px, crs=UTM, **fields):
    """Write shapes in the pixels of `NORTH_UP` as a layer in `crs`. None keeps pixels, with y negative."""

    def convert(xy):
        return xy * (1, -1) if crs is None else np.transpose(warp(UTM, crs, *(NORTH_UP @ xy.T)))

    shapes = shapely.transform(np.array(shapes_px, object), convert)
    columns = [np.array(np.broadcast_to(values, len(shapes))) for values in fields.values()]
    columns = [column.astype(object) if column.dtype.kind == "U" else column for column in columns]
    Path(path).unlink(missing_ok=True)
    pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, list(fields), geometry_type="Unknown", crs=crs)


def create_boxes(centres):
    return shapely.box(*(np.asarray(centres) - 5).T, *(np.asarray(centres) + 5).T)


def select_points(points, plots):
    windows = np.array([plot.window_px for plot in plots])
    return points[((points[:, None] >= windows[:, :2]) & (points[:, None] < windows[:, 2:])).all(2).any(1)]


def mark_plots(numbers):
    plots = read_plots(Path("plots.csv"))
    write_plot_table(Path("plots.csv"), [replace(plot, checked=plot.plot in numbers) for plot in plots])


def assert_refused(result, *phrases):
    assert result.exit_code == 2, result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
