"""PASCAL VOC matching, precision-recall curves and average precision."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fsodkit.evaluation.overlap import BOX_OVERLAP, OverlapMeasure, Overlaps
from fsodkit.structures.boxes import Flags, Floats, Ints
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import compute_group_argmax


class PrecisionRecallCurve(NamedTuple):
    """The (N,) precision and recall after each detection, by descending score."""

    scores: Floats
    precision: Floats
    recall: Floats


class BestMatch(NamedTuple):
    """For each detection, the object that it overlaps most (-1 if none), and their IoU."""

    object_indices: Ints
    iou: Floats


class VocMatcher:
    """Matches each detection to the object of its class and image with the highest IoU.

    A detection is a true positive if that IoU exceeds the threshold and no higher-scoring detection matched
    the object. It is not scored if it matches a difficult object, or if it is unmatched and at least half
    inside an ignore region. `measure` defines the IoU.
    """

    def __init__(
        self,
        detections: Instances,
        ground_truth: Instances,
        class_count: int,
        measure: OverlapMeasure = BOX_OVERLAP,
    ) -> None:
        detections = detections[np.lexsort((-detections.scores, detections.labels))]
        objects = ground_truth[~ground_truth.ignore]
        self.detections = detections
        """Sorted by class and then by descending score."""
        self.ground_truth = objects
        """Without the ignore regions."""
        self.object_counts = np.bincount(objects.labels[~objects.difficult], minlength=class_count)
        """(class_count,) number of objects that are not difficult."""
        self.same_class = BestMatch(np.full(len(detections), -1), np.zeros(len(detections)))
        """Among the objects of the detection's class."""
        self.other_class = BestMatch(self.same_class.object_indices.copy(), self.same_class.iou.copy())
        """Among the objects of the other classes."""
        self._class_starts = np.searchsorted(detections.labels, np.arange(class_count + 1))
        self._is_in_ignore_region = np.zeros(len(detections), bool)
        targets = Instances.concatenate([objects, ground_truth[ground_truth.ignore]])
        for overlaps in measure.find_overlaps(detections, targets):
            self._record_overlaps(overlaps, targets)
        self._is_match_difficult = np.append(objects.difficult, False)[self.same_class.object_indices]

    def _record_overlaps(self, overlaps: Overlaps, targets: Instances) -> None:
        order = np.argsort(overlaps.object_rows, kind="stable")
        rows = overlaps.detection_rows[order]
        target_rows = overlaps.object_rows[order]
        iou = overlaps.iou[order]
        is_same_class = self.detections.labels[rows] == targets.labels[target_rows]
        is_ignored = targets.ignore[target_rows]
        for match, is_candidate in ((self.same_class, is_same_class), (self.other_class, ~is_same_class)):
            pairs = np.flatnonzero(is_candidate & ~is_ignored)
            best = pairs[compute_group_argmax(iou[pairs], rows[pairs])]
            match.object_indices[rows[best]] = target_rows[best]
            match.iou[rows[best]] = iou[best]
        self._is_in_ignore_region[rows[is_same_class & is_ignored & (overlaps.ioa[order] >= 0.5)]] = True

    def classify_detections(self, iou_threshold: float) -> tuple[Flags, Flags]:
        """Return two (N,) masks of `self.detections`: the true positives, and those that are scored."""
        is_matched = self.same_class.iou > iou_threshold
        candidates = np.flatnonzero(is_matched & ~self._is_match_difficult)
        _, first_indices = np.unique(self.same_class.object_indices[candidates], return_index=True)
        is_true_positive = np.zeros(len(is_matched), bool)
        is_true_positive[candidates[first_indices]] = True
        is_scored = np.where(is_matched, ~self._is_match_difficult, ~self._is_in_ignore_region)
        return is_true_positive, is_scored

    def compute_curves(self, iou_threshold: float) -> list[PrecisionRecallCurve]:
        """Return the curve of each class at `iou_threshold`."""
        is_true_positive, is_scored = self.classify_detections(iou_threshold)
        curves = []
        for (start, end), count in zip(
            pairwise(self._class_starts), self.object_counts.tolist(), strict=True
        ):
            rows = start + np.flatnonzero(is_scored[start:end])
            curves.append(compute_curve(self.detections.scores[rows], is_true_positive[rows], count))
        return curves


def compute_curve(scores: Floats, is_true_positive: Flags, object_count: int) -> PrecisionRecallCurve:
    """Return the curve of N detections, given their (N,) `scores` in descending order."""
    true_positive_counts: Ints = np.cumsum(is_true_positive)
    precision = true_positive_counts / np.arange(1, len(is_true_positive) + 1)
    recall = true_positive_counts / max(object_count, 1)
    return PrecisionRecallCurve(scores, precision, recall)


def compute_f1(curve: PrecisionRecallCurve) -> Floats:
    """Return the (N + 1,) F1 of the best 0 to N detections of `curve`."""
    return np.append(0, 2 * curve.precision * curve.recall / (curve.precision + curve.recall).clip(1e-12))


def interpolate_precision(curve: PrecisionRecallCurve, recalls: Floats) -> Floats:
    """Return the maximum precision at or above each of the (R,) `recalls`; 0 where it is never reached."""
    envelope = np.maximum.accumulate(curve.precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(curve.recall, recalls)]


def compute_11_point_ap(curve: PrecisionRecallCurve) -> float:
    """Return the VOC 2007 AP. As in the published evaluators, `arange` gives a 0.3 slightly above 3/10."""
    return float(interpolate_precision(curve, np.arange(0, 1.1, 0.1)).mean())


def compute_all_point_ap(curve: PrecisionRecallCurve) -> float:
    """Return the AP of VOC 2010 and later: the area under the precision envelope."""
    return float(interpolate_precision(curve, curve.recall) @ np.diff(curve.recall, prepend=0))
