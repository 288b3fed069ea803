"""The results table as Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Sequence

from fsodkit.formats.spreadsheet import escape_formula
from fsodkit.pipeline.table import DAGGER, Cell, build_table_layout
from fsodkit.settings.pipeline import TableSettings

_LATEX = str.maketrans(
    {special: f"\\{special}" for special in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",  # at the start of a row, these would be read as options of the line break before
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        DAGGER: r"$^\dagger$",
    }
)


def render_markdown(cells: Sequence[Cell], table: TableSettings) -> str:
    layout = build_table_layout(cells, table)
    text_column_count = layout.text_columns
    rows = [[_escape_markdown(text) for text in row] for row in (layout.header, *layout.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(
        1,
        ["-" * width if i < text_column_count else "-" * (width - 1) + ":" for i, width in enumerate(widths)],
    )
    lines = [
        " | ".join(
            text.ljust(widths[i]) if i < text_column_count else text.rjust(widths[i])
            for i, text in enumerate(row)
        )
        for row in rows
    ]
    title = f"**{_escape_markdown(table.title)}**\n\n" if table.title else ""
    return title + "".join(f"| {line} |\n" for line in lines) + f"\n{layout.caption}\n"


def render_csv(cells: Sequence[Cell], table: TableSettings) -> str:
    """A line for each cell, with scores as fractions."""
    names = (*table.metrics, *table.timing)
    header = ["variant", *cells[0].values, "learned_from_test", "protocol", "runs"]
    rows: list[list[object]] = [[*header, *(f"{name}.{part}" for name in names for part in ("mean", "std"))]]
    for cell in cells:
        labels = [cell.variant, *cell.values.values(), str(cell.learned_from_test).lower(), cell.protocol]
        rows.append([*labels, cell.runs, *(part[name] for name in names for part in (cell.mean, cell.std))])
    stream = io.StringIO()
    csv.writer(stream).writerows(
        [escape_formula(x) if isinstance(x, str) else x for x in row] for row in rows
    )
    return stream.getvalue()


def render_latex(cells: Sequence[Cell], table: TableSettings) -> str:
    """A `table` environment that needs no package."""
    layout = build_table_layout(cells, table)
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (layout.header, *layout.rows))
    alignment = "l" * layout.text_columns + "r" * (len(layout.header) - layout.text_columns)
    caption = f"{table.title.rstrip('.')}. {layout.caption}" if table.title else layout.caption
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\hline", header, r"\hline", *rows, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these would be set as a dash or a quote
