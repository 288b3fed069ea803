"""Means over seeds, and their layout as the papers print them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fsodkit.settings.pipeline import AxisValue, TableSettings

AVERAGED_AXES = ("seed", "train_seed")
"""The axes that are averaged over. `shots` goes across the table, and any other axis down it."""
COLUMN_AXIS = "shots"
DAGGER = "†"
_TIMING = {"seconds_per_step": ("Seconds a step", 3), "tiles_per_second": ("Tiles a second", 1)}


class RunResult(NamedTuple):
    """One run's metrics."""

    variant: str
    values: dict[str, AxisValue]
    learned_from_test: bool
    protocol: str
    metrics: dict[str, float | None]
    model: str
    evaluation: str


class Cell(NamedTuple):
    """The runs that differ only in their seeds."""

    variant: str
    values: dict[str, AxisValue]
    learned_from_test: bool
    protocol: str
    runs: int
    mean: dict[str, float | None]
    """None if any run lacks the metric."""
    std: dict[str, float | None]
    """The sample standard deviation; None for a single run."""


class TableLayout(NamedTuple):
    """The table as plain text, before any escaping."""

    header: list[str]
    rows: list[list[str]]
    text_columns: int
    """How many columns at the left hold names."""
    caption: str


def group_runs(runs: Sequence[RunResult]) -> list[list[RunResult]]:
    """The runs of each cell."""
    # Seeds that led to one and the same evaluation, as in a variant that never uses them, count once.
    groups: dict[tuple, dict[str, RunResult]] = defaultdict(dict)
    for run in runs:
        groups[run.variant, *_get_fixed_values(run).items()].setdefault(run.evaluation, run)
    return [list(group.values()) for group in groups.values()]


def aggregate_runs(runs: Sequence[RunResult]) -> list[Cell]:
    return [_aggregate_cell(group) for group in group_runs(runs)]


def _get_fixed_values(run: RunResult) -> dict[str, AxisValue]:
    return {axis: value for axis, value in run.values.items() if axis not in AVERAGED_AXES}


def _aggregate_cell(runs: list[RunResult]) -> Cell:
    variant = runs[0].variant
    values = _get_fixed_values(runs[0])
    mean = dict.fromkeys(runs[0].metrics)
    std = dict.fromkeys(runs[0].metrics)
    for name in mean:
        scores = [score for run in runs if (score := run.metrics[name]) is not None]
        if len(scores) == len(runs):
            mean[name] = statistics.fmean(scores)
            std[name] = statistics.stdev(scores) if len(runs) > 1 else None
    protocol = ", ".join(dict.fromkeys(run.protocol for run in runs))
    return Cell(variant, values, any(run.learned_from_test for run in runs), protocol, len(runs), mean, std)


def build_table_layout(cells: Sequence[Cell], table: TableSettings) -> TableLayout:
    row_axes = [axis for axis in cells[0].values if axis != COLUMN_AXIS]
    shots = dict.fromkeys(cell.values.get(COLUMN_AXIS) for cell in cells)
    columns = [(name, k) for name in (*table.metrics, *table.timing) for k in shots]
    lines: dict[tuple[str, ...], dict[AxisValue | None, Cell]] = defaultdict(dict)
    for cell in cells:
        lines[(*(str(cell.values[axis]) for axis in row_axes), cell.variant)][
            cell.values.get(COLUMN_AXIS)
        ] = cell
    rows = []
    for (*values, variant), line in lines.items():
        suffix = f" {DAGGER}" if any(cell.learned_from_test for cell in line.values()) else ""
        scores = (format_metric(name, line[k].mean[name], line[k].std[name]) for name, k in columns)
        rows.append([*values, variant + suffix, *scores])
    header = [*map(str.capitalize, row_axes), "Method", *(format_heading(name, k) for name, k in columns)]
    return TableLayout(header, rows, len(row_axes) + 1, _build_caption(cells))


def format_heading(name: str, shots: AxisValue | None = None) -> str:
    if name in _TIMING:
        title = _TIMING[name][0]
    else:
        group, _, metric = name.rpartition(".")
        group_title = group.removeprefix("classes.") if "." in group else group.capitalize()
        title = f"{group_title} {metric.replace('_', ' ').replace('ap', 'AP')}"
    return title if shots is None else f"{title}, {shots}-shot"


def format_metric(name: str, *scores: float | None) -> str:
    """Format a metric, or its mean and standard deviation."""
    scale, decimals = (1, _TIMING[name][1]) if name in _TIMING else (100, 1)
    return " ± ".join(f"{scale * score:.{decimals}f}" for score in scores if score is not None) or "n/a"


def _build_caption(cells: Sequence[Cell]) -> str:
    protocols = ", ".join(dict.fromkeys(cell.protocol for cell in cells))
    max_count = max(cell.runs for cell in cells)
    count = f"{max_count}" if all(cell.runs == max_count for cell in cells) else f"up to {max_count}"
    spread = f"mean ± sample standard deviation of {count} runs" if max_count > 1 else "one run each"
    caption = f"Scores in percent ({protocols} protocol); {spread}."
    if any(cell.learned_from_test for cell in cells):
        caption += f" {DAGGER} Learned from the test images, without their labels."
    return caption
