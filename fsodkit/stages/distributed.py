"""One artifact from all the processes that `torchrun` starts."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.runtime import distributed
from fsodkit.settings.training import TrainingSettings


def divide_batch[Training: TrainingSettings](settings: Training) -> Training:
    """Return `settings` with a batch that gives every process the same number of accumulation passes."""
    pass_count = math.lcm(settings.accumulate, distributed.get_world_size())
    batch = pass_count * math.ceil(settings.batch / pass_count)
    return settings.model_copy(update={"accumulate": pass_count, "batch": batch})


def produce_distributed(
    workspace: Workspace,
    kind: str,
    *,
    build: Callable[[StagingDirectory], dict[str, Any]],
    inputs: dict[str, Artifact],
    **options: Any,
) -> Artifact:
    """Call `Workspace.produce`. Every process runs `build` on one scratch directory; the main
    one's files are kept."""
    if distributed.get_world_size() == 1:
        return workspace.produce(kind, build=build, inputs=inputs, **options)

    def build_with_workers(staging: StagingDirectory) -> dict[str, Any]:
        distributed.all_gather(staging.scratch)
        return build(staging)

    with distributed.open_process_group():
        if len(set(distributed.all_gather(tuple(artifact.digest for artifact in inputs.values())))) > 1:
            raise InputError(
                "The processes found different inputs. Give them one workspace on a shared disk, and name "
                "the inputs with --data or --model."
            )
        if distributed.is_main_process():
            return distributed.all_gather(
                workspace.produce(kind, build=build_with_workers, inputs=inputs, **options)
            )[0]
        # The main process sends a scratch directory if there is work to do, and then the artifact.
        message: Any = None
        while isinstance(message := distributed.all_gather(message)[0], Path):
            if not message.is_dir():
                raise InputError(f"This process cannot see {message}. Put the workspace on a shared disk.")
            with tempfile.TemporaryDirectory() as discarded_directory:
                build(StagingDirectory(Path(discarded_directory), message))
        return message
