"""Estimating totals from checked plots: Murthy's estimator, applied to the detector's errors."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax, stdtrit

from fsodkit.structures.boxes import Floats

CONFIDENCE = 0.95
MIN_PLOTS = 2
_QUADRATURE_POINTS = 512
_MIN_REMAINING_PROBABILITY = 1e-9
_PRIOR_DETECTIONS = 3
"""The size of a plot with no error that is added to the fit of each ratio."""
_PRIOR_ERRORS = 3
"""Errors of one object that are added to the variance, so that a sample with no error has an interval."""
_EXCESS_KURTOSIS = 3
"""Assumed of the weighted residuals: errors come in clusters, so a few plots hold most of the variance."""
_AREA_FRACTION = 0.3
"""A zone has at least this part of the variance that is in proportion to its area."""


class Estimate(NamedTuple):
    """Totals and the limits of their 95% intervals, in arrays of one shape."""

    total: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True)
class SampleWeights:
    """Murthy's weights for n plots that were drawn one by one, without replacement."""

    probabilities: Floats
    """(n,) of each plot being drawn first."""
    weights: Floats
    """(n,) at least 1. The weighted sum of any value of the plots is unbiased for its total."""
    variance_matrix: Floats
    """(n, n) the quadratic form of those values that is unbiased for the variance of that sum."""

    @classmethod
    def from_probabilities(cls, probabilities: Floats, frame_size: int) -> Self:
        """Return the weights of plots with these (n,) first-draw `probabilities`, out of `frame_size`.

        The draw is a race of exponential clocks. Given the time t at which the first undrawn plot arrives,
        a plot's weight is 1 / (1 - exp(-p t)). Murthy's weight is the mean of that, given the sample.
        """
        count = len(probabilities)
        if count >= frame_size:
            return cls(probabilities, np.ones(count), np.zeros((count, count)))
        remaining = max(1 - probabilities.sum(), _MIN_REMAINING_PROBABILITY)
        times = np.geomspace(1e-6 if count < 20 else 1, 20 * count / remaining, _QUADRATURE_POINTS)
        inclusion = -np.expm1(-np.outer(probabilities, times))
        posterior = softmax(np.log(inclusion).sum(0) - remaining * times + np.log(times))
        weights = (1 / inclusion) @ posterior
        deviations = 1 / inclusion - weights[:, None]
        covariance = (deviations * posterior) @ deviations.T
        variance_matrix = np.diag(covariance @ probabilities / probabilities) - covariance
        return cls(probabilities, weights, variance_matrix)

    def compute_variance(self, values: Floats) -> Floats:
        """Return the (...) variance of the weighted sum of the (n, ...) `values`."""
        return (values * np.tensordot(self.variance_matrix, values, 1)).sum(0).clip(0)


def estimate_totals(
    sample: SampleWeights,
    objects: Floats,
    detections: Floats,
    detection_totals: Floats,
    unchecked_areas: Floats,
) -> Estimate:
    """Estimate the number of objects of C classes in Z zones, of which the first is the whole study area.

    The detections outside the plots are scaled by a ratio of objects to detections, and the plots' residuals
    correct that. Each plot's residual is taken with the ratio of the other plots, so it is not fitted away.

    Args:
        objects: (n, Z, C) checked objects in each plot.
        detections: (n, Z, C) detections in each plot.
        detection_totals: (Z, C) detections in all.
        unchecked_areas: (Z,) the area outside the plots, in any unit.
    """
    observed = objects.sum(0)
    excess_weights = sample.weights - 1
    if not unchecked_areas[0] or not excess_weights.any():
        return Estimate(observed, observed, observed)
    ratios = _fit_ratios(objects[:, 0], detections[:, 0], excess_weights)
    residuals = objects - ratios[:, None] * detections
    unchecked = detection_totals - detections.sum(0)
    predicted = ratios.mean(0) * unchecked
    remainder = (predicted + np.tensordot(excess_weights, residuals, 1)).clip(0)

    typical_weight = excess_weights.mean()
    variance = sample.compute_variance(residuals)
    variance[0] += _PRIOR_ERRORS * typical_weight * (typical_weight + 1)
    # Few plots lie in a zone, or none, so its own residuals can understate its variance.
    area_fractions = unchecked_areas[:, None] / unchecked_areas[0]
    fractions = np.maximum(unchecked / unchecked[0].clip(1), _AREA_FRACTION * area_fractions)
    variance = np.maximum(variance, variance[0] * fractions)
    # Satterthwaite's degrees of freedom, which are n - 1 for normal residuals.
    plot_count = len(objects)
    degrees_of_freedom = max(1, 2 / (2 / (plot_count - 1) + _EXCESS_KURTOSIS / plot_count))
    margin = stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance)
    # The variance of a count grows with the count, as in Wilson's interval, so the upper margin is wider.
    shift = margin**2 / (2 * np.maximum(remainder, margin).clip(1e-9))
    limits = np.stack([remainder, remainder - margin, remainder + shift + np.hypot(margin, shift)]).clip(0)
    return Estimate(*observed + limits * (unchecked_areas > 0)[:, None])


def _fit_ratios(objects: Floats, detections: Floats, excess_weights: Floats) -> Floats:
    """Return the (n, C) objects per detection, by weighted least squares on the other n - 1 plots."""
    weights = (excess_weights * (excess_weights + 1))[:, None]
    prior = _PRIOR_DETECTIONS**2 * np.median(weights) + 1e-12
    products = weights * detections * objects
    squares = weights * detections**2
    return (products.sum(0) - products + prior) / (squares.sum(0) - squares + prior)
