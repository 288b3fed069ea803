"""A linear discriminant between a few examples and unlabelled background."""

import torch
from torch import Tensor

_SHRINKAGE = 4.0
_MIN_MARGIN_STDS = 3.0
"""A similarity of 0 is at least this many standard deviations below the examples."""
_HELD_OUT_FRACTION = 0.6
"""About what an unseen object scores, as a fraction of a single example's score against itself."""


def fit_discriminant(examples: Tensor, covariance: Tensor) -> Tensor:
    """Return (D + 1,) weights and a bias that score a feature's similarity to `examples`.

    A typical held-out example scores 1. The mean background scores 0 if the examples are well separated
    from it, and more if they are not, as when they are varied or the background is full of such objects.

    Args:
        examples: (N, D) features, less the background's mean.
        covariance: (D, D), of the background's features.
    """
    ridge = _SHRINKAGE * covariance.diagonal().mean().clamp(min=1e-9) * torch.eye(len(covariance))
    directions = torch.linalg.solve(covariance + ridge, examples.T).T
    pair_scores = examples @ directions.T
    if len(examples) > 1:
        held_out_scores = (pair_scores.sum(1) - pair_scores.diagonal()) / (len(examples) - 1)
    else:
        held_out_scores = _HELD_OUT_FRACTION * pair_scores[0]
    typical_score = held_out_scores.median()
    direction = directions.mean(0)
    # A few examples understate their standard deviation, which is at least about the background's.
    std = held_out_scores.std(correction=0).maximum((direction @ covariance @ direction).sqrt())
    unit = typical_score.maximum(_MIN_MARGIN_STDS * std).clamp(min=1e-9)
    return torch.cat([direction, (unit - typical_score)[None]]) / unit
