"""Matching anchors and proposals to ground truth, and sampling the ones that enter a loss."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import box_iou

_MAX_PAIRS_PER_CHUNK = 4_000_000
"""160,000 anchors by 2,000 objects would take 1.3 GB at once."""


def match_boxes(
    boxes: Tensor, candidates: Tensor, quality: Callable[[Tensor, Tensor], Tensor] = box_iou
) -> tuple[Tensor, Tensor]:
    """Match each of (N, 4) `boxes` to the best of (M, 4) `candidates` under the (N, M) matrix `quality`.

    Returns:
        The (N,) best qualities and the (N,) indices of their candidates; zeros if there is no candidate.
    """
    if not len(candidates) or not len(boxes):
        return boxes.new_zeros(len(boxes)), boxes.new_zeros(len(boxes), dtype=torch.long)
    chunk_size = max(1, _MAX_PAIRS_PER_CHUNK // len(candidates))
    best = [quality(chunk, candidates).max(1) for chunk in boxes.split(chunk_size)]
    return torch.cat([chunk.values for chunk in best]), torch.cat([chunk.indices for chunk in best])


def subsample_labels(positive: Tensor, negative: Tensor, count: int, positive_fraction: float) -> Tensor:
    """Return a random mask of at most `count` entries along the last axis of two boolean masks.

    Up to `positive_fraction` of `count` are `positive`, and `negative` entries make up the rest.
    """

    def choose_entries(mask: Tensor, max_count: int | Tensor) -> Tensor:
        priorities = torch.rand(mask.shape, device=mask.device) - 2 * ~mask
        priorities, indices = priorities.topk(min(count, mask.shape[-1]))
        taken = (priorities >= 0) & (torch.arange(priorities.shape[-1], device=mask.device) < max_count)
        return torch.zeros_like(mask).scatter(-1, indices, taken)

    chosen = choose_entries(positive, int(count * positive_fraction))
    return chosen | choose_entries(negative, count - chosen.sum(-1, keepdim=True))
