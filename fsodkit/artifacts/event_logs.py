"""The workspace's `tensorboard/` directory, which has a subdirectory of event files for each training run.

They are outside the artifacts, so that a run keeps one path from its first step, and so that their
timestamps do not enter a model's digest.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from fsodkit.artifacts.artifact import StagingDirectory

_DIRECTORY = "tensorboard"
_KEY_LENGTH = 12
_RUN_NAME = re.compile(rf"[a-z-]+-([0-9a-f]{{{_KEY_LENGTH}}})")


def get_run_directory(workspace_root: Path, stage: str, staging: StagingDirectory) -> Path:
    """Return the event directory of the `stage` that builds in `staging`. A resumed run gets the same."""
    return workspace_root / _DIRECTORY / f"{stage}-{staging.scratch.parent.name[:_KEY_LENGTH]}"


def remove_unused_runs(workspace_root: Path, retained_keys: Iterable[str]) -> None:
    """Delete the event directories of the runs whose cache key is not among `retained_keys`."""
    prefixes = {key[:_KEY_LENGTH] for key in retained_keys}
    for directory in workspace_root.glob(f"{_DIRECTORY}/*"):
        if (match := _RUN_NAME.fullmatch(directory.name)) and match[1] not in prefixes:
            shutil.rmtree(directory, ignore_errors=True)
