"""`fsodkit run`."""

import json
import logging
from collections import Counter
from typing import Annotated

import typer

from fsodkit.cli.options import ForceOption, JsonOption, QuietOption, SetOption, TagOption, WorkspaceOption
from fsodkit.cli.output import configure_logging, console, print_columns, print_json, print_result
from fsodkit.cli.training_options import TrainingDeviceOption
from fsodkit.report.page import REPORT_FILE
lazy from fsodkit.pipeline.file import read_pipeline
lazy from fsodkit.pipeline.plan import Plan, make_plan
lazy from fsodkit.pipeline.results import MARKDOWN_FILE
lazy from fsodkit.pipeline.run import find_missing_files, run_plan

log = logging.getLogger(__name__)


def command(
    pipeline: Annotated[
        str,
        typer.Argument(metavar="PIPELINE.toml", help="A file, or a built-in pipeline's name, such as nwpu."),
    ],
    overrides: SetOption = None,
    variants: Annotated[
        list[str] | None,
        typer.Option("--variant", metavar="NAME", help="Run only this variant. Repeatable."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate the settings and print the plan. Needs no data.")
    ] = False,
    device: TrainingDeviceOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    force: ForceOption = False,
    tag: TagOption = None,
) -> None:
    """Run a pipeline's whole matrix, and write its table of results.

    Steps that several runs share are run once, and finished ones are reused.

    \b
    Example:
      fsodkit run nwpu --set paths.data=NWPU-VHR-10 --set matrix.shots=10
    """
    configure_logging(quiet)
    plan = make_plan(read_pipeline(pipeline, overrides or ()), variants or (), device)
    if dry_run:
        _print_plan(plan, find_missing_files(plan), as_json)
        return
    results = run_plan(plan, workspace=workspace, force=force, tag=tag)
    console.print(results.file(MARKDOWN_FILE).read_text(encoding="utf-8"), soft_wrap=True)
    console.print(f"Report: {results.path / REPORT_FILE}", soft_wrap=True)
    print_result(results, as_json, table=results.manifest.summary["table"])


def _print_plan(plan: Plan, missing: list[str], as_json: bool) -> None:
    if as_json:
        steps = [
            {
                "step": step.number,
                "stage": step.stage.name,
                "inputs": step.inputs,
                "files": step.files,
                "settings": step.settings,
            }
            for step in plan.steps
        ]
        runs = [
            {
                "variant": run.key.variant,
                "values": run.key.values,
                "steps": [step.number for step in run.steps.values()],
            }
            for run in plan.runs
        ]
        print_json({"steps": steps, "runs": runs, "missing": missing})
        return
    rows = []
    for step in plan.steps:
        inputs = " ".join(map(str, step.inputs.values()))
        settings = " ".join(
            f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
            for key, value in step.explicit_settings.items()
        )
        rows.append((str(step.number), step.stage.name, inputs, settings))
    print_columns([("STEP", "STAGE", "FROM", "SETTINGS"), *rows])
    counts = Counter(step.stage.name for step in plan.steps)
    stages = ", ".join(f"{count} {name}" for name, count in counts.items())
    log.info("%d runs in %d steps: %s. The settings are valid.", len(plan.runs), len(plan.steps), stages)
    if missing:
        log.info("Not on this machine yet: %s%s", ", ".join(missing[:5]), " and more" if missing[5:] else "")
