"""`fsodkit list`."""

import logging
from typing import Annotated

import typer
from rich.filesize import decimal

from fsodkit.cli.options import JsonOption, WorkspaceOption
from fsodkit.cli.output import configure_logging, print_columns, print_json
lazy from fsodkit.artifacts.overview import list_artifacts
lazy from fsodkit.artifacts.store import Workspace

log = logging.getLogger(__name__)

_MAX_INPUTS = 3


def command(
    kind: Annotated[str | None, typer.Argument(help="List only this kind, such as model.")] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the workspace's artifacts, most recently written or reused last, with each evaluation's AP.

    \b
    Example:
      fsodkit list model
    """
    configure_logging()
    store = Workspace.open(workspace)
    items = list_artifacts(store, (kind,) if kind else ())
    if as_json:
        print_json({"workspace": store.root, "artifacts": [item.to_json() for item in items]})
    elif not items:
        description = f"artifacts of kind {kind!r}" if kind else "artifacts"
        log.info("The workspace %s has no %s.", store.root, description)
    else:
        rows = [
            (
                item.id,
                item.stage,
                f"{item.created.astimezone():%Y-%m-%d %H:%M}",
                decimal(item.size),
                " ".join(item.tags),
                " ".join(item.inputs[:_MAX_INPUTS]) + (" ..." if len(item.inputs) > _MAX_INPUTS else ""),
                _format_metrics(item.metrics),
            )
            for item in items
        ]
        metrics_heading = "METRICS" if any(item.metrics for item in items) else ""
        print_columns([("ID", "STAGE", "CREATED", "SIZE", "TAGS", "INPUTS", metrics_heading), *rows])


def _format_metrics(metrics: dict[str, dict[str, float | None]]) -> str:
    """Return the AP50 of the groups that have objects, and the overall AP, in percent."""
    ap50 = {group: values["ap50"] for group, values in metrics.items() if values["ap50"] is not None}
    if "all" not in ap50:
        return ""
    groups = f" (base {100 * ap50['base']:.1f}, novel {100 * ap50['novel']:.1f})" if len(ap50) == 3 else ""
    ap = metrics["all"]["ap"]
    return f"AP50 {100 * ap50['all']:.1f}{groups}" + ("" if ap is None else f", AP {100 * ap:.1f}")
