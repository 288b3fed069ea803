"""`fsodkit prune`."""

import logging
from typing import Annotated

import typer
from rich.filesize import decimal

from fsodkit.cli.options import JsonOption, WorkspaceOption
from fsodkit.cli.output import configure_logging, print_columns, print_json
lazy from fsodkit.artifacts.prune import prune_workspace
lazy from fsodkit.artifacts.store import Workspace

log = logging.getLogger(__name__)


def command(
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Remove the artifacts instead of listing them.")
    ] = False,
    keep: Annotated[int, typer.Option(min=0, help="Number of latest results to keep per stage.")] = 1,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also remove the checkpoints of interrupted commands.")
    ] = False,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """List unreferenced artifacts; remove them with --yes.

    Always kept: artifacts that are tagged, in use or contain a file that fsodkit did not write, and the
    inputs of every kept artifact or checkpoint.

    \b
    Example:
      fsodkit prune --keep 2 --yes
    """
    configure_logging()
    entries = prune_workspace(Workspace.open(workspace), keep=keep, checkpoints=checkpoints, remove=yes)
    removable = [entry.name for entry in entries if not entry.keep_reason]
    size_bytes = sum(entry.size for entry in entries if not entry.keep_reason)
    if as_json:
        keep_reasons = {entry.name: entry.keep_reason for entry in entries if entry.keep_reason}
        print_json({"done": yes, "remove": removable, "bytes": size_bytes, "keep": keep_reasons})
        return
    action = "removed" if yes else "remove"
    rows = [
        ("keep" if entry.keep_reason else action, entry.name, decimal(entry.size), entry.keep_reason or "")
        for entry in entries
    ]
    print_columns(rows)
    if not removable:
        log.info("Nothing to remove.")
    else:
        log.info("Freed %s." if yes else "Nothing was removed. Add --yes to free %s.", decimal(size_bytes))
