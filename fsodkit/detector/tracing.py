"""Control flow that `torch.export` cannot trace, because it depends on a number of rows.

A detector's `forward` is exported as it is, for one image. There, the number of boxes is symbolic: write
`boxes.shape[0]`, not `len(boxes)`, and branch or loop on it only through these functions.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_PADDING_ROWS = 2
"""Convolutions branch on whether the batch size is 0 or 1, which this many rows of zeros rule out."""


def split_rows(tensor: Tensor, chunk_size: int) -> Sequence[Tensor]:
    """Return `tensor` in chunks of `chunk_size` rows, to bound memory. An exported graph has one chunk."""
    return (tensor,) if torch.compiler.is_exporting() else tensor.split(chunk_size)


def map_chunks(function: Callable[..., Tensor], *columns: Tensor, chunk_size: int) -> Tensor:
    """Return `function(*columns)`, computed `chunk_size` rows at a time to bound memory.

    `function` may be a network, and must accept rows of zeros. An exported graph has one chunk.
    """
    if not torch.compiler.is_exporting():
        chunks = zip(*(column.split(chunk_size) for column in columns), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks])
    padded = (torch.cat([column.new_zeros(_PADDING_ROWS, *column.shape[1:]), column]) for column in columns)
    return function(*padded)[_PADDING_ROWS:]


def can_skip_rows(tensor: Tensor) -> bool:
    """Return whether `tensor` has no rows. An exported graph skips nothing, and computes on empty tensors."""
    return not torch.compiler.is_exporting() and not len(tensor)
