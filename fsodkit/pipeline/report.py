"""The report of a pipeline: its table, and what lies behind each cell."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fsodkit.artifacts.overview import trace_lineage
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.pipeline.plan import describe_run
from fsodkit.pipeline.table import (
    AVERAGED_AXES,
    Cell,
    RunResult,
    build_table_layout,
    format_heading,
    format_metric,
    group_runs,
)
from fsodkit.report.detail import EvaluationDetail, read_detail
from fsodkit.report.page import REPORT_FILE, write_page
from fsodkit.settings.pipeline import RunKey, TableSettings

MAX_DETAILS = 60
MAX_CROPS = 300
_GALLERIES = 5


class _Run(NamedTuple):
    seeds: str
    metrics: list[str]
    model: str
    evaluation: str
    link: str
    """To its own report, from a directory of the same workspace."""


class _Section(NamedTuple):
    title: str
    metrics: list[str]
    runs: list[_Run]
    detail: EvaluationDetail | None
    """Of the first run."""


def write_report(
    directory: Path,
    runs: Sequence[RunResult],
    cells: Sequence[Cell],
    table: TableSettings,
    evaluations: Mapping[str, Artifact],
    workspace: Workspace,
) -> None:
    """The page's size is bounded: only the first cells have their detail, and they share `MAX_CROPS`."""
    names = (*table.metrics, *table.timing)
    max_crops = MAX_CROPS // (_GALLERIES * min(len(cells), MAX_DETAILS))

    def describe_row(run: RunResult) -> _Run:
        seeds = ", ".join(f"{axis}={value}" for axis, value in run.values.items() if axis in AVERAGED_AXES)
        link = "/".join(["../..", *evaluations[run.evaluation].path.parts[-2:], REPORT_FILE])
        metrics = [format_metric(name, run.metrics[name]) for name in names]
        return _Run(seeds, metrics, run.model, run.evaluation, link)

    def load_detail(run: RunResult) -> EvaluationDetail:
        evaluation = evaluations[run.evaluation]
        model = workspace.get_input(evaluation, "model")
        lineage = trace_lineage(workspace, evaluation)
        return read_detail(evaluation.path, evaluation.manifest.summary, workspace, model, lineage, max_crops)

    sections = [
        _Section(
            describe_run(RunKey(variant=cell.variant, values=cell.values)),
            [format_metric(name, cell.mean[name], cell.std[name]) for name in names],
            [*map(describe_row, group)],
            load_detail(group[0]) if number < MAX_DETAILS else None,
        )
        for number, (cell, group) in enumerate(zip(cells, group_runs(runs), strict=True))
    ]
    write_page(
        directory,
        "results.html",
        title=table.title or "Results",
        layout=build_table_layout(cells, table),
        headings=[format_heading(name) for name in names],
        sections=sections,
    )
