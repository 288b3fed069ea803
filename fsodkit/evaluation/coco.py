"""COCO average precision: of boxes from hotcoco or pycocotools, and of other shapes from their overlaps."""

import contextlib
import io
from typing import Any

import numpy as np
lazy import hotcoco
lazy from pycocotools.coco import COCO
lazy from pycocotools.cocoeval import COCOeval

from fsodkit.evaluation.matching import compute_curve, interpolate_precision
from fsodkit.evaluation.overlap import BOX_OVERLAP, OverlapMeasure
from fsodkit.evaluation.partition import partition_images
from fsodkit.structures.boxes import Floats, compute_areas, convert_to_xywh
from fsodkit.structures.instances import Instances

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


def compute_coco_ap(
    detections: Instances,
    ground_truth: Instances,
    class_count: int,
    max_detections: int | None,
    engine: str,
    measure: OverlapMeasure = BOX_OVERLAP,
) -> Floats:
    """Return the (class_count, 10) AP at the IoU thresholds 0.50, 0.55, ... 0.95, as fractions.

    Args:
        max_detections: The limit for each class in each image; None for no limit.
        engine: `hotcoco` or `pycocotools`, for boxes.
        measure: Defines the IoU.
    """
    if not len(detections):
        return np.zeros((class_count, 10))
    if max_detections:  # hotcoco would compute every IoU before it applied the cap
        detections = _cap_detections(detections, class_count, max_detections)
    if measure.geometry != "box":
        return _compute_shape_ap(detections, ground_truth, class_count, measure)
    detections, ground_truth = partition_images(detections, ground_truth)
    dataset_class: Any = hotcoco.COCO if engine == "hotcoco" else COCO
    evaluator_class: Any = hotcoco.COCOeval if engine == "hotcoco" else COCOeval
    image_ids = np.union1d(detections.image_indices, ground_truth.image_indices) + 1
    results = np.column_stack(
        [
            detections.image_indices + 1,
            convert_to_xywh(detections.boxes),
            detections.scores,
            detections.labels + 1,
        ]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        coco = dataset_class()
        coco.dataset = {
            "info": {},
            "images": [{"id": image_id, "width": 1, "height": 1} for image_id in image_ids.tolist()],
            "categories": [{"id": label + 1, "name": str(label)} for label in range(class_count)],
            "annotations": _build_annotations(ground_truth),
        }
        coco.createIndex()
        evaluator = evaluator_class(coco, coco.loadRes(results), "bbox")
        evaluator.params.maxDets = [len(detections)]
        evaluator.params.areaRng = [[0, 1e18]]
        evaluator.params.areaRngLbl = ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
    # The precision array is read directly, as the engines' summaries assume a cap of 100.
    return np.asarray(evaluator.eval["precision"])[..., 0, 0].clip(0).mean(1).T


def _compute_shape_ap(
    detections: Instances, objects: Instances, class_count: int, measure: OverlapMeasure
) -> Floats:
    """Return `compute_coco_ap` by COCO's greedy matching, on only the pairs that overlap."""
    detections = detections[np.lexsort((detections.image_indices, -detections.scores, detections.labels))]
    batches = zip(*measure.find_overlaps(detections, objects), strict=True)
    rows, object_rows, iou, ioa = map(np.concatenate, batches)
    is_same_class = detections.labels[rows] == objects.labels[object_rows]
    is_crowd = objects.ignore[object_rows]
    order = np.lexsort((-object_rows, -iou, rows))
    order = order[(is_same_class & ~is_crowd)[order]]
    class_rows = np.split(np.arange(len(detections)), detections.labels.searchsorted(range(1, class_count)))
    object_counts = np.bincount(objects.labels[~objects.ignore], minlength=class_count).tolist()
    ap = np.zeros((class_count, len(_IOU_THRESHOLDS)))
    for threshold_index, threshold in enumerate(_IOU_THRESHOLDS):
        pairs = order[iou[order] >= threshold]
        is_true_positive = np.zeros(len(detections), bool)
        matched_objects = set()
        for row, object_row in zip(rows[pairs].tolist(), object_rows[pairs].tolist(), strict=True):
            if object_row not in matched_objects and not is_true_positive[row]:
                matched_objects.add(object_row)
                is_true_positive[row] = True
        is_scored = np.ones(len(detections), bool)
        is_scored[rows[is_same_class & is_crowd & (ioa >= threshold)]] = False
        is_scored |= is_true_positive
        for label, members in enumerate(class_rows):
            scored = members[is_scored[members]]
            curve = compute_curve(detections.scores[scored], is_true_positive[scored], object_counts[label])
            ap[label, threshold_index] = interpolate_precision(curve, _RECALLS).mean()
    return ap


def _cap_detections(detections: Instances, class_count: int, max_count: int) -> Instances:
    """Return the best `max_count` of each class in each image. Of equal scores, the earlier rows stay."""
    groups = detections.image_indices * class_count + detections.labels
    order = np.lexsort((-detections.scores, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return detections[np.sort(order[ranks < max_count])]


def _build_annotations(instances: Instances) -> list[dict[str, Any]]:
    """Return COCO annotations. All ids start at 1, because pycocotools uses 0 for "unmatched"."""
    columns = {
        "id": np.arange(1, len(instances) + 1),
        "image_id": instances.image_indices + 1,
        "category_id": instances.labels + 1,
        "bbox": convert_to_xywh(instances.boxes),
        "area": compute_areas(instances.boxes),
        "iscrowd": instances.ignore.astype(int),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
