"""The sample plots of `count`, as the layer `plots` of an edits file."""

import sqlite3
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import shapely

from fsodkit.counting.plots import Plot, read_plots
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.review import geopackage
from fsodkit.review.edits_file import PLOTS_LAYER, EditsFile
from fsodkit.review.features import Box


@dataclass(frozen=True)
class ScenePlot:
    """A plot, with the index of its scene; -1 if that scene is not in the review."""

    record: Plot
    image_index: int

    @classmethod
    def from_records(cls, records: Sequence[Plot], edits: EditsFile) -> list[Self]:
        names = list(dict.fromkeys(record.image for record in records))
        indices = ImageMatcher.from_images(edits.images).match_all(names, edits.path)
        index_by_name = dict(zip(names, indices, strict=True))
        return [cls(record, index_by_name[record.image]) for record in records]

    @property
    def box(self) -> Box:
        return self.record.xmin_px, self.record.ymin_px, self.record.xmax_px, self.record.ymax_px


def read_scene_plots(edits: EditsFile) -> list[ScenePlot]:
    """Return the plots in the order in which they are checked."""
    with geopackage.open_database(edits.path) as database:
        has_plots = database.execute(f"SELECT 1 FROM {PLOTS_LAYER}").fetchone()
    return ScenePlot.from_records(read_plots(edits.path), edits) if has_plots else []


def write_scene_plots(database: sqlite3.Connection, edits: EditsFile, plots: Sequence[ScenePlot]) -> None:
    """Replace the plots, in an open transaction of `edits`."""
    database.execute(f"DELETE FROM {PLOTS_LAYER}")
    for plot in plots:
        geometry = edits.convert_to_map(shapely.box(*plot.box), plot.image_index, PLOTS_LAYER)
        geopackage.insert_feature(database, PLOTS_LAYER, geometry, asdict(plot.record))


def mark_plot(database: sqlite3.Connection, number: int, is_checked: bool) -> None:
    database.execute(f"UPDATE {PLOTS_LAYER} SET checked = ? WHERE plot = ?", [is_checked, number])
