"""`coco_score PACKAGE GROUND_TRUTH DETECTIONS`: compute COCO box AP from two files."""

import json
import sys
from importlib import import_module

_CLASSES = {
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
}

if __name__ == "__main__":
    package, ground_truth_path, detections_path = sys.argv[1:]
    reader_module, evaluator_module, class_name = _CLASSES[package]
    ground_truth = import_module(reader_module).COCO(ground_truth_path)
    evaluator = getattr(import_module(evaluator_module), class_name)(
        ground_truth, ground_truth.loadRes(detections_path), "bbox"
    )
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    print(json.dumps({"ap": float(evaluator.stats[0])}))
