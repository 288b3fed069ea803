"""AP50 of an exported graph in OpenVINO, against that of `predict` on the same images.

    python -m benchmarks.onnx_accuracy MODEL GRAPH.onnx IMAGES [--labels FILE] [--max-images N]

The images must be 8-bit, and at the resolution that the model was trained on.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import openvino

from fsodkit import load_model
from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.pairing import match_class_indices, remap_indices
from fsodkit.formats.labels import read_labels
from fsodkit.inference.predictor import Predictor
from fsodkit.scenes.reader import Scene
from fsodkit.settings.predict import ScanSettings
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import apply_oriented_nms, convert_to_polygons
from fsodkit.structures.prediction import Prediction
from fsodkit.structures.sample import Pixels


class OnnxRunner:
    """Runs the graph at `path` as a detector. An image smaller than its tile is padded with black."""

    batch_size = 1

    def __init__(self, path: Path) -> None:
        self.metadata = {item.key: json.loads(item.value) for item in onnx.load(path).metadata_props}
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        self.network = openvino.Core().compile_model(path, "CPU", options)

    def run_tile(self, image: Pixels) -> np.ndarray:
        """Return the graph's output for the (H, W, bands) `image`, with a row for each detection."""
        tile = np.zeros(list(self.network.input().shape), np.float32)
        tile[0, :, : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1) / 255
        return self.network(tile)[0][0].T

    def detect(self, image: Pixels, with_nms: bool = True) -> Instances:
        """Return the decoded output for `image`. `with_nms` adds the oriented NMS that the graph lacks."""
        rows = self.run_tile(image)
        class_scores = rows[:, 4 : 4 + len(self.metadata["class_names"])]
        columns = {"scores": class_scores.max(1), "labels": class_scores.argmax(1)}
        if self.metadata["det_type"] == "YOLO_Ultralytics":
            boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
            return Instances.from_boxes(boxes, **columns)
        oriented_boxes = np.column_stack([rows[:, :4], -np.degrees(rows[:, -1])])
        polygons = convert_to_polygons(oriented_boxes)
        kept = apply_oriented_nms(oriented_boxes, *columns.values(), self.metadata["det_iou_thresh"])
        return Instances.from_boxes(polygons.compute_bounds(), polygons, **columns)[
            kept if with_nms else slice(None)
        ]

    def __call__(self, images: Sequence[Pixels]) -> list[Prediction]:
        return [Prediction(self.detect(image), np.empty((0, 4), np.float32)) for image in images]


def compute_ap50(detections: Sequence[Instances], classes: Sequence[str], truth: Dataset) -> float:
    """Return the mean AP50, from 0 to 1, of the `detections` of each image of `truth`."""
    parts = [replace(part, image_indices=np.full(len(part), i)) for i, part in enumerate(detections)]
    label_map = match_class_indices(classes, truth.classes)
    instances = remap_indices(Instances.concatenate(parts), np.arange(len(parts)), label_map)
    return evaluate_detections(instances, truth, "voc12", min_score=0.5).metrics["all"]["ap50"]


def compare_ap50(model_path: Path, graph_path: Path, truth: Dataset) -> dict[str, float]:
    """Return the AP50 of `predict` in fp32, and of the graph's tiles with `predict`'s seam merging."""
    model = load_model(model_path, device="cpu")
    runner = OnnxRunner(graph_path)
    tile_size = runner.metadata["tile_size"]
    unscaled_card = ModelCard(**model.card.model_dump(exclude={"scale", "resolution_m", "groups"}))
    scan = ScanSettings(window=tile_size, overlap=tile_size * runner.metadata["tiles_overlap"] // 100)
    results: dict[str, list[Instances]] = {"predict": [], "onnx": []}
    for image in truth.images:
        detections = model.predict(image.path, min_score=0, precision="fp32")
        results["predict"].append(
            Instances.from_boxes(detections.boxes, scores=detections.scores, labels=detections.class_indices)
        )
        with Scene(image.path) as scene:
            results["onnx"].append(Predictor(runner, unscaled_card, scan).predict(scene).detections)
    return {name: compute_ap50(detections, model.classes, truth) for name, detections in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "graph", "images", "--labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--max-images", type=int, help="Score this many evenly spaced images with objects.")
    arguments = parser.parse_args()
    truth = read_labels([arguments.images], arguments.labels).dataset
    if arguments.max_images:
        labelled = np.unique(truth.instances.image_indices)
        selected = labelled[np.linspace(0, len(labelled) - 1, arguments.max_images).astype(int)]
        truth = truth.filter_images(np.isin(np.arange(len(truth.images)), selected))
    print(f"{len(truth.images)} images, {len(truth.instances)} objects")
    for name, ap50 in compare_ap50(arguments.model, arguments.graph, truth).items():
        print(f"{name}: AP50 {100 * ap50:.2f}")


if __name__ == "__main__":
    main()
