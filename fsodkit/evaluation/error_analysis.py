"""Error analysis: the error type of each false positive, and the cause of each false negative."""

import numpy as np

from fsodkit.evaluation.matching import VocMatcher
from fsodkit.structures.boxes import Flags, Floats, Ints
from fsodkit.structures.spatial_index import compute_group_argmax

ERROR_TYPES = ("missed", "loose_box", "wrong_class", "duplicate", "background")
FALSE_NEGATIVE, LOCALIZATION_ERROR, CLASSIFICATION_ERROR, DUPLICATE, BACKGROUND, TRUE_POSITIVE = range(
    len(ERROR_TYPES) + 1
)

_MATCH_IOU = 0.5
_MIN_LOCALIZATION_IOU = 0.1


class ErrorAnalysis:
    """The types of the N detections that are scored at IoU 0.5, and of the M objects.

    `detections` is sorted by class and then by descending score. `min_score` is the score threshold.
    """

    def __init__(self, matcher: VocMatcher, min_score: float) -> None:
        is_true_positive, is_scored = matcher.classify_detections(_MATCH_IOU)
        same_class = matcher.same_class
        other_class = matcher.other_class
        types = np.select(
            [
                is_true_positive,
                same_class.iou > _MATCH_IOU,
                other_class.iou > _MATCH_IOU,
                same_class.iou >= _MIN_LOCALIZATION_IOU,
            ],
            [TRUE_POSITIVE, DUPLICATE, CLASSIFICATION_ERROR, LOCALIZATION_ERROR],
            BACKGROUND,
        )
        object_indices = np.select(
            [types == CLASSIFICATION_ERROR, types == BACKGROUND],
            [other_class.object_indices, -1],
            same_class.object_indices,
        )
        self.detections = matcher.detections[is_scored]
        self.ground_truth = matcher.ground_truth
        self._object_counts = matcher.object_counts
        self.detection_types: Ints = types[is_scored]
        """(N,) `TRUE_POSITIVE` or the error type."""
        self.matched_objects: Ints = object_indices[is_scored]
        """(N,) index of the object that the detection overlaps, or -1."""
        self.above_threshold: Flags = self.detections.scores >= min_score

        matched = np.flatnonzero(self.matched_objects >= 0)
        best = matched[compute_group_argmax(self.detections.scores[matched], self.matched_objects[matched])]
        self.matched_detections: Ints = np.full(len(self.ground_truth), -1)
        """(M,) index of the object's true positive at any score, else of its best detection, else -1."""
        for rows in (best, np.flatnonzero(self.detection_types == TRUE_POSITIVE)):
            self.matched_detections[self.matched_objects[rows]] = rows
        self.object_types: Ints = np.append(self.detection_types, FALSE_NEGATIVE)[self.matched_detections]
        """(M,) type of the matched detection, or `FALSE_NEGATIVE`."""
        is_match_above_threshold = np.append(self.above_threshold, False)[self.matched_detections]
        is_detected = (self.object_types == TRUE_POSITIVE) & is_match_above_threshold
        self.false_negatives: Flags = ~is_detected & ~self.ground_truth.difficult
        """(M,) mask of the objects with no true positive at `min_score`."""

    def count_errors(self) -> Ints:
        """Return the (classes, error types) counts of false negatives and false positives at `min_score`."""
        is_false_positive = self.above_threshold & (self.detection_types != TRUE_POSITIVE)
        counts = self._count_by_class_and_type(
            self.detections.labels[is_false_positive], self.detection_types[is_false_positive]
        )
        counts[:, FALSE_NEGATIVE] = np.bincount(
            self.ground_truth.labels[self.false_negatives], minlength=len(counts)
        )
        return counts

    def compute_lost_ap(self) -> Floats:
        """Return the (classes, error types) lost AP50. Each row sums to 1 minus the class's all-point AP.

        Each object contributes an equal fraction. One with no true positive loses all of it, to its entry in
        `object_types`. Any other loses 1 minus the precision at its true positive, which is divided among
        the false positives in that precision.
        """
        is_undetected = (self.object_types != TRUE_POSITIVE) & ~self.ground_truth.difficult
        lost_ap = self._count_by_class_and_type(
            self.ground_truth.labels[is_undetected], self.object_types[is_undetected]
        ).astype(float)
        class_ends = np.searchsorted(self.detections.labels, np.arange(1, len(lost_ap)))
        for class_lost_ap, types in zip(lost_ap, np.split(self.detection_types, class_ends), strict=True):
            cumulative_counts = np.cumsum(np.eye(TRUE_POSITIVE + 1)[types], 0)
            ranks = np.arange(1, len(types) + 1)
            fractions = (cumulative_counts / ranks[:, None])[types == TRUE_POSITIVE]
            precision = fractions[:, TRUE_POSITIVE]
            # The precision envelope assigns each true positive the precision of the next peak.
            peaks = np.flatnonzero(precision == np.maximum.accumulate(precision[::-1])[::-1])
            class_lost_ap += np.diff(peaks, prepend=-1) @ fractions[peaks, :TRUE_POSITIVE]
        return lost_ap / self._object_counts.clip(1)[:, None]

    def _count_by_class_and_type(self, labels: Ints, types: Ints) -> Ints:
        type_count = len(ERROR_TYPES)
        counts = np.bincount(labels * type_count + types, minlength=len(self._object_counts) * type_count)
        return counts.reshape(-1, type_count)
