"""A workspace of many small artifacts."""

from pathlib import Path

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.settings.base import Settings


class _SeedSettings(Settings):
    seed: int


def _write_weights(staging: StagingDirectory) -> dict[str, int]:
    return {"bytes": (staging.path / "weights").write_bytes(bytes(1000))}


def write_artifacts(directory: Path, count: int) -> None:
    """Write a workspace of `count` artifacts, all derived from the first."""
    workspace = Workspace.open(directory)
    inputs: dict[str, Artifact] = {}
    for seed in range(count):
        artifact = workspace.produce(
            "model",
            stage="bench",
            revision=1,
            settings=_SeedSettings(seed=seed),
            build=_write_weights,
            inputs=inputs,
        )
        inputs = inputs or {"model": artifact}
