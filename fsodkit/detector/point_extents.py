"""The boxes of objects that are marked with points, from the segmenter's candidate masks.

A point may mean a part, the object or a group. The objects of a class have similar sizes, so the size that
explains the most points is estimated first, and each point then takes its best mask near that size.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from fsodkit.detector.segmenter import ImageSource, Segmenter
from fsodkit.structures.boxes import (
    OUTWARD,
    Floats,
    Ints,
    compute_areas,
    compute_centres,
    compute_iou,
    compute_sizes,
)

_PROBE_SIZES_PX = (12, 24, 48, 96, 192)
_MAX_PROBED_POINTS = 16
_SIZE_FACTORS = (1, 1.7, 3)
"""The scales at which every point is segmented, as multiples of its class's size."""
_MASK_CELL_COUNT = 96
_REACH_RANGE = (0.12, 0.78)
"""From a point to its mask's farthest side, over `object_px`. Less is too coarse; more may be cut off."""
_SIZE_SIGMA = 0.55
"""The expected spread of the natural logarithm of a class's sizes."""
_OFFSET_SIGMA = 0.17
"""The expected distance from a point to its object's centre, as a fraction of the object's box."""
_STABILITY_LOGIT = 1
_MIN_AGREEMENT = 0.05
_MIN_RELATIVE_SCORE = 0.005
"""A mask fails below this fraction of the median score of its class."""


@dataclass(frozen=True)
class PointPrompts:
    """N points on objects of one class."""

    points: Floats
    """(N, 2) x and y in pixels."""
    image_indices: Ints
    """(N,)."""
    pixel_sizes: Floats
    """(N,) the ground size of a pixel in each point's image, relative to a typical image."""

    def __getitem__(self, rows: Ints) -> Self:
        return type(self)(self.points[rows], self.image_indices[rows], self.pixel_sizes[rows])


def estimate_boxes(
    segmenter: Segmenter, images: ImageSource, prompts: PointPrompts, drawn_sizes: Floats
) -> tuple[Floats, Floats]:
    """Return an (N, 4) box for each of `prompts`, NaN where no mask is usable, and its (N,) quality, 0 to 1.

    `drawn_sizes` are the (D,) square roots of the areas of the class's box examples, in the pixels of a
    typical image. If there are any, they set the class's size.
    """
    point_count = len(prompts.points)
    if len(drawn_sizes):
        class_size = float(np.median(drawn_sizes))
    else:
        probed_rows = np.linspace(0, point_count - 1, min(point_count, _MAX_PROBED_POINTS)).astype(int)
        class_size = _estimate_class_size(segmenter, images, prompts[probed_rows])
    if np.isnan(class_size):
        return np.full((point_count, 4), np.nan), np.zeros(point_count)
    boxes, qualities = _list_candidates(segmenter, images, prompts, class_size * np.array(_SIZE_FACTORS))
    scores = qualities * _compare_sizes(_measure_sizes(boxes, prompts), class_size)
    best = np.arange(point_count), scores.argmax(1)
    is_usable = scores[best] > _MIN_RELATIVE_SCORE * np.median(scores[best])
    return np.where(is_usable[:, None], boxes[best], np.nan), qualities[best] * is_usable


def _estimate_class_size(segmenter: Segmenter, images: ImageSource, prompts: PointPrompts) -> float:
    """Return the candidate size near which the points have the best masks; NaN if none has a usable mask."""
    boxes, qualities = _list_candidates(segmenter, images, prompts, np.array(_PROBE_SIZES_PX))
    sizes = _measure_sizes(boxes, prompts)
    candidate_sizes = sizes[qualities > 0]
    scores = qualities * _compare_sizes(sizes, candidate_sizes[:, None, None])
    return float(candidate_sizes[scores.max(2).sum(1).argmax()]) if len(candidate_sizes) else np.nan


def _measure_sizes(boxes: Floats, prompts: PointPrompts) -> Floats:
    return np.sqrt(compute_areas(boxes)) * prompts.pixel_sizes[:, None]


def _compare_sizes(sizes: Floats, class_size: float | Floats) -> Floats:
    return np.exp(-0.5 * (np.log(sizes / class_size) / _SIZE_SIGMA) ** 2)


def _list_candidates(
    segmenter: Segmenter, images: ImageSource, prompts: PointPrompts, object_sizes: Floats
) -> tuple[Floats, Floats]:
    """Return the (N, K, 4) boxes of each point's masks at all `object_sizes`, and their (N, K) qualities.

    A good mask is confident, stable, centred on its point, and repeated at another scale.
    """
    parts = [_segment_at_scale(segmenter, images, prompts, size) for size in object_sizes]
    boxes, qualities = (np.hstack(columns) for columns in zip(*parts, strict=True))
    scale_indices = np.repeat(np.arange(len(parts)), boxes.shape[1] // len(parts))
    is_comparable = (scale_indices[:, None] != scale_indices) & (qualities[:, None] > 0)
    agreements = (compute_iou(boxes[:, :, None], boxes[:, None]) * is_comparable).max(2)
    offsets = (compute_centres(boxes) - prompts.points[:, None]) / compute_sizes(boxes)
    centredness = np.exp(-0.5 * ((offsets / _OFFSET_SIGMA) ** 2).sum(2))
    return boxes, qualities * agreements.clip(_MIN_AGREEMENT) * centredness


def _segment_at_scale(
    segmenter: Segmenter, images: ImageSource, prompts: PointPrompts, object_size: float
) -> tuple[Floats, Floats]:
    """Return the (N, 3, 4) boxes of each point's masks, and their (N, 3) confidences; 0 if unusable."""
    object_px = object_size / prompts.pixel_sizes
    boxes = np.empty((len(object_px), 3, 4))
    confidences = np.empty((len(object_px), 3))
    for masks in segmenter.segment_points(images, prompts.points, prompts.image_indices, object_px):
        for (row, candidate), predicted_iou in np.ndenumerate(masks.predicted_iou):
            index = masks.prompt_indices[row]
            box, stability = _measure_mask(
                masks.logits[row, candidate], masks.windows[row], prompts.points[index]
            )
            boxes[index, candidate] = box
            confidences[index, candidate] = stability * np.clip(predicted_iou, 0, 1)
    reaches = ((boxes - np.tile(prompts.points, 2)[:, None]) * OUTWARD).max(2) / object_px[:, None]
    return boxes, confidences * (reaches > _REACH_RANGE[0]) * (reaches < _REACH_RANGE[1])


def _measure_mask(logits: NDArray[np.float32], window: Floats, point: Floats) -> tuple[Floats, float]:
    """Return the box of the mask's region that holds `point`, and its stability, 0 if there is none.

    Stability is the IoU between the region at a higher threshold and the whole mask at a lower one.
    """
    resampled = np.asarray(Image.fromarray(logits).resize((_MASK_CELL_COUNT,) * 2, Image.Resampling.BILINEAR))
    cell_px = compute_sizes(window) / _MASK_CELL_COUNT
    x, y = ((point - window[:2]) / cell_px).astype(int).clip(0, _MASK_CELL_COUNT - 1)
    regions, _ = ndimage.label(resampled > 0)
    if not regions[y, x]:
        return window, 0
    rows, columns = np.nonzero(regions == regions[y, x])
    corners = np.array([(columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1)])
    stability = (resampled[rows, columns] > _STABILITY_LOGIT).sum() / (resampled > -_STABILITY_LOGIT).sum()
    return (corners * cell_px + window[:2]).ravel(), stability
