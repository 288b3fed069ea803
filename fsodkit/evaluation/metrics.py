"""Scoring detections against ground truth under a named protocol."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsodkit.evaluation.coco import compute_coco_ap
from fsodkit.evaluation.error_analysis import ERROR_TYPES, TRUE_POSITIVE, ErrorAnalysis
from fsodkit.evaluation.matching import (
    PrecisionRecallCurve,
    VocMatcher,
    compute_11_point_ap,
    compute_all_point_ap,
    compute_curve,
    compute_f1,
    interpolate_precision,
)
from fsodkit.evaluation.overlap import BOX_OVERLAP, OverlapMeasure
from fsodkit.structures.boxes import Flags, Floats, compute_iou
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_intersecting_pairs

log = logging.getLogger(__name__)

_VOC_AP_FUNCTIONS = {"voc07": compute_11_point_ap, "voc12": compute_all_point_ap}
_COCO_MAX_DETECTIONS = {"coco": 100, "isaid": 1000, "coco-uncapped": None}
_IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
_RECALLS = np.arange(101) / 100


class EvaluationResult(NamedTuple):
    """The result of `evaluate_detections`."""

    metrics: dict[str, Any]
    """`all`, `base`, `novel` and `classes.<name>`, as fractions; None for a group with no objects."""
    curves: dict[str, Any]
    """Each class's precision and score threshold at 101 recalls, for IoU 0.5."""
    error_analysis: ErrorAnalysis


def evaluate_detections(
    detections: Instances,
    ground_truth: Dataset,
    protocol: str,
    *,
    min_score: float,
    engine: str = "hotcoco",
    proposals_px: Sequence[NDArray[np.float32]] | None = None,
    measure: OverlapMeasure = BOX_OVERLAP,
) -> EvaluationResult:
    """Compute the metrics, precision-recall curves and error analysis of `detections`.

    Args:
        detections: Their image and class indices refer to `ground_truth`.
        protocol: `voc07`, `voc12`, `coco`, `isaid` or `coco-uncapped`.
        min_score: The score threshold for precision, recall, F1 and the error counts.
        engine: The evaluator of the COCO protocols: `hotcoco` or `pycocotools`.
        proposals_px: For each image, its (P, 4) proposals. Without them, `proposal_recall` is None.
        measure: Defines the IoU of a detection and an object. Proposals are always compared as boxes.
    """
    class_count = len(ground_truth.classes)
    objects = ground_truth.instances
    if protocol in _COCO_MAX_DETECTIONS:
        objects = replace(objects, difficult=np.zeros(len(objects), bool))
    matcher = VocMatcher(detections, objects, class_count, measure)
    curves = matcher.compute_curves(0.5)
    if protocol in _VOC_AP_FUNCTIONS:
        ap = _compute_voc_ap(matcher, protocol)
    else:
        _warn_if_capped(objects, class_count, protocol)
        ap = compute_coco_ap(
            detections, objects, class_count, _COCO_MAX_DETECTIONS[protocol], engine, measure
        )
    class_aps = {
        "ap": ap.mean(1),
        "ap50": ap[:, 0],
        "ap75": ap[:, 5],
        "ap50_auc": np.array([compute_all_point_ap(curve) for curve in curves]),
    }
    recalled_counts = None if proposals_px is None else _count_recalled(objects, proposals_px, class_count)
    analysis = ErrorAnalysis(matcher, min_score)
    error_counts = analysis.count_errors()
    lost_ap = analysis.compute_lost_ap()
    order = np.argsort(-analysis.detections.scores, kind="stable")
    scores = analysis.detections.scores[order]
    labels = analysis.detections.labels[order]
    is_true_positive = analysis.detection_types[order] == TRUE_POSITIVE

    def summarize_classes(is_selected: Flags) -> dict[str, Any]:
        object_count = int(matcher.object_counts[is_selected].sum())
        is_scored = is_selected & (matcher.object_counts > 0)
        rows = is_selected[labels]
        curve = compute_curve(scores[rows], is_true_positive[rows], object_count)
        values: dict[str, Any] = {
            name: _compute_mean(column[is_scored]) for name, column in class_aps.items()
        }
        values |= _compute_operating_points(curve, min_score)
        values["proposal_recall"] = None
        if not object_count:
            values = dict.fromkeys(values)
        elif recalled_counts is not None:
            values["proposal_recall"] = float(recalled_counts[is_selected].sum() / object_count)
        errors = {
            error_type: {
                "count": int(error_counts[is_selected, index].sum()),
                "lost_ap50": _compute_mean(lost_ap[is_scored, index]) if object_count else None,
            }
            for index, error_type in enumerate(ERROR_TYPES)
        }
        return values | {"objects": object_count, "errors": errors}

    is_novel = np.isin(ground_truth.classes, ground_truth.novel)
    metrics = {
        "protocol": protocol,
        "geometry": measure.geometry,
        "min_score": min_score,
        "all": summarize_classes(np.ones(class_count, bool)),
        "base": summarize_classes(~is_novel),
        "novel": summarize_classes(is_novel),
        "classes": {
            name: summarize_classes(np.arange(class_count) == index)
            for index, name in enumerate(ground_truth.classes)
        },
    }
    sampled_curves = dict(zip(ground_truth.classes, map(_sample_curve, curves), strict=True))
    return EvaluationResult(metrics, {"recall": _RECALLS.tolist(), "classes": sampled_curves}, analysis)


