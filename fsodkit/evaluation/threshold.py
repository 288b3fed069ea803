"""Choosing one score threshold for several classes, from their precision-recall curves."""

from collections.abc import Iterable

import numpy as np

from fsodkit.evaluation.matching import PrecisionRecallCurve, compute_f1

_THRESHOLDS = np.arange(6, 17) / 20
_F1_TOLERANCE = 0.02
"""A smaller difference in F1 is taken for sampling error."""


def select_threshold(curves: Iterable[PrecisionRecallCurve], default: float) -> float:
    """Return the threshold from 0.3 to 0.8 that is nearest `default` and has about the best mean F1."""
    thresholds = np.append(default, _THRESHOLDS)
    mean_f1 = np.mean(
        [compute_f1(curve)[(curve.scores >= thresholds[:, None]).sum(1)] for curve in curves], 0
    )
    candidates = thresholds[mean_f1 >= mean_f1.max() - _F1_TOLERANCE]
    return float(candidates[np.abs(candidates - default).argmin()])
