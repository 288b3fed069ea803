"""`yolo_predict SLICER SCENE SIZE OVERLAP`: run Ultralytics' YOLO11n on a scene, bare or in SAHI.

Its weights are random, which takes the same time and detects nothing.
"""

import json
import os
import sys
from itertools import product
from typing import Any

import numpy as np


def run_bare(model: Any, scene: str, size: int, overlap: int) -> None:
    """Run forward passes only: boxes are not translated, merged or written."""
    import rasterio

    with rasterio.open(scene) as raster:
        pixels = raster.read().transpose(1, 2, 0)
    starts = [[*range(0, length - size, size - overlap), length - size] for length in pixels.shape[:2]]
    for y, x in product(*starts):
        model(np.ascontiguousarray(pixels[y : y + size, x : x + size]), imgsz=size, verbose=False)


def run_sahi(model: Any, scene: str, size: int, overlap: int) -> None:
    import PIL.Image
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    PIL.Image.MAX_IMAGE_PIXELS = None
    sahi_model = AutoDetectionModel.from_pretrained("ultralytics", model=model, image_size=size)
    get_sliced_prediction(
        scene, sahi_model, size, size, overlap / size, overlap / size, perform_standard_pred=False, verbose=0
    )


def main(slicer: str, scene: str, size: int, overlap: int) -> None:
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    tile_counts: list[int] = []
    model.add_callback("on_predict_batch_end", lambda predictor: tile_counts.append(len(predictor.results)))
    {"bare": run_bare, "sahi": run_sahi}[slicer](model, scene, size, overlap)
    print(json.dumps({"tiles": sum(tile_counts)}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
