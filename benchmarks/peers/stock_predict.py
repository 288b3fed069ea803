"""`stock_predict SLICER WEIGHTS SCENE CLASSES SIZE OVERLAP MAX_TILES`: run torchvision's R50-FPN on a scene.

A MAX_TILES of 0 means no limit.
"""

import json
import os
import sys
import time
from itertools import pairwise, product
from statistics import fmean, median

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peers.stock import DEVICE, build_stock_r50_fpn


@torch.inference_mode()
def run_forward(model: nn.Module, bands: np.ndarray) -> dict[str, Tensor]:
    return model([torch.from_numpy(np.ascontiguousarray(bands)).to(DEVICE) / 255])[0]


def run_torchvision(model: nn.Module, scene: str, class_count: int, size: int, overlap: int) -> None:
    """Run forward passes only: boxes are not translated, merged or written."""
    import rasterio

    with rasterio.open(scene) as raster:
        pixels = raster.read()
    for y, x in product(*(range(0, size_px - overlap, size - overlap) for size_px in pixels.shape[1:])):
        run_forward(model, pixels[:, y : y + size, x : x + size])


def run_sahi(model: nn.Module, scene: str, class_count: int, size: int, overlap: int) -> None:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    names = {str(label): str(label) for label in range(class_count + 1)}
    sahi_model = AutoDetectionModel.from_pretrained(
        "torchvision", model=model, category_mapping=names, device=DEVICE
    )
    get_sliced_prediction(
        scene, sahi_model, size, size, overlap / size, overlap / size, perform_standard_pred=False, verbose=0
    )


def run_supervision(model: nn.Module, scene: str, class_count: int, size: int, overlap: int) -> None:
    import rasterio
    from supervision import Detections, InferenceSlicer

    def detect(rgb: np.ndarray) -> Detections:
        prediction = {
            name: column.cpu().numpy() for name, column in run_forward(model, rgb.transpose(2, 0, 1)).items()
        }
        return Detections(prediction["boxes"], confidence=prediction["scores"], class_id=prediction["labels"])

    with rasterio.open(scene) as raster:
        InferenceSlicer(detect, slice_wh=size, overlap_wh=overlap)(raster)


def main(
    slicer: str, weights: str, scene: str, class_count: int, size: int, overlap: int, max_tiles: int
) -> None:
    model = build_stock_r50_fpn(weights, class_count, size).eval()
    # An untrained head would classify every RoI as an object and inflate the peer's post-processing time.
    nn.init.zeros_(model.roi_heads.box_predictor.cls_score.weight)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 10
    end_times: list[float] = []
    proposals: list[int] = []

    def print_timings() -> None:
        median_seconds = median(after - before for before, after in pairwise(end_times))
        print(
            json.dumps(
                {"tiles": len(end_times), "seconds_per_tile": median_seconds, "proposals": fmean(proposals)}
            )
        )
        sys.stdout.flush()

    def record_tile(*_: object) -> None:
        end_times.append(time.perf_counter())
        if len(end_times) == max_tiles:
            print_timings()
            os._exit(0)  # a slicer may be calling from another thread

    model.rpn.register_forward_hook(lambda _, __, output: proposals.append(len(output[0][0])))
    model.register_forward_hook(record_tile)
    slicers = {"torchvision": run_torchvision, "sahi": run_sahi, "supervision": run_supervision}
    slicers[slicer](model, scene, class_count, size, overlap)
    print_timings()


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