def _compute_voc_ap(matcher: VocMatcher, protocol: str) -> Floats:
    """Return the (classes, 10) AP at each of `_IOU_THRESHOLDS`."""
    compute_ap = _VOC_AP_FUNCTIONS[protocol]
    ap_by_threshold = []
    for threshold in _IOU_THRESHOLDS:
        ap_by_threshold.append([compute_ap(curve) for curve in matcher.compute_curves(threshold)])
    return np.array(ap_by_threshold).T


def _compute_mean(values: Floats) -> float:
    """Return the mean, rounded so that a perfect score is exactly 1 despite floating-point error."""
    return round(float(values.sum()) / max(len(values), 1), 12)


def _compute_operating_points(curve: PrecisionRecallCurve, min_score: float) -> dict[str, float | None]:
    """Return precision, recall and F1 at `min_score`, and the maximum F1 with its score threshold."""
    precision = np.append(0, curve.precision)
    recall = np.append(0, curve.recall)
    f1 = compute_f1(curve)
    kept_count = int((curve.scores >= min_score).sum())
    # A threshold cannot split equal scores.
    is_valid_cutoff = np.append(True, np.diff(curve.scores, append=-np.inf) < 0)
    best_count = int(np.argmax(np.where(is_valid_cutoff, f1, 0)))
    return {
        "precision": float(precision[kept_count]),
        "recall": float(recall[kept_count]),
        "f1": float(f1[kept_count]),
        "best_f1": float(f1[best_count]),
        "best_f1_score": float(curve.scores[best_count - 1]) if best_count else None,
    }


def _count_recalled(
    ground_truth: Instances, proposals_px: Sequence[NDArray[np.float32]], class_count: int
) -> Floats:
    """Return the (class_count,) number of objects that have a proposal with an IoU of 0.5 or more."""
    counts = np.zeros(class_count)
    targets = ground_truth[~ground_truth.ignore & ~ground_truth.difficult]
    for objects, proposals in zip(targets.split_by_image(len(proposals_px)), proposals_px, strict=True):
        boxes = proposals.astype(np.float64)
        is_recalled = np.zeros(len(objects), bool)
        for object_rows, proposal_rows in find_intersecting_pairs(
            objects.boxes, boxes, np.zeros(len(objects), np.int64), np.zeros(len(boxes), np.int64)
        ):
            iou = compute_iou(objects.boxes[object_rows], boxes[proposal_rows])
            is_recalled[object_rows[iou >= 0.5]] = True
        counts += np.bincount(objects.labels[is_recalled], minlength=class_count)
    return counts


def _sample_curve(curve: PrecisionRecallCurve) -> dict[str, list[float]]:
    scores = np.append(curve.scores, 0)[np.searchsorted(curve.recall, _RECALLS)]
    return {
        "precision": interpolate_precision(curve, _RECALLS).round(4).tolist(),
        "score": scores.round(4).tolist(),
    }


def _warn_if_capped(ground_truth: Instances, class_count: int, protocol: str) -> None:
    max_detections = _COCO_MAX_DETECTIONS[protocol]
    _, counts = np.unique(ground_truth.image_indices * class_count + ground_truth.labels, return_counts=True)
    max_count = counts.max(initial=0)
    if max_detections and max_count > max_detections:
        log.warning(
            "An image has %d objects of one class, but the %s protocol scores only its top %d detections. "
            "Use --protocol coco-uncapped to score them all.",
            max_count,
            protocol,
            max_detections,
        )
