"""A workspace's listing and an artifact's lineage."""

import logging
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.credentials import strip_credentials
from fsodkit.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArtifactInfo:
    id: str
    artifact: Path
    kind: str
    stage: str
    created: datetime
    size: int
    tags: list[str]
    inputs: list[str]
    metrics: dict[str, dict[str, float | None]]
    """For an evaluation, `ap`, `ap50` and `ap75` of `all`, `base` and `novel`, as fractions; else empty."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that `list --json` prints."""
        return {
            "id": self.id,
            "artifact": self.artifact,
            "kind": self.kind,
            "stage": self.stage,
            "created": self.created,
            "size": self.size,
            "tags": self.tags,
            "inputs": self.inputs,
        } | ({"metrics": self.metrics} if self.metrics else {})


@dataclass(frozen=True)
class Lineage:
    id: str
    stage: str | None
    """None if the artifact cannot be found."""
    sources: list[str] = field(default_factory=list)
    inputs: dict[str, Lineage] = field(default_factory=dict)
    repeated: bool = False
    """It appears earlier in the tree, where its own inputs are."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that `show --json` prints."""
        return {
            "id": self.id,
            "stage": self.stage,
            "sources": self.sources,
            "inputs": {name: lineage.to_json() for name, lineage in self.inputs.items()},
            "repeated": self.repeated,
        }


def list_artifacts(workspace: Workspace, kinds: tuple[str, ...] = ()) -> list[ArtifactInfo]:
    """The last written or reused comes last. What cannot be read gets a warning in place of an item."""
    index = workspace.load_index()
    items = []
    for id in reversed(index.list_recent(kinds)):
        entry = index.entries[id]
        try:
            resolved = Artifact.open(workspace.get_directory(id))
        except InputError as error:
            log.warning("%s", error)
            continue
        manifest = resolved.manifest
        inputs = [link.id for link in dict.fromkeys(manifest.inputs.values())]
        items.append(
            ArtifactInfo(
                id,
                resolved.path,
                manifest.kind,
                manifest.stage,
                manifest.created,
                resolved.size,
                entry.tags,
                inputs,
                _get_headline_metrics(manifest.summary) if manifest.kind == "evaluation" else {},
            )
        )
    return items


def _get_headline_metrics(summary: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    metrics = summary.get("metrics", {})
    return {
        group: {name: metrics[group].get(name) for name in ("ap", "ap50", "ap75")}
        for group in ("all", "base", "novel")
        if group in metrics
    }


def trace_lineage(workspace: Workspace, artifact: Artifact) -> Lineage:
    visited_digests: set[str] = set()

    def trace(current: Artifact) -> Lineage:
        if current.digest in visited_digests:
            return Lineage(current.id, current.manifest.stage, repeated=True)
        visited_digests.add(current.digest)
        inputs = {
            name: trace(resolved)
            if (resolved := workspace.resolve_link(current, link))
            else Lineage(link.id, None)
            for name, link in current.manifest.inputs.items()
        }
        sources = list(map(strip_credentials, current.manifest.sources))
        return Lineage(current.id, current.manifest.stage, sources, inputs)

    return trace(artifact)
