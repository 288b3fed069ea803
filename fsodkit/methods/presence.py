"""An addition to PS-TTL: learn a novel class only from images that clearly hold it.

Where a class is absent, its best detections are all false positives, and self-training would confirm them.
The scores separate the two cases: those of false positives thin out towards 1, and those of objects do not.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fsodkit.structures.instances import Instances

_MIN_CONFIDENT_COUNT = 3
_MIN_CONFIDENT_FRACTION = 0.1
"""Of the detections that would become pseudo-labels."""


def find_absent_classes(
    detections: Iterable[Instances], classes: range, label_score: float, confident_score: float
) -> list[int]:
    """Return the `classes` that never have enough detections over `confident_score`.

    Args:
        detections: Of one image after another. They are consumed only while some class is still absent.
        label_score: The score above which a detection would become a pseudo-label.
    """
    absent = list(classes)
    label_counts = np.zeros(classes.stop, int)
    confident_counts = np.zeros(classes.stop, int)
    for instances in detections:
        label_counts += np.bincount(instances.labels[instances.scores > label_score], minlength=classes.stop)
        confident_counts += np.bincount(
            instances.labels[instances.scores > confident_score], minlength=classes.stop
        )
        required_counts = np.maximum(_MIN_CONFIDENT_COUNT, _MIN_CONFIDENT_FRACTION * label_counts)
        absent = [label for label in absent if confident_counts[label] < required_counts[label]]
        if not absent:
            break
    return absent


def clamp_class_scores(detections: Instances, labels: list[int], max_score: float) -> Instances:
    """Return `detections` with the scores of the classes `labels` clamped to `max_score`."""
    clamped = np.where(
        np.isin(detections.labels, labels), detections.scores.clip(max=max_score), detections.scores
    )
    return replace(detections, scores=clamped)
