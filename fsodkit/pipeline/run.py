"""Running a plan."""

import logging
from pathlib import Path

from fsodkit.artifacts.store import Artifact, Workspace, check_tag
from fsodkit.errors import FsodkitError, InputError, format_list
from fsodkit.pipeline.plan import Plan, Step, describe_run
from fsodkit.pipeline.results import produce_results
from fsodkit.scenes.files import is_url

log = logging.getLogger(__name__)


def find_missing_files(plan: Plan) -> list[str]:
    """The paths that the plan names and this machine lacks."""
    entries = (entry for step in plan.steps for entry in step.files.values())
    paths = dict.fromkeys(
        path for entry in entries for path in (entry if isinstance(entry, list) else [entry])
    )
    return [path for path in paths if not is_url(path) and not Path(path).exists()]


def run_plan(
    plan: Plan,
    *,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Run or reuse every step, and return the `results` artifact."""
    store = Workspace.open(workspace)
    check_tag(tag)
    if missing := find_missing_files(plan):
        raise InputError(
            f"The pipeline cannot find {format_list(missing)}. Paths start from the current folder; "
            "change one with --set paths.NAME=PATH."
        )
    artifacts: dict[int, Artifact] = {}
    with store.staging.lease() as extend_lease:
        for run in plan.runs:
            for step in (step for step in run.steps.values() if step.number not in artifacts):
                description = (
                    f"Step {step.number}/{len(plan.steps)}, {step.stage.name} ({describe_run(run.key)})"
                )
                log.info("%s", description)
                try:
                    artifacts[step.number] = _run_step(step, artifacts, store, force)
                except FsodkitError as error:
                    raise type(error)(f"{description}: {error}") from error
                extend_lease(artifacts[step.number].digest)
        evaluations = [(run.key, artifacts[run.steps["evaluate"].number]) for run in plan.runs]
        return produce_results(evaluations, plan.table, store, force=force, tag=tag)


def _run_step(step: Step, artifacts: dict[int, Artifact], workspace: Workspace, force: bool) -> Artifact:
    inputs = {argument: artifacts[number] for argument, number in step.inputs.items()}
    return step.stage.function(
        **inputs, **step.files, **step.options, settings=step.settings, workspace=workspace, force=force
    )
