"""The workspace's record of the output files that it wrote, by content hash."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsodkit.artifacts.files import write_atomically
from fsodkit.artifacts.hashing import hash_file
from fsodkit.scenes.files import list_file_parts


class OutputOrigin(NamedTuple):
    """What an output file was exported from."""

    artifact_id: str
    """The `detections` artifact, which may have been pruned since."""
    detections_sha256: str
    """The hash of that artifact's `detections.npz`."""
    min_score: float
    """The score cutoff of the export."""


def get_ledger_directory(workspace_root: Path) -> Path:
    """Return the directory that contains the ledger of the workspace at `workspace_root`."""
    return workspace_root / ".fsodkit" / "outputs"


def find_output_origin(workspace_root: Path, path: Path) -> OutputOrigin | None:
    """Return the origin of `path` if it is byte for byte an output of this workspace, else None.

    A moved or copied file is recognised too, unless exports with different origins had those same bytes.
    """
    if not path.is_file() or has_pending_edits(path):
        return None
    origins = _read_origins(_get_record_path(get_ledger_directory(workspace_root), path))
    if origin := origins.get(str(path.resolve())):
        return origin
    distinct_origins = set(origins.values())
    return distinct_origins.pop() if len(distinct_origins) == 1 else None


def record_output_origin(ledger: Path, staged: Path, destination: Path, origin: OutputOrigin) -> None:
    """Record in `ledger` that the content of `staged`, about to move to `destination`, came from `origin`."""
    record_path = _get_record_path(ledger, staged)
    origins = _read_origins(record_path) | {str(destination.resolve()): origin}
    write_atomically(record_path, json.dumps(origins))


def has_pending_edits(path: Path) -> bool:
    """Return whether the GeoPackage `path` has a non-empty write-ahead log."""
    write_ahead_log = Path(f"{path.resolve()}-wal")
    return write_ahead_log.is_file() and write_ahead_log.stat().st_size > 0


def _get_record_path(ledger: Path, path: Path) -> Path:
    part_hashes = [hash_file(part) for part in list_file_parts(path) if part.is_file()]
    return ledger / f"{hashlib.sha256(''.join(part_hashes).encode()).hexdigest()}.json"


def _read_origins(record_path: Path) -> dict[str, OutputOrigin]:
    """Origins by destination path; empty if the record is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {path: OutputOrigin(*fields) for path, fields in json.loads(record_path.read_bytes()).items()}
    return {}
