"""The `results` artifact: every run's metrics, the table of their means, and a report."""

import json
from collections.abc import Sequence
from typing import Any

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.evaluation.gates import Gate
from fsodkit.pipeline.plan import describe_run
from fsodkit.pipeline.render import render_csv, render_latex, render_markdown
from fsodkit.pipeline.report import write_report
from fsodkit.pipeline.table import Cell, RunResult, aggregate_runs
from fsodkit.settings.pipeline import ResultsSettings, RunKey, TableSettings

REVISION = 2
MARKDOWN_FILE = "table.md"


def produce_results(
    evaluations: Sequence[tuple[RunKey, Artifact]],
    table: TableSettings,
    workspace: Workspace,
    *,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    def build(staging: StagingDirectory) -> dict[str, Any]:
        runs = [_read_run_result(key, evaluation, table, workspace) for key, evaluation in evaluations]
        cells = aggregate_runs(runs)
        for name, render in (
            (MARKDOWN_FILE, render_markdown),
            ("table.csv", render_csv),
            ("table.tex", render_latex),
        ):
            (staging.path / name).write_text(render(cells, table), encoding="utf-8", newline="")
        text = json.dumps([_encode_run(run) for run in runs], indent=1, ensure_ascii=False)
        (staging.path / "runs.json").write_text(text + "\n", encoding="utf-8")
        write_report(
            staging.path,
            runs,
            cells,
            table,
            {artifact.id: artifact for _, artifact in evaluations},
            workspace,
        )
        return {"runs": len(runs), "table": [_encode_cell(cell) for cell in cells]}

    return workspace.produce(
        "results",
        stage="run",
        revision=REVISION,
        settings=ResultsSettings(table=table, places=tuple(key for key, _ in evaluations)),
        inputs={
            f"{n} ({describe_run(key)})": artifact for n, (key, artifact) in enumerate(evaluations, start=1)
        },
        build=build,
        force=force,
        tag=tag,
    )


def _encode_run(run: RunResult) -> dict[str, Any]:
    """Return the record of one run in `runs.json`."""
    return {
        "variant": run.variant,
        "values": run.values,
        "learned_from_test": run.learned_from_test,
        "protocol": run.protocol,
        "figures": run.metrics,
        "model": run.model,
        "evaluation": run.evaluation,
    }


def _encode_cell(cell: Cell) -> dict[str, Any]:
    """Return the record of one cell in the summary's `table`."""
    return {
        "variant": cell.variant,
        "values": cell.values,
        "learned_from_test": cell.learned_from_test,
        "protocol": cell.protocol,
        "runs": cell.runs,
        "mean": cell.mean,
        "std": cell.std,
    }


def _read_run_result(
    key: RunKey, evaluation: Artifact, table: TableSettings, workspace: Workspace
) -> RunResult:
    model = workspace.get_input(evaluation, "model")
    metrics = evaluation.manifest.summary["metrics"]
    timing = {
        "seconds_per_step": model.manifest.summary.get("seconds_per_step"),
        "tiles_per_second": evaluation.manifest.summary.get("windows_per_second"),
    }
    return RunResult(
        variant=key.variant,
        values=key.values,
        learned_from_test=read_card(model).learned_from_test,
        protocol=metrics["protocol"],
        metrics={name: _get_metric(metrics, name, evaluation) for name in table.metrics}
        | {name: timing[name] for name in table.timing},
        model=model.id,
        evaluation=evaluation.id,
    )


def _get_metric(metrics: dict[str, Any], name: str, evaluation: Artifact) -> float | None:
    group, _, metric = name.rpartition(".")
    try:
        return Gate(group, metric, 0).get_value(metrics)
    except InputError:
        raise InputError(
            f"[table] asks for {name}, but {evaluation.id} scored only {', '.join(metrics['classes'])}. "
            "Correct it and run again; the finished steps will be reused."
        ) from None
