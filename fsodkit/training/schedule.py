"""How long to train, on what size of crop, and at what learning rate."""

import math

import numpy as np

from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.boxes import Floats, compute_sizes
from fsodkit.structures.instances import Instances
lazy from fsodkit.runtime.device import Runtime

REFERENCE_CROP_PX = 384
MIN_CROP_PX = 256
_MAX_CROP_PX = 768


def compute_required_crop_sizes(boxes: Floats) -> Floats:
    """Return the side, in pixels, of a crop that holds each of the (..., 4) `boxes` with a margin."""
    return 1.2 * compute_sizes(boxes).max(-1)


def select_crop_size(
    settings: TrainingSettings, instances: Instances, min_size: int, weights: Floats | None = None
) -> int:
    """Return `settings.crop`, or else a side in pixels that holds nearly all of `instances` whole.

    Args:
        weights: (N,) how often each of `instances` is drawn. The crop then holds 97% of the draws. Without
            them it holds 95% of `instances`, which may be so few that one outlier is over 3%.
    """
    if settings.crop:
        return settings.crop
    sizes = compute_required_crop_sizes(instances.boxes)
    if weights is None:
        size = np.percentile(sizes, 95)
    else:
        size = np.percentile(sizes, 97, method="inverted_cdf", weights=weights)
    return int(np.clip(math.ceil(size / 32) * 32, min_size, _MAX_CROP_PX))


def compute_step_count(
    settings: TrainingSettings,
    runtime: Runtime,
    crop_size: float,
    sample_count: float,
    max_sample_count: float,
) -> int:
    """Return `settings.steps`, or else the steps for `sample_count` samples, within the device's budget.

    `max_sample_count` is the budget of a CPU with bf16, in 384 px crops. It is a count, not a time, so that
    the same command gives the same model however busy the machine is.
    """
    if settings.steps:
        return settings.steps
    budget = max_sample_count * runtime.work_budget * (REFERENCE_CROP_PX / crop_size) ** 2
    return math.ceil(min(sample_count, budget) / settings.batch)


def compute_learning_rate(settings: TrainingSettings, step: int, step_count: int) -> float:
    """Return the learning rate at `step`, counted from 0, of a run of `step_count` steps."""
    rate = settings.learning_rate * (settings.batch / 16) ** (1 if settings.optimiser == "sgd" else 0.5)
    progress = step / step_count
    if progress < settings.warmup:
        rate *= 0.1 + 0.9 * progress / settings.warmup
    if settings.decay_at is None:
        return rate * (1 + math.cos(math.pi * progress)) / 2
    return rate * 0.1 ** sum(progress >= milestone for milestone in settings.decay_at)
