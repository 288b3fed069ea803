"""The process group that `torchrun` starts. With one process, every function here is the identity."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

lazy import torch
lazy from torch.distributed import nn as distributed_nn

lazy from fsodkit.runtime.device import count_usable_gpus

_TIMEOUT = timedelta(days=2)
"""One process may wait for hours while another hashes inputs or predicts its shard of a scene."""


def get_world_size() -> int:
    """Return the number of processes that torchrun has started; 1 without torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def get_local_world_size() -> int:
    """Return the number of torchrun's processes on this machine; 1 without torchrun."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if get_world_size() > 1 else 1


def get_local_rank() -> int:
    """Return this process's index among torchrun's processes on this machine; 0 without torchrun."""
    return int(os.environ["LOCAL_RANK"]) if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Return whether this is the process that prints and writes."""
    return get_world_size() == 1 or os.environ["RANK"] == "0"


def is_distributed() -> bool:
    """Return whether this code runs within `open_process_group`."""
    return get_world_size() > 1 and torch.distributed.is_initialized()


@contextmanager
def open_process_group() -> Iterator[None]:
    """Join torchrun's other processes, each on its own GPU if there are any."""
    # This module binds the default group in its default arguments when it is imported. Were that left to
    # DistributedDataParallel, the group's threads would outlive the group and abort the process at exit.
    _ = distributed_nn
    if gpu_count := count_usable_gpus(get_local_rank()):
        torch.cuda.set_device(get_local_rank() % gpu_count)
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if gpu_count else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def get_shard[Items: (range, list[int])](items: Items) -> Items:
    """Return this process's contiguous part of `items`. In rank order, the parts make up the whole."""
    if not is_distributed():
        return items
    rank = torch.distributed.get_rank()
    return items[len(items) * rank // get_world_size() : len(items) * (rank + 1) // get_world_size()]


def all_gather[T](value: T) -> list[T]:
    """Return every process's `value`, in rank order."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over all the processes, in place, and return it."""
    if is_distributed():
        torch.distributed.all_reduce(tensor)
    return tensor
