"""The files that `count` writes for other programs: the table of counts, and the plots as a layer."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fsodkit.counting.plots import PLOT_FIELDS
from fsodkit.counting.sample import PlotSample
from fsodkit.counting.study_area import translate_geometries
from fsodkit.errors import InputError
from fsodkit.formats.spreadsheet import escape_formula
from fsodkit.formats.writers.vector import select_layer_crs, write_features
from fsodkit.report.counts import pair_changes
from fsodkit.scenes.georeference import reproject

_VALUE_KEYS = (
    "detected", "estimate", "low", "high", "precision", "recall", "area_km2", "density_per_km2", "coverage",
)  # fmt: skip
_CHANGE_KEYS = ("detected", "estimate", "low", "high")


def write_count_table(path: Path, summary: dict[str, Any]) -> None:
    """Write the `summary` of a count as CSV: a row for each class in total, by zone and by scene."""
    change = summary["change"]
    change_keys = _CHANGE_KEYS if change else ()
    scopes = {
        "total": ({"": summary["counts"]}, {"": change["counts"]} if change else {}),
        "zone": (summary["zones"], change["zones"] if change else {}),
        "scene": (summary["scenes"], {}),
    }
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["scope", "name", "label", *_VALUE_KEYS, *(f"change_{key}" for key in change_keys)])
        for scope, (areas, changes) in scopes.items():
            for name, records in areas.items():
                for label, record, difference in pair_changes(records, changes.get(name, {})):
                    values = [*map(record.get, _VALUE_KEYS), *map(difference.get, change_keys)]
                    writer.writerow([scope, escape_formula(name), escape_formula(label), *values])


def write_plot_layer(path: Path, sample: PlotSample) -> None:
    """Write `sample` as the layer `plots`. With no georeference it is in pixels, y negative as in QGIS."""
    area = sample.area
    polygons = translate_geometries(sample.polygons, -area.origins[sample.scene_indices])
    crs = ""
    if any(area.georeferences) or path.suffix.lower() != ".gpkg":
        try:
            crs = select_layer_crs(path, area.paths, area.georeferences)
        except InputError:
            raise InputError(
                f"{path.name} cannot hold the coordinates of these scenes. Use -o plots.csv."
            ) from None
    for row, scene_index in enumerate(sample.scene_indices):
        if georeference := area.georeferences[scene_index]:
            xy = georeference.to_map(shapely.get_coordinates(polygons[row]))
            xy = reproject(xy, georeference.crs, crs)
        else:
            xy = shapely.get_coordinates(polygons[row]) * (1, -1)
        polygons[row] = shapely.set_coordinates(polygons[row], xy)
    columns = {name: np.array([getattr(plot, name) for plot in sample.plots]) for name in PLOT_FIELDS}
    fields = {
        name: column.astype(object) if column.dtype.kind == "U" else column
        for name, column in columns.items()
    }
    geometry_type = "Polygon"
    if (shapely.get_num_geometries(polygons) > 1).any():
        geometry_type = "MultiPolygon"
        polygons = np.array([shapely.multipolygons(shapely.get_parts(polygon)) for polygon in polygons])
    write_features(path, "plots", shapely.orient_polygons(polygons), fields, crs, geometry_type)
