"""Where and at what precision a model runs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fsodkit.errors import InputError
from fsodkit.runtime import distributed
from fsodkit.runtime.depthwise import FastDepthwise
from fsodkit.runtime.winograd import FastConvolutions
from fsodkit.structures.sample import FILL_VALUE, Pixels
from fsodkit.structures.transfer import copy_to_device

log = logging.getLogger(__name__)

SIZE_DIVISOR = 32


def count_usable_gpus(probed_index: int) -> int:
    """Return the number of CUDA devices, or 0 with a warning if this build of torch cannot run on them.

    A kernel is tried on the device `probed_index`, where this process then has a CUDA context.
    """
    count = torch.cuda.device_count()
    if not count:
        return 0
    try:
        # NVML lists a GPU even when the driver is too old for torch, or torch has no kernels for the GPU.
        torch.ones(1, device=f"cuda:{probed_index % count}").add(1).item()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        log.warning(
            "torch %s cannot use this machine's GPU (%s). Only the CPU is available.",
            torch.__version__,
            cause,
        )
        return 0
    return count


@dataclass(frozen=True)
class Runtime:
    """A device, and whether it computes in bf16."""

    device: torch.device
    bf16: bool

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve the `device` and `precision` settings. bf16 must be native: emulated, it is slower."""
        index = device.partition(":")[2]
        probed_index = int(index) if index.isdecimal() else distributed.get_local_rank()
        gpu_count = 0 if device == "cpu" else count_usable_gpus(probed_index)
        choices = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{i}" for i in range(gpu_count))]
        choices += ["mps"] if torch.backends.mps.is_available() else []
        if device == "auto":
            device = "cuda" if gpu_count else "cpu"
        if device not in choices:
            raise InputError(f"There is no device '{device}' here. Choose from: auto, {', '.join(choices)}.")
        if device == "cpu":
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        elif device == "mps":
            if distributed.is_distributed():
                raise InputError("torchrun cannot share the device mps. Start one process.")
            native = False
        else:
            if distributed.is_distributed() and (
                device != "cuda" or distributed.get_local_world_size() > gpu_count
            ):
                raise InputError(
                    f"Each process needs its own GPU. Start at most {gpu_count}, with no --device."
                )
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(torch.device(device), native and precision == "auto")

    @property
    def work_budget(self) -> float:
        """How much default work the device is given, where a CPU with bf16 is given 1."""
        if self.device.type == "cuda":
            return 16
        return 1 if self.bf16 or self.device.type == "mps" else 0.5

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the enclosed forward passes at this precision and, on a CPU, with the faster kernels."""
        kernels = FastDepthwise() if self.bf16 else FastConvolutions()
        precision = torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
        with kernels if self.device.type == "cpu" else nullcontext(), precision:
            yield

    def stack_images(self, images: Sequence[Pixels]) -> Tensor:
        """Return (H, W, C) `images` as a channels-last (B, C, H, W) uint8 batch on the device.

        Each is padded on the right and below to a common multiple of 32 px.
        """
        size = [-(-max(i.shape[axis] for i in images) // SIZE_DIVISOR) * SIZE_DIVISOR for axis in (0, 1)]
        shape = (len(images), *size, images[0].shape[2])
        batch = torch.full(shape, FILL_VALUE, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        for slot, image in zip(batch.numpy(), images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = image
        return copy_to_device(batch, self.device).permute(0, 3, 1, 2)
