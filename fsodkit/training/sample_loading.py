"""Drawing each step's samples ahead of training, on a thread or in worker processes."""

import os
import pickle
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
lazy import loky

from fsodkit.credentials import list_signed_urls, register_credentials
from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.sample import Sample

type Sampler = Callable[[range, np.random.Generator], list[Sample]]
"""Returns the samples with these indices, which count from the start of the run. It runs ahead of training,
on another thread, and must take all its randomness from the generator."""
type Passes = list[tuple[list[Sample], np.random.Generator]]
"""The samples of each forward pass of a step, and the generator that drew them."""

_MAX_DEFAULT_WORKER_COUNT = 8
_IDLE_TIMEOUT_SECONDS = 120
"""After which a worker exits, so that a run that is killed leaves none. It is restarted when needed."""


class PicklableSampler(ABC):
    """A `Sampler` that holds no tensor and no mutable state, so that worker processes can run copies."""

    @abstractmethod
    def __call__(self, indices: range, rng: np.random.Generator) -> list[Sample]: ...


@dataclass(frozen=True)
class StepSampler:
    """Draws the accumulation passes `pass_indices`, each from `seed`, its step and its index alone."""

    sampler: Sampler
    settings: TrainingSettings
    seed: int
    pass_indices: range

    def draw_passes(self, step: int) -> Passes:
        size = self.settings.batch // self.settings.accumulate
        passes = []
        for pass_index in self.pass_indices:
            rng = np.random.default_rng([self.seed, step, pass_index])
            first = step * self.settings.batch + pass_index * size
            passes.append((self.sampler(range(first, first + size), rng), rng))
        return passes


def select_worker_count(workers: int | None, device_type: str, process_count: int) -> int:
    """Return the setting `workers`, or its default for each of `process_count` trainers on this machine."""
    if workers is not None:
        return workers
    core_count = (os.process_cpu_count() or 1) // process_count
    return min(core_count // 2, _MAX_DEFAULT_WORKER_COUNT) if device_type == "cuda" else 0


def prefetch_steps(sampler: StepSampler, steps: range, worker_count: int) -> Generator[Passes]:
    """Yield the passes of each of `steps`. They are the same for any `worker_count`, where 0 is a thread."""
    if not worker_count or not isinstance(sampler.sampler, PicklableSampler):
        with ThreadPoolExecutor(1) as thread:
            yield from thread.map(sampler.draw_passes, steps, buffersize=1)
        return
    # Unlike multiprocessing, loky neither forks GDAL's and CUDA's state nor runs the caller's script again.
    with loky.ProcessPoolExecutor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(pickle.dumps(sampler), list_signed_urls()),
    ) as processes:
        yield from Executor.map(processes, _draw_in_worker, steps, buffersize=2 * worker_count)


_worker_sampler: StepSampler


def _initialize_worker(pickled_sampler: bytes, signed_urls: Sequence[str]) -> None:
    global _worker_sampler
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and shuts the workers down
    for url in signed_urls:
        register_credentials(url)
    _worker_sampler = pickle.loads(pickled_sampler)


def _draw_in_worker(step: int) -> Passes:
    return _worker_sampler.draw_passes(step)
