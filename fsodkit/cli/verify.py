"""`fsodkit verify`."""

import logging
import os
from typing import Annotated

import typer

from fsodkit.cli.options import JsonOption, QuietOption, WorkspaceOption
from fsodkit.cli.output import configure_logging, print_json
from fsodkit.errors import InputError
lazy from fsodkit.artifacts.store import Workspace
lazy from fsodkit.artifacts.verify import verify_artifact
lazy from fsodkit.progress import track

_MAX_LISTED_COUNT = 10

log = logging.getLogger(__name__)


def command(
    refs: Annotated[
        list[str] | None, typer.Argument(metavar="[REF]...", help="Default: every artifact in the workspace.")
    ] = None,
    sources: Annotated[
        bool, typer.Option("--sources", help="Also check the artifacts' external source files.")
    ] = False,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Reread artifacts, and exit 2 if a file has changed or is missing.

    \b
    Example:
      fsodkit verify model:best
    """
    configure_logging(quiet)
    store = Workspace.open(workspace)
    if not refs and not store.root.is_dir():
        raise InputError(f"There is no workspace at {store.root}. Name one with --workspace.")
    if refs:
        directories = {ref: store.locate(ref) for ref in refs}
    else:
        directories = {name: store.get_directory(name) for name in store.load_index().entries}
    results = {}
    for name in track(sorted(directories), "Verifying"):
        result = verify_artifact(store, directories[name], sources=sources)
        if refs or os.path.lexists(directories[name]):  # Otherwise a concurrent command has pruned it.
            results[name] = result
    for name, result in results.items():
        _log_messages(logging.WARNING, name, result.errors)
        _log_messages(logging.INFO, name, result.warnings)
    failed = [name for name, result in results.items() if result.errors]
    if as_json:
        artifacts = {name: result.to_json() for name, result in results.items()}
        print_json({"ok": not failed, "artifacts": artifacts})
    if failed:
        raise InputError(
            f"{len(failed)} of {len(results)} artifacts failed: {', '.join(failed[:_MAX_LISTED_COUNT])}. "
            "Restore the files, or run the stages that made them again."
        )
    log.info("Artifacts verified: %d", len(results))


def _log_messages(level: int, artifact_name: str, messages: list[str]) -> None:
    for message in messages[:_MAX_LISTED_COUNT]:
        log.log(level, "%s: %s", artifact_name, message)
    if len(messages) > _MAX_LISTED_COUNT:
        log.log(level, "%s: and %s more", artifact_name, f"{len(messages) - _MAX_LISTED_COUNT:,}")
