"""From the dense head's output to one detection for each object."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from fsodkit.detector.boxes import ImageSize, compute_centres
from fsodkit.detector.dense.head import OUTPUT_PX, DenseOutput, compute_cell_centres
from fsodkit.detector.oriented_box_coder import decode_oriented_boxes
from fsodkit.detector.tracing import can_skip_rows, split_rows

_MIN_HEAT = 0.02
_MAX_PEAKS_PER_CELL = 0.03
_VOTE_IOU = 0.5
_FULL_VOTE = 6
"""The summed heat of the agreeing cells around a well-formed peak, as a multiple of the peak's own."""
_DUPLICATE_RADIUS = 1.1
_PAIRS_PER_CHUNK = 1_000_000


class Peaks(NamedTuple):
    """N detections in one image, by falling score before the suppression of duplicates."""

    boxes: Tensor
    """(N, 4)."""
    oriented_boxes: Tensor
    """(N, 5)."""
    scores: Tensor
    labels: Tensor

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Return the rows of one or more `parts`, in order."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, rows: Tensor) -> Self:
        """Return the `rows`, given as indices or as a mask."""
        return type(self)(*(column[rows] for column in self))


def compute_box_coordinates(points: Tensor, oriented_boxes: Tensor) -> Tensor:
    """Return the (..., 2) offsets of `points` along the axes of (..., 5) `oriented_boxes`. They broadcast."""
    x, y = (points - oriented_boxes[..., :2]).unbind(-1)
    angle = oriented_boxes[..., 4].deg2rad()
    return torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


def compute_radii(points: Tensor, oriented_boxes: Tensor) -> Tensor:
    """Return the (P, N) distances of (P, 2) `points` from N boxes' centres: 1 on the inscribed ellipse."""
    return (2 * compute_box_coordinates(points[:, None], oriented_boxes) / oriented_boxes[:, 2:4]).norm(dim=2)


def find_peaks(output: DenseOutput, image_index: int, image_size: ImageSize) -> Peaks:
    """Return the local maxima of one image's heatmap, each averaged with the agreeing cells around it."""
    heat, labels = output.logits[image_index].sigmoid().max(2)
    height, width = heat.shape
    centres = compute_cell_centres(height, width, heat.device)
    heat = heat * (centres - OUTPUT_PX / 2 < centres.new_tensor(image_size[::-1])).all(2)
    peak_heat = (heat * (heat == functional.max_pool2d(heat[None], 3, 1, 1)[0])).flatten()
    values, cells = peak_heat.topk(max(1, round(_MAX_PEAKS_PER_CELL * len(peak_heat))))
    cells = cells[values > _MIN_HEAT]

    if can_skip_rows(cells):
        return Peaks(heat.new_zeros(0, 4), heat.new_zeros(0, 5), heat.new_zeros(0), cells)

    steps = torch.arange(-1, 2, device=heat.device)
    rows = cells[:, None] // width + steps.repeat_interleave(3)
    columns = cells[:, None] % width + steps.repeat(3)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    neighbours = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    neighbour_boxes = output.decode_boxes((torch.full_like(rows, image_index), *neighbours))
    agrees = is_inside & (box_iou(neighbour_boxes[:, 4:5], neighbour_boxes)[:, 0] > _VOTE_IOU)
    votes = heat[neighbours] * agrees
    weights = functional.normalize(votes**2, p=1)[..., None]
    boxes = (weights * neighbour_boxes).sum(1)
    deltas = (weights * output.oriented_deltas[image_index][neighbours]).sum(1)
    mass = votes.sum(1) / _FULL_VOTE
    scores = (peak_heat[cells] * mass).sqrt().clamp(max=1)
    order = scores.argsort(descending=True, stable=True)
    boxes = boxes[order]
    oriented_boxes = decode_oriented_boxes(deltas[order], boxes)
    scores = scores[order] * _compute_duplicate_decay(boxes, oriented_boxes)
    return Peaks(boxes, oriented_boxes, scores, labels.flatten()[cells[order]])


def _compute_duplicate_decay(boxes: Tensor, oriented_boxes: Tensor) -> Tensor:
    """Return an (N,) factor that falls to 0 as a detection's centre nears that of an earlier one.

    Distances are relative to the oriented boxes, so slanted neighbours, whose boxes overlap, are unaffected.
    """
    centres = compute_centres(boxes)
    indices = torch.arange(boxes.shape[0], device=boxes.device)
    factors = []
    for rows in split_rows(indices, 1 + _PAIRS_PER_CHUNK // (1 + boxes.shape[0])):
        radii = compute_radii(centres[rows], oriented_boxes).minimum(
            compute_radii(centres, oriented_boxes[rows]).T
        )
        nearest = radii.masked_fill(indices >= rows[:, None], torch.inf).amin(1)
        factors.append((nearest / _DUPLICATE_RADIUS).clamp(max=1) ** 2)
    return torch.cat(factors)
