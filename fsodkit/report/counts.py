"""A count as tables of text, for the terminal and for the one-page report."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fsodkit.report.page import OVERVIEW_FILE, write_page

COUNTS_FILE = "counts.csv"
_MAX_REPORT_ROWS = 200


class CountTable(NamedTuple):
    """Cells of text. The first `text_columns` columns hold names, and the others numbers."""

    title: str
    header: list[str]
    text_columns: int
    rows: list[list[str]]
    omitted_count: int


def build_tables(summary: dict[str, Any], max_rows: int) -> list[CountTable]:
    """Return the `summary` of a count by class, then by zone and by scene where there are any."""
    change = summary["change"] or {"counts": {}, "zones": {}}
    tables = [_build_table("class", {"": summary["counts"]}, {"": change["counts"]}, max_rows)]
    if summary["zones"]:
        tables.append(_build_table("zone", summary["zones"], change["zones"], max_rows))
    if len(summary["scenes"]) > 1:
        tables.append(_build_table("scene", summary["scenes"], {}, max_rows))
    return tables


def pair_changes(records: dict[str, Any], changes: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return the name, record and change of each class of one area, with those of the earlier date alone."""
    return [(name, records.get(name, {"detected": 0}), changes.get(name, {})) for name in records | changes]


def has_estimates(summary: dict[str, Any]) -> bool:
    """Whether the `summary` of a count is of objects, and not only of detections."""
    return any(record["estimate"] is not None for record in summary["counts"].values())


def describe_count(summary: dict[str, Any]) -> str:
    """Return what the numbers in the `summary` of a count rest on, in a sentence or two."""
    plots = summary["plots"]
    if not has_estimates(summary):
        threshold = f" scoring {summary['min_score']:.3g} or more" if summary["min_score"] else ""
        basis = "Too few plots are checked" if plots and plots["checked"] else "No plots are checked"
        return f"These are detections{threshold}, not verified objects. {basis}."
    if plots["checked"] >= plots["frame_size"] and not plots["doubtful"]:
        return f"Every plot was checked ({plots['checked']:,}), so the counts are exact."
    return (
        f"Estimated from the {plots['objects']:,} objects in {plots['checked']:,} checked plots, "
        f"drawn at random from {plots['frame_size']:,}."
    )


def write_count_report(directory: Path, name: str, summary: dict[str, Any]) -> None:
    """Write the report of the detections `name` into `directory`, with the overview image that is there."""
    overview = directory / OVERVIEW_FILE
    scenes = list(summary["scenes"])
    subject = scenes[0] if len(scenes) == 1 else f"{len(scenes):,} scenes" if scenes else name
    write_page(
        directory,
        "counts.html",
        title=f"{'Objects' if has_estimates(summary) else 'Detections'} in {subject}",
        name=name,
        summary=summary,
        description=describe_count(summary),
        has_estimates=has_estimates(summary),
        tables=build_tables(summary, _MAX_REPORT_ROWS),
        overview=base64.b64encode(overview.read_bytes()).decode() if overview.exists() else None,
    )


def _format_density(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _build_table(scope: str, areas: dict[str, Any], changes: dict[str, Any], max_rows: int) -> CountTable:
    """Return a row for each class of each of `areas`, without the columns that would be empty."""
    records = [
        (name, *row)
        for name, by_class in areas.items()
        for row in pair_changes(by_class, changes.get(name, {}))
    ]
    shown = records[:max_rows]

    def format_column(key: str, format_value: Callable[[Any], str], is_change: bool = False) -> list[str]:
        values = ((change if is_change else record).get(key) for _, _, record, change in shown)
        return ["" if value is None else format_value(value) for value in values]

    def format_interval(template: str, is_change: bool = False) -> list[str]:
        limits = (format_column(key, template.format, is_change) for key in ("low", "high"))
        return [f"{low} to {high}" if low else "" for low, high in zip(*limits, strict=True)]

    estimated_change = format_column("estimate", "{:+,}".format, True)
    columns = {
        scope: [name for name, *_ in shown],
        "class": [label for _, label, *_ in shown],
        "detections": format_column("detected", "{:,}".format),
        "objects": format_column("estimate", "{:,}".format),
        "95% interval": format_interval("{:,}"),
        "precision": format_column("precision", "{:.0%}".format),
        "recall": format_column("recall", "{:.0%}".format),
        "per km²": format_column("density_per_km2", _format_density),
        "searched": format_column("coverage", lambda value: "" if value >= 0.98 else f"{value:.0%}"),
        "change": estimated_change,
        "interval of change": format_interval("{:+,}", True),
        "change in detections": []
        if all(estimated_change)
        else format_column("detected", "{:+,}".format, True),
    }
    columns = {
        heading: cells for heading, cells in columns.items() if any(cells) or heading in (scope, "class")
    }
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return CountTable(
        f"By {scope}", list(columns), 1 if scope == "class" else 2, rows, len(records) - len(shown)
    )
