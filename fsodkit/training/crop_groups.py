"""Several crop sizes, so that a few large objects do not make every sample large."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.schedule import compute_required_crop_sizes

_SIZE_RATIO = 1.5
"""Approximately, between consecutive crop sizes."""
_MIN_PROBABILITY = 1e-9
"""Anything less is a rounding error."""


class CropGroup(NamedTuple):
    """What one forward pass draws from. Its samples share a size, so none is padded."""

    crop_size: int
    probability: float
    samplers: Sequence[BalancedSampler]


def list_crop_sizes(min_size: int, max_size: int) -> list[int]:
    """Return multiples of 32 px in about geometric progression from `min_size` to `max_size`."""
    if min_size >= max_size:
        return [max_size]
    count = 1 + max(1, round(math.log(max_size / min_size, _SIZE_RATIO)))
    return [32 * round(size / 32) for size in np.geomspace(min_size, max_size, count)]


class CropGroups:
    """Divides the passes among increasing `crop_sizes`. An object is drawn at one that holds it, if any does.

    Over all passes, each object is drawn as often as its sampler alone would draw it: a group takes the same
    range of size quantiles from every sampler.
    """

    def __init__(self, samplers: Sequence[BalancedSampler], crop_sizes: Sequence[int]) -> None:
        required = [compute_required_crop_sizes(sampler.boxes) for sampler in samplers]
        quantiles = [
            1 - max(sampler.weights[x > size].sum() for sampler, x in zip(samplers, required, strict=True))
            for size in crop_sizes[:-1]
        ]
        self.groups = [
            CropGroup(size, high - low, [_select_quantiles(sampler, low, high) for sampler in samplers])
            for size, (low, high) in zip(crop_sizes, pairwise([0, *quantiles, 1]), strict=True)
            if high - low > _MIN_PROBABILITY
        ]

    @property
    def mean_size(self) -> float:
        """The side, in pixels, of a crop with the mean area."""
        return math.sqrt(sum(group.probability * group.crop_size**2 for group in self.groups))

    def draw(self, rng: Generator) -> CropGroup:
        """Return the group of one pass."""
        return self.groups[rng.choice(len(self.groups), p=[group.probability for group in self.groups])]


def _select_quantiles(sampler: BalancedSampler, low: float, high: float) -> BalancedSampler:
    """Return `sampler` restricted to its draws between the quantiles `low` and `high` of object size."""
    order = compute_required_crop_sizes(sampler.boxes).argsort(kind="stable")
    weights = np.diff(sampler.weights[order].cumsum().clip(low, high), prepend=low)
    return sampler.replace_weights(weights[order.argsort()])
