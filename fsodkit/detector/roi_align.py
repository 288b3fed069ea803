"""RoIAlign over all levels and images in one call."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from fsodkit.detector.boxes import compute_sizes

OUTPUT_SIZE = 7


def multiscale_roi_align(
    levels: list[Tensor], strides: Sequence[int], boxes: Tensor, image_indices: Tensor, sampling_ratio: int
) -> Tensor:
    """Return (R, C, 7, 7) features of (R, 4) `boxes`, each from the level with one to two cells a sample.

    Each bin is a weighted sum of rows of the channels-last maps, which `embedding_bag` computes on all
    cores. torchvision's `roi_align` gives the same values, on one core and from channels-first maps.

    Args:
        levels: (B, C, H, W) feature maps, one for each of `strides`.
        image_indices: (R,) the image of each box.
        sampling_ratio: Samples along each side of a bin.
    """
    device = boxes.device
    sample_count = OUTPUT_SIZE * sampling_ratio
    sizes = compute_sizes(boxes)
    level_strides = torch.tensor(strides, device=device)
    level = (sizes.prod(1).sqrt()[:, None] >= sample_count * level_strides[1:]).sum(1)
    map_sizes = torch.tensor([(x.shape[3], x.shape[2]) for x in levels], device=device)
    cell_counts = map_sizes.prod(1)
    first_row = (cell_counts.cumsum(0) - cell_counts)[level] * len(levels[0]) + image_indices * cell_counts[
        level
    ]

    fractions = (torch.arange(sample_count, device=device) + 0.5) / sample_count
    positions = (boxes[:, :2, None] + sizes[:, :, None] * fractions) / level_strides[level, None, None] - 0.5
    last = map_sizes[level, :, None] - 1
    positions = positions.clamp(min=0).minimum(last)
    lower = positions.long()
    # (R, x or y, bin, the two neighbours of each sample)
    index = torch.stack([lower, (lower + 1).minimum(last)], 3).view(
        boxes.shape[0], 2, OUTPUT_SIZE, 2 * sampling_ratio
    )
    weight = torch.stack([1 - (positions - lower), positions - lower], 3).view(index.shape) / sampling_ratio

    row_starts = first_row[:, None, None] + index[:, 1] * map_sizes[level, 0, None, None]
    rows = row_starts[:, :, None, :, None] + index[:, 0, None, :, None, :]
    weights = weight[:, 1, :, None, :, None] * weight[:, 0, None, :, None, :]
    table = torch.cat([x.permute(0, 2, 3, 1).flatten(0, 2) for x in levels]).float()
    taps = 4 * sampling_ratio**2
    pooled = _sum_weighted_rows(table, rows.reshape(-1, taps), weights.reshape(-1, taps))
    return pooled.view(boxes.shape[0], OUTPUT_SIZE, OUTPUT_SIZE, table.shape[1]).permute(0, 3, 1, 2)


def _sum_weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return the (N, C) sums of the (N, K) `rows` of the (M, C) `table`, under (N, K) `weights`."""
    if torch.compiler.is_exporting():  # In ONNX, `embedding_bag` is a loop over the N sums.
        return reduce(torch.add, (table[rows[:, k]] * weights[:, k, None] for k in range(rows.shape[1])))
    return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
