"""Correcting the sizes of the dense head's boxes by the examples'.

A head that trains on its own boxes draws them all closer to one size, and that size drifts. Its oriented
boxes come out too wide, since it averages over their angle.
"""

import torch
from torch import Tensor, nn

from fsodkit.detector.boxes import compute_centres, compute_sizes
from fsodkit.detector.dense.peaks import Peaks

_MIN_COUNT = 5
_MAX_SLOPE = 1.3
_SHIFT_FRACTION = 0.3
"""Of the difference of the mean sizes, which a few examples estimate poorly."""


class SizeCalibration(nn.Module):
    """A correction for each of `class_count` classes. It is the identity until `fit`."""

    slopes: Tensor
    """(classes,) with `offsets`, a linear map of the logarithm of each side of a box."""
    offsets: Tensor
    width_factors: Tensor
    """(classes,) of the shorter side of an oriented box."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.ones(class_count))
        self.register_buffer("offsets", torch.zeros(class_count))
        self.register_buffer("width_factors", torch.ones(class_count))

    def fit(self, examples: Peaks, detections: Peaks) -> None:
        """Move the sizes of each class's `detections` towards its `examples`', if there are five of both.

        Their spread is widened, and their oriented boxes are narrowed, to at most the examples'.
        """
        for label in range(len(self.slopes)):
            drawn, detected = (part.select(part.labels == label) for part in (examples, detections))
            if min(len(drawn.boxes), len(detected.boxes)) < _MIN_COUNT:
                continue
            drawn_deviation, drawn_mean = torch.std_mean(_compute_log_sides(drawn.boxes).mean(1))
            deviation, mean = torch.std_mean(_compute_log_sides(detected.boxes).mean(1))
            slope = (drawn_deviation / deviation.clamp(min=1e-3)).clamp(1, _MAX_SLOPE)
            self.slopes[label] = slope
            self.offsets[label] = (1 - slope) * mean + _SHIFT_FRACTION * (drawn_mean - mean)
            width_factor = _compute_median_aspect(drawn) / _compute_median_aspect(detected)
            self.width_factors[label] = width_factor.clamp(max=1)

    def forward(self, peaks: Peaks) -> Peaks:
        """Return `peaks`, resized about their centres."""
        labels = peaks.labels[:, None]
        log_factors = (self.slopes[labels] - 1) * _compute_log_sides(peaks.boxes) + self.offsets[labels]
        centres = compute_centres(peaks.boxes)
        radii = compute_sizes(peaks.boxes) * log_factors.exp() / 2
        oriented_centres, sides, angles = peaks.oriented_boxes.split([2, 2, 1], 1)
        sides = sides * log_factors.mean(1, keepdim=True).exp()
        sides = torch.where(sides < sides.flip(1), sides * self.width_factors[labels], sides)
        return peaks._replace(
            boxes=torch.cat([centres - radii, centres + radii], 1),
            oriented_boxes=torch.cat([oriented_centres, sides, angles], 1),
        )


def _compute_log_sides(boxes: Tensor) -> Tensor:
    return compute_sizes(boxes).clamp(min=1).log()


def _compute_median_aspect(peaks: Peaks) -> Tensor:
    """Return the median ratio of the shorter side of an oriented box to the longer."""
    sides = peaks.oriented_boxes[:, 2:4]
    return (sides.amin(1) / sides.amax(1)).median()
