"""`network SIZE SCENE MODEL...`: measure the GFLOP/s of each model and of a matrix multiplication."""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from fsodkit.artifacts.store import Artifact
from fsodkit.detector.runner import BatchRunner
from fsodkit.inference.model_loader import load_detector
from fsodkit.runtime.device import Runtime
from fsodkit.scenes.reader import Scene


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the minimum time of three calls of `function`, after one warm-up call."""
    return min(timeit.repeat(function, number=1, repeat=4)[1:])


def measure_matmul_gflops(runtime: Runtime, size: int) -> float:
    matrix = torch.rand(size, size).to(runtime.device, torch.bfloat16 if runtime.bf16 else torch.float32)
    return 2 * size**3 / 1e9 / measure_min_seconds(lambda: (matrix @ matrix)[0, 0].item())


def main(size_px: int, path: str, *models: str) -> None:
    runtimes = {"fp32": Runtime.select(precision="fp32")}
    if (default_runtime := Runtime.select()).bf16:
        runtimes["bf16"] = default_runtime
    with Scene(path) as scene:
        tile = [scene.picture((0, 0, size_px, size_px))[0]]
    timings = []
    for model in models:
        detector = load_detector(Artifact.open(model)).to(default_runtime.device).requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            BatchRunner(detector, runtimes["fp32"])(tile)
        seconds = {
            name: measure_min_seconds(partial(BatchRunner(detector, runtime), tile))
            for name, runtime in runtimes.items()
        }
        timings.append(
            {"name": detector.branch.settings.name, "gflop": counter.get_total_flops() / 1e9, **seconds}
        )
    matrix_size = size_px * (10 if default_runtime.device.type == "cuda" else 3)
    matmul_gflops = {name: measure_matmul_gflops(runtime, matrix_size) for name, runtime in runtimes.items()}
    print(json.dumps({"matmul_gflops": matmul_gflops, "matrix_size": matrix_size, "models": timings}))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
