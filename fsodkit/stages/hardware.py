"""Resolving `device=auto` and `precision=auto` ahead of the reuse key.

They set the default schedule, so a model trained on a CPU must not stand in for a GPU's. Only torch can
resolve them, and it takes seconds to import, so the answer is cached until the machine restarts.
"""

import json
import os
import platform
import sys
import time
from contextlib import suppress

from fsodkit.artifacts.files import write_atomically
from fsodkit.artifacts.manifest import get_library_versions, hash_json
from fsodkit.artifacts.store import Workspace
from fsodkit.settings.training import TrainingSettings
lazy from fsodkit.runtime.device import Runtime


def resolve_hardware[Training: TrainingSettings](workspace: Workspace, settings: Training) -> Training:
    """Return `settings` with the device that will train, and with `precision=fp32` unless that has bf16."""
    boot_minute = int(time.time() - time.monotonic()) // 60
    machine = [
        platform.node(),
        boot_minute,
        sys.prefix,
        get_library_versions(),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    ]
    key = hash_json([machine, settings.device, settings.precision])
    path = workspace.staging.root / "hardware" / f"{key[:16]}.json"
    if "torch" not in sys.modules:
        with suppress(OSError, ValueError):
            return settings.model_copy(update=json.loads(path.read_bytes()))
    runtime = Runtime.select(settings.device, settings.precision)
    resolved = {"device": str(runtime.device), "precision": "auto" if runtime.bf16 else "fp32"}
    with suppress(OSError):  # a read-only workspace can still be reused
        write_atomically(path, json.dumps(resolved))
    return settings.model_copy(update=resolved)
