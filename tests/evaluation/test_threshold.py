import numpy as np
import pytest

from fsodkit.evaluation.matching import compute_curve, compute_f1
from fsodkit.evaluation.threshold import select_threshold


def create_curve(true_scores, false_scores=(), missed_count=0):
    scores = np.array([*true_scores, *false_scores], float)
    order = np.argsort(-scores)
    return compute_curve(scores[order], order < len(true_scores), len(true_scores) + missed_count)


def test_f1_after_each_detection():
    assert compute_f1(create_curve([0.9, 0.5], [0.7])).tolist() == pytest.approx([0, 2 / 3, 1 / 2, 4 / 5])


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ([create_curve([0.9, 0.8], [0.2])], 0.65),
        ([create_curve([0.9, 0.47], [0.2])], 0.45),
        ([create_curve([0.9], [0.72])], 0.75),
        ([create_curve([0.9] * 99 + [0.4])], 0.65),
        ([create_curve([0.9] * 99), create_curve([0.42])], 0.4),
        ([create_curve([], missed_count=3)], 0.65),
    ],
    ids=["suitable", "lowered", "raised", "negligible gain", "rare class", "no detection"],
)
def test_the_threshold_moves_as_little_as_gives_the_best_mean_f1(curves, expected):
    assert select_threshold(curves, 0.65) == expected
