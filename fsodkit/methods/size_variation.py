"""An addition to ST-FSOD: matching the shots' augmentation to the variation of object size in the data.

A few shots cannot show how much a class varies in size. Where scenes differ in resolution, every class does,
so the base classes can.
"""

from collections.abc import Sequence

import numpy as np

from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.boxes import compute_areas
from fsodkit.training.images import LabelledImage
from fsodkit.training.samplers import BalancedSampler

_SIZE_RATIOS = 3, 8
"""The values of `measure_size_ratio` between which the settings change."""
_MAX_FACTORS = 0.7, 1.5
"""Of the smallest and of the largest scale. An object that is reduced further has too few pixels."""
_MAX_OVERLAY = 0.7


def measure_size_ratio(images: Sequence[LabelledImage], base_class_count: int) -> float:
    """Return the median, over the base classes, of the 95th percentile of object size divided by the 5th.

    Each of `images` has the same weight. With no base object, it is 1.
    """
    ratios = []
    for label in range(base_class_count):
        if objects := BalancedSampler.from_classes(images, range(label, label + 1), 0):
            areas = compute_areas(objects.boxes)
            small, large = np.percentile(areas, [5, 95], method="inverted_cdf", weights=objects.weights)
            ratios.append(float(np.sqrt(large / small)))
    return float(np.median(ratios or [1]))


def adapt_to_size_ratio(settings: FinetuneSettings, size_ratio: float) -> FinetuneSettings:
    """Return `settings` with the `zoom` and any unset `overlay` for sizes that vary by `size_ratio`."""
    zoom, overlay = settings.zoom, settings.overlay
    if settings.adapt_zoom:
        low, high = (float(np.interp(size_ratio, _SIZE_RATIOS, (1, factor))) for factor in _MAX_FACTORS)
        zoom = low * zoom[0], high * zoom[1]
    if overlay is None:
        overlay = float(np.interp(size_ratio, _SIZE_RATIOS, (0, _MAX_OVERLAY)))
    return settings.model_copy(update={"zoom": zoom, "overlay": overlay})
