"""From scored boxes to proposals and detections: clipping, non-maximum suppression (NMS) and size limits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms, nms

from fsodkit.detector.boxes import ImageSize, clip_boxes, compute_sizes
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import (
    ORIENTED_NMS_IOU,
    apply_oriented_nms,
    compute_oriented_boxes,
    convert_to_polygons,
)

_MIN_SIDE_PX = 1
_MIN_PROBABILITY = 1e-3
_DUPLICATE_BOX_IOU = 0.7
"""Boxes this alike are one object, whatever their predicted angles. Those of touching neighbours at 45°,
eight times as long as they are wide, have an IoU of 0.65."""
_MAX_TRACED_ROW_COUNT = 1 << 24
"""Without a bound, the traced range of a sum of row counts overflows ONNX's 64-bit integers."""


def apply_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    image_indices: Tensor,
    *,
    image_sizes: list[ImageSize],
    class_count: int,
    iou_threshold: float,
) -> Instances[Tensor]:
    """Clip (N, 4) `boxes` to their images, apply NMS within each image and class, and drop sub-pixel boxes.

    Returns:
        The survivors, sorted by image and then by falling score.
    """
    boxes = clip_boxes(boxes, image_indices, image_sizes)
    kept = _apply_grouped_nms(boxes, scores, image_indices * class_count + labels, iou_threshold)
    kept = kept[(compute_sizes(boxes[kept]) >= _MIN_SIDE_PX).all(1)]
    kept = kept[image_indices[kept].argsort(stable=True)]
    return Instances.from_tensors(
        boxes[kept], scores=scores[kept], labels=labels[kept], image_indices=image_indices[kept]
    )


def apply_oriented_box_nms(
    candidates: Instances[Tensor], oriented_boxes: Tensor, class_count: int
) -> Instances[Tensor]:
    """Apply NMS by oriented box within each image and class, and drop sub-pixel boxes. It runs on the host.

    Args:
        oriented_boxes: (N, 5); NaN for a candidate that has only its box.

    Returns:
        The survivors with their oriented boxes as polygons, sorted by image and then by falling score.
    """
    if torch.compiler.is_exporting():  # ONNX has no oriented NMS, which is left to the graph's user.
        rows = _apply_grouped_nms(candidates.boxes, candidates.scores, candidates.labels, _DUPLICATE_BOX_IOU)
        rows = rows[(compute_sizes(candidates.boxes[rows]) >= _MIN_SIDE_PX).all(1)]
        return replace(candidates, oriented_boxes=oriented_boxes)[rows]
    on_host = candidates.to_numpy()
    predicted = oriented_boxes.cpu().numpy()
    shapes = np.where(np.isnan(predicted), compute_oriented_boxes(on_host), predicted)
    groups = on_host.image_indices * class_count + on_host.labels
    distinct = batched_nms(
        *map(torch.from_numpy, (on_host.boxes, on_host.scores, groups)), _DUPLICATE_BOX_IOU
    )
    kept = distinct.numpy()
    kept = kept[apply_oriented_nms(shapes[kept], on_host.scores[kept], groups[kept], ORIENTED_NMS_IOU)]
    kept = kept[(on_host.boxes[kept, 2:] - on_host.boxes[kept, :2] >= _MIN_SIDE_PX).all(1)]
    kept = kept[on_host.image_indices[kept].argsort(stable=True)]
    survivors = candidates[torch.from_numpy(kept).to(oriented_boxes.device)]
    return replace(survivors, polygons=convert_to_polygons(predicted[kept]))


def compute_odds_factor(source: float, target: float) -> float:
    """Return the factor with which `scale_odds` maps the score `source` to `target`."""
    source_odds, target_odds = (
        max(score, _MIN_PROBABILITY) / max(1 - score, _MIN_PROBABILITY) for score in (source, target)
    )
    return target_odds / source_odds


def scale_odds(scores: Tensor, factor: float) -> Tensor:
    """Return `scores`, from 0 to 1, with their odds multiplied by `factor`. They keep their order."""
    return scores if factor == 1 else factor * scores / (factor * scores + 1 - scores)


def merge_by_image(parts: Sequence[Instances[Tensor]]) -> Instances[Tensor]:
    """Return `parts`, each sorted by image, as one. Within an image they keep their order."""
    if len(parts) == 1:
        return parts[0]
    merged = Instances.concatenate(parts)
    return merged[merged.image_indices.argsort(stable=True)]


def _apply_grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Return the rows, by falling score, that NMS within `groups` keeps of clipped (N, 4) `boxes`."""
    if not torch.compiler.is_exporting():
        return batched_nms(boxes, scores, groups, iou_threshold)
    # `batched_nms` branches on N. Offset by group, the boxes of different groups cannot overlap.
    extent = functional.pad(boxes.flatten(), (0, 1)).amax(0) + 1
    kept = nms(boxes + groups[:, None] * extent, scores, iou_threshold)
    torch._check(kept.shape[0] <= _MAX_TRACED_ROW_COUNT)
    return kept
