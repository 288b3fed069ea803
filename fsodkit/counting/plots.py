"""The plots file: a row for each plot to check, with what the estimator needs to know about it."""

import csv
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from fsodkit.errors import InputError
from fsodkit.formats.fields import format_class_name
from fsodkit.formats.raw_annotations import format_quoted_list, parse_boolean, parse_finite
from fsodkit.formats.readers.table import read_columns
from fsodkit.formats.spreadsheet import escape_formula
from fsodkit.settings.count import MAX_PLOTS
from fsodkit.structures.boxes import Window
from fsodkit.structures.dataset import normalize_class_name
lazy from fsodkit.formats.readers.layer_file import read_layer

PLOTS_FILE = "plots.csv"
_RESTORE_HINT = (
    "Only `checked` may be edited. Restore the file, or write it again with the same --sample command."
)


@dataclass(frozen=True)
class Plot:
    """One row of the plots file. The names of the fields are the file's columns."""

    plot: int
    """Its position in the draw, from 1."""
    checked: bool
    image: str
    """The shortest end of the scene's path that is unique."""
    xmin_px: int
    ymin_px: int
    xmax_px: int
    ymax_px: int
    detected: int
    """The detections of all classes whose centre was in the plot when it was drawn."""
    probability: float
    """Of being drawn first."""
    frame_size: int
    """The number of plots in the study area."""
    min_score: float
    seed: int
    design: str
    """A hash of the study area and the counts by class, a hyphen, and a hash of the sampling frame."""
    checksum: str = ""

    @property
    def window_px(self) -> Window:
        """`xmin, ymin, xmax, ymax` in the pixels of `image`."""
        return self.xmin_px, self.ymin_px, self.xmax_px, self.ymax_px

    def update_checksum(self) -> Self:
        """Return the plot with the checksum of the values on which the estimate depends."""
        values = (self.plot, self.window_px, self.detected, f"{self.probability:.6g}", self.frame_size)
        # The letter keeps a spreadsheet from reading the checksum as a number.
        return replace(self, checksum=f"c{zlib.crc32(repr(values).encode()):08x}")


PLOT_FIELDS = tuple(field.name for field in fields(Plot))


def write_plot_table(path: Path, plots: Sequence[Plot]) -> None:
    """Write `plots` as CSV."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(PLOT_FIELDS)
        for plot in plots:
            number, checked, image, *others = astuple(plot)
            writer.writerow([number, int(checked), escape_formula(image), *others])


def read_plots(path: Path) -> list[Plot]:
    """Return the plots in a CSV file or a layer, in draw order. A layer's geometry is not read."""
    keys = {normalize_class_name(field.name): field for field in fields(Plot)}
    if path.suffix.lower() in (".csv", ".tsv"):
        columns = read_columns(path, [key for key, field in keys.items() if field.type in (int, float)])
    else:
        layer_fields = read_layer(path, "plots").fields
        columns = {normalize_class_name(name): values for name, values in layer_fields.items()}
    if missing := [field.name for key, field in keys.items() if key not in columns]:
        raise InputError(
            f"{path} lacks the fields {format_quoted_list(missing, 3)}, so the plots' probabilities are "
            "unknown. Give --plots a file that `fsodkit count --sample` wrote, with all its fields."
        )
    if not 0 < len(columns["plot"]) <= MAX_PLOTS:
        raise InputError(f"{path} has {len(columns['plot']):,} plots: expected 1 to {MAX_PLOTS:,}.")
    plots = []
    for row, values in enumerate(zip(*(columns[key] for key in keys), strict=True), 1):
        try:
            plot = Plot(*map(_parse_value, values, (field.type for field in keys.values()), strict=True))
        except ValueError as error:
            raise InputError(f"{path}, row {row}: {error}. {_RESTORE_HINT}") from None
        if plot != plot.update_checksum():
            raise InputError(f"{path}, plot {plot.plot}: a value was changed or rounded. {_RESTORE_HINT}")
        plots.append(plot)
    plots.sort(key=lambda plot: plot.plot)
    for number, plot in enumerate(plots, 1):
        if plot.plot > number:
            raise InputError(f"{path}: plot {number} is missing, which would bias the count. {_RESTORE_HINT}")
        if plot.plot < number or (plot.design, plot.seed) != (plots[0].design, plots[0].seed):
            raise InputError(f"{path}: plot {plot.plot} is repeated, or from another draw. {_RESTORE_HINT}")
    return plots


def _parse_value(value: object, field_type: Any) -> Any:
    if field_type is bool:
        text = format_class_name(value)
        return text.lower() in ("x", "y") or parse_boolean(text.removesuffix(".0"), "checked")
    return format_class_name(value) if field_type is str else field_type(parse_finite(value))
