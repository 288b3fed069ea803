"""`python -m benchmarks.kernels MODEL SCENE`: time each CPU optimization on and off, as lines of JSON."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.network import measure_min_seconds
from fsodkit.artifacts.store import Artifact
from fsodkit.detector.model import Detector
from fsodkit.detector.quantization import quantize_backbones
from fsodkit.detector.runner import BatchRunner, ParallelRunner
from fsodkit.inference.model_loader import load_detector
from fsodkit.process import tune_process
from fsodkit.runtime.device import Runtime
from fsodkit.scenes.reader import Scene

WINDOW_PX = 800
WINDOW_COUNT = 4
CROP_PX = 384


class PlainRuntime(Runtime):
    """Uses only torch's own convolutions."""

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            yield


def run_backward_pass(detector: Detector, runtime: Runtime, images: torch.Tensor) -> None:
    """Run the backbone and the neck forward and backward on (B, C, H, W) `images`."""
    with runtime.autocast():
        maps = detector.compute_features(images).for_rpn
    torch.stack([feature_map.float().mean() for feature_map in maps]).sum().backward()


def main(model: str, scene_path: str) -> None:
    tune_process()
    runtime = Runtime.select("cpu")
    plain_runtime = PlainRuntime(runtime.device, runtime.bf16)
    detector = load_detector(Artifact.open(model))
    with Scene(scene_path) as scene:
        window = scene.picture((0, 0, WINDOW_PX, WINDOW_PX))[0]
    crops = runtime.stack_images([window[:CROP_PX, :CROP_PX]] * WINDOW_COUNT)

    def predict_serially() -> None:
        for _ in range(WINDOW_COUNT):
            BatchRunner(detector, plain_runtime)([window])

    parallel_runner = ParallelRunner(BatchRunner(detector, runtime))
    plain_parallel_runner = ParallelRunner(BatchRunner(detector, plain_runtime))
    quantized_runner = ParallelRunner(BatchRunner(quantize_backbones(detector), runtime))
    cases = {
        "predict, torch's kernels": predict_serially,
        "predict, torch's kernels, two workers": partial(plain_parallel_runner, [window] * WINDOW_COUNT),
        "predict, fsodkit's kernels, two workers": partial(parallel_runner, [window] * WINDOW_COUNT),
        "predict, fsodkit's kernels, two workers, int8": partial(quantized_runner, [window] * WINDOW_COUNT),
        "backward, torch's kernels": partial(run_backward_pass, detector, plain_runtime, crops),
        "backward, fsodkit's kernels": partial(run_backward_pass, detector, runtime, crops),
    }
    for name, function in cases.items():
        detector.requires_grad_(name.startswith("backward"))
        print(json.dumps({"case": name, "bf16": runtime.bf16, "seconds": measure_min_seconds(function)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
