"""Removing the artifacts that nothing needs any more."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fsodkit.artifacts.artifact import FileError
from fsodkit.artifacts.event_logs import remove_unused_runs
from fsodkit.artifacts.files import list_file_sizes
from fsodkit.artifacts.index import Index
from fsodkit.artifacts.staging import read_dependencies
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError


@dataclass(frozen=True)
class PruneDecision:
    name: str
    """An artifact's id, or the directory that a stopped command left."""
    size: int
    keep_reason: str | None
    """None if it is to be deleted."""


def prune_workspace(
    workspace: Workspace, *, keep: int, checkpoints: bool = False, remove: bool = False
) -> list[PruneDecision]:
    """Decide which artifacts to retain, and delete the others if `remove` is set.

    `keep` is the number of recent results to retain per stage and kind. `checkpoints` also deletes the
    checkpoints of interrupted commands. No free disk space is required.
    """
    if not workspace.staging.root.is_dir() and not workspace.load_index().entries:
        return []
    with workspace.staging.lock("prune"):
        decisions, checkpoint_inputs = _prune_staging(workspace, checkpoints, remove)
        with workspace.staging.lock("index"):
            index = workspace.load_index()
            artifacts = _open_artifacts(workspace, index)
            reasons = _find_keep_reasons(workspace, index, artifacts, keep, checkpoint_inputs)
            expired_paths = [
                artifact.path for id, artifact in artifacts.items() if remove and id not in reasons
            ]
            staged_paths = [workspace.staging.move_to_staging(path) for path in expired_paths]
            if remove:
                retained_keys = [artifacts[id].manifest.key for id in reasons]
                remove_unused_runs(workspace.root, [*retained_keys, *workspace.staging.list_keys()])
            with suppress(OSError):  # only so that the number of an artifact copied in by hand stays taken
                index.save(workspace.root)
        for directory in staged_paths:
            workspace.hashes.invalidate(directory)
            shutil.rmtree(directory, ignore_errors=True)
    return decisions + [
        PruneDecision(id, artifact.size, reasons.get(id)) for id, artifact in artifacts.items()
    ]


def _prune_staging(
    workspace: Workspace, checkpoints: bool, remove: bool
) -> tuple[list[PruneDecision], set[str]]:
    """Return the decisions, and the digests and ids on which the retained checkpoints depend."""
    decisions = []
    checkpoint_inputs = set()
    for staging in workspace.staging.iterate_interrupted():
        directory = staging.path.parent
        reason = (
            "a stopped command can resume" if not checkpoints and any(staging.scratch.glob("*")) else None
        )
        decisions.append(
            PruneDecision(str(directory.relative_to(workspace.root)), sum(list_file_sizes(directory)), reason)
        )
        if reason:
            checkpoint_inputs.update(read_dependencies(staging))
        elif remove:
            shutil.rmtree(directory)
    return decisions, checkpoint_inputs


def _open_artifacts(workspace: Workspace, index: Index) -> dict[str, Artifact]:
    try:
        return {id: Artifact.open(workspace.get_directory(id)) for id in index.list_recent()}
    except InputError as error:
        raise InputError(f"No artifact was pruned, as the inputs of one are unknown. {error}") from None


def _find_keep_reasons(
    workspace: Workspace, index: Index, artifacts: dict[str, Artifact], keep: int, checkpoint_inputs: set[str]
) -> dict[str, str]:
    """`artifacts` has the most recent first."""
    reasons: dict[str, str] = {}
    leased = workspace.staging.list_leased()
    series_counts = Counter[tuple[str, str]]()
    for id, artifact in artifacts.items():
        series = artifact.manifest.stage, artifact.kind  # `find` writes two kinds
        series_counts[series] += 1
        if tags := index.entries[id].tags:
            reasons[id] = f"tagged {', '.join(tags)}"
        elif leased & {id, artifact.digest}:
            reasons[id] = "in use"
        elif checkpoint_inputs & {id, artifact.digest}:
            reasons[id] = "an input of a stopped command"
        elif series_counts[series] <= keep:
            reasons[id] = f"a recent result of {artifact.manifest.stage}"
        elif artifact.path != workspace.get_directory(id):
            reasons[id] = "a link to another place"
        elif user_files := _list_user_files(workspace, artifact):
            reasons[id] = f"fsodkit did not write {user_files[0]}"

    copies = defaultdict(list)
    for id, artifact in artifacts.items():
        copies[artifact.digest].append(id)
    retained_ids = list(reasons)
    for id in retained_ids:
        for dependency in _iterate_dependencies(workspace, artifacts[id], copies):
            if dependency in artifacts and dependency not in reasons:
                reasons[dependency] = f"an input of {id}"
                retained_ids.append(dependency)
    return reasons


def _list_user_files(workspace: Workspace, artifact: Artifact) -> list[str]:
    """Files that were added or edited."""
    edited = [
        name
        for name, error in artifact.find_file_errors(workspace.hashes).items()
        if error is not FileError.MISSING
    ]
    return artifact.list_added_files() + edited


def _iterate_dependencies(
    workspace: Workspace, artifact: Artifact, copies: dict[str, list[str]]
) -> Iterator[str]:
    """The ids of its inputs, and of artifacts whose files it read by path, such as a directory of tiles."""
    for link in artifact.manifest.inputs.values():
        matching_ids = copies.get(link.digest, [])
        yield from [link.id] if link.id in matching_ids else matching_ids
    yield from workspace.find_containing_artifacts(artifact.manifest.sources)
