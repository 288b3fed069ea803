"""Checking an artifact against its manifest by reading every byte."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsodkit.artifacts.sources import find_source_changes
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError


@dataclass(frozen=True)
class VerificationResult:
    errors: list[str]
    warnings: list[str]
    """Findings that do not affect the artifact's integrity."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that `verify --json` prints."""
        return {"faults": self.errors, "notes": self.warnings}


def verify_artifact(workspace: Workspace, directory: Path, *, sources: bool = False) -> VerificationResult:
    """With `sources`, the outside files and URLs that the artifact was made from are checked too."""
    try:
        artifact = Artifact.open(directory)
        errors: dict[str, str] = dict(artifact.find_file_errors(workspace.hashes, reread=True))
        added = artifact.list_added_files()
        if sources:
            errors |= find_source_changes(artifact.manifest.sources, workspace.hashes)
    except (InputError, OSError) as error:
        return VerificationResult([str(error)], [])
    absent = [
        link.id for link in artifact.manifest.inputs.values() if not workspace.resolve_link(artifact, link)
    ]
    return VerificationResult(
        [f"{name} {error}" for name, error in errors.items()],
        [f"{name} was added" for name in added]
        + [f"its input {id} is not in this workspace" for id in absent],
    )
