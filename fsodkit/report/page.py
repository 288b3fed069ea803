"""Rendering a report: one self-contained HTML file with no scripts."""

from pathlib import Path
from typing import Any

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

REPORT_FILE = "report.html"
OVERVIEW_FILE = "overview.jpg"


def write_page(directory: Path, template: str, **values: Any) -> None:
    """Render the Jinja `template` with `values` to `report.html` in `directory`."""
    environment = Environment(
        loader=PackageLoader("fsodkit.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=format_percent, grouped="{:,}".format)
    page = environment.get_template(template).render(values)
    (directory / REPORT_FILE).write_bytes(page.encode(errors="replace"))  # a file's name may not be Unicode


def format_percent(fraction: float | None) -> str:
    """Return `fraction` in percent with one decimal and no percent sign; `-` for None."""
    return "-" if fraction is None else f"{100 * fraction:.1f}"
