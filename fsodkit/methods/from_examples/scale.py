"""The scale at which the dense detector sees the scenes."""

import math
from collections.abc import Sequence

import numpy as np

from fsodkit.structures.boxes import Floats
from fsodkit.training.images import Shot, compute_class_medians

_MIN_WIDTH_PX = 14
_MAX_SCALE = 3
_MAX_DETAIL_FACTOR = 1.3
_SMALL_AREA_PX = 16e6
"""In model pixels. Searching this much takes a fraction of the training's time."""


def select_dense_scale(shots: Sequence[Shot], widths_px: Floats, object_px: float, area_px: float) -> float:
    """Return the model pixels per pixel of `shots`.

    The classes' sizes are centred on `object_px`, unless the narrowest class would be under 14 px wide. Boxes
    are more accurate at a larger size, so small imagery gets up to 1.3 times `object_px`.

    Args:
        widths_px: (N,) the shorter side of each shot's oriented box.
        area_px: Of all the scenes.
    """
    class_sizes = compute_class_medians(shots)
    class_widths = compute_class_medians(shots, widths_px)
    scale = object_px / np.sqrt(min(class_sizes) * max(class_sizes))
    width_scale = min(_MIN_WIDTH_PX / min(class_widths), 2 * scale)
    detail_scale = min(math.sqrt(_SMALL_AREA_PX / area_px), _MAX_DETAIL_FACTOR * scale)
    return round(float(min(max(scale, width_scale, detail_scale), _MAX_SCALE)), 4)
