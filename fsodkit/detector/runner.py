"""Running a detector on NumPy images."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.grouped import GroupedDetector
from fsodkit.detector.model import Detector
from fsodkit.runtime.device import Runtime
from fsodkit.structures.prediction import Prediction
from fsodkit.structures.sample import Pixels

_BYTES_PER_WINDOW = 2 << 30
"""A generous allowance for predicting one window with the largest detector."""
_MAX_GPU_BATCH_SIZE = 8
_MAX_PARALLEL_WINDOW_PX = 2048
"""Larger windows run one at a time, since two take twice the memory."""


@dataclass(frozen=True)
class BatchRunner[Model: Detector | DenseDetector | GroupedDetector = Detector | DenseDetector]:
    """Runs `detector`, which is already on the device of `runtime`, on one batch at a time."""

    detector: Model
    runtime: Runtime

    @cached_property
    def batch_size(self) -> int:
        """A CUDA device gets as many images as its free memory holds, and any other device one."""
        if self.runtime.device.type != "cuda":
            return 1
        free_bytes, _ = torch.cuda.mem_get_info(self.runtime.device)
        return int(np.clip(free_bytes // _BYTES_PER_WINDOW, 1, _MAX_GPU_BATCH_SIZE))

    def __call__(self, images: Sequence[Pixels]) -> list[Prediction]:
        """Return the detections and proposals of each of the (H, W, C) `images`, in its own pixels."""
        with self.runtime.autocast():
            outputs = self.detector(self.runtime.stack_images(images), [image.shape[:2] for image in images])
        detections, proposals = (output.to_numpy().split_by_image(len(images)) for output in outputs)
        return [
            Prediction(image_detections, image_proposals.boxes.astype(np.float32))
            for image_detections, image_proposals in zip(detections, proposals, strict=True)
        ]


def copy_modules[Module: torch.nn.Module](module: Module) -> Module:
    """Return a copy of `module` that shares its weights."""
    return deepcopy(module, {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()})


class ParallelRunner:
    """Gives `runner`'s results from two worker threads, each with half of the CPU's cores.

    Many of a detector's operations are too small to divide among cores, which then idle.
    """

    batch_size = 12
    """Enough that a worker seldom waits for the other to finish a batch."""

    def __init__(self, runner: BatchRunner[Any]) -> None:
        self.detector = runner.detector
        self.runtime = runner.runtime
        # Some backbones keep state during a pass, so each worker has its own modules around the same weights.
        self.runners = runner, replace(runner, detector=copy_modules(runner.detector))

    def __call__(self, images: Sequence[Pixels]) -> list[Prediction]:
        """Return what `BatchRunner` returns for each of the `images` alone."""
        if len(images) == 1:
            return self.runners[0](images)
        thread_count = torch.get_num_threads()
        idle = list(self.runners)
        worker = threading.local()

        def start_worker() -> None:
            worker.runner = idle.pop()
            torch.set_num_threads(thread_count // 2)

        try:
            with ThreadPoolExecutor(len(idle), initializer=start_worker) as executor:
                return list(executor.map(lambda image: worker.runner([image])[0], images))
        finally:
            torch.set_num_threads(thread_count)  # which threads that start later inherit


def build_runner(
    detector: Detector | DenseDetector | GroupedDetector, runtime: Runtime, window_px: int
) -> BatchRunner[Any] | ParallelRunner:
    """Move `detector` to the device, and return the faster runner for windows of `window_px` a side."""
    runner = BatchRunner(detector.to(runtime.device), runtime)
    has_core_pairs = runtime.device.type == "cpu" and torch.get_num_threads() % 2 == 0
    return ParallelRunner(runner) if has_core_pairs and window_px <= _MAX_PARALLEL_WINDOW_PX else runner
