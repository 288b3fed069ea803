"""Faster convolutions for a CPU that works in fp32, where arithmetic is the limit and not memory.

A 3 × 3 convolution is Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016): 36 products for 16 outputs instead
of 144. A 1 × 1 convolution that trains is a matrix product, whose gradients torch computes faster.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MIN_CHANNELS = 96
_MIN_PIXELS = 500
"""With fewer, the transforms cost more than they save."""
_BAND_VALUES = 1 << 19
"""Of the input, transformed at once. Their tiles then stay in the cache."""


def _build_transforms() -> list[Tensor]:
    """For a patch, a kernel and the result: evaluation at 0, ±1, ±2 and infinity, and interpolation."""
    powers = torch.vander(torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64), 6, increasing=True)
    full, kernel, result = (torch.cat([powers[:, :n], torch.eye(n)[-1:]]) for n in (6, 3, 4))
    one_dimensional = full.inverse().T.contiguous(), kernel, result.T.contiguous()
    return [torch.kron(side, side).float() for side in one_dimensional]


_PATCH, _KERNEL, _RESULT = _build_transforms()


def _pad_to_tiles(x: Tensor, border: int) -> Tensor:
    """Channels last, filled out to whole tiles of 4 × 4, with a border of zeros."""
    below, right = (-side % 4 + border for side in x.shape[2:])
    return functional.pad(x.permute(0, 2, 3, 1), (0, 0, border, right, border, below))


def _transform_tiles(band: Tensor, side: int, transform: Tensor) -> Tensor:
    """(36, tiles, C): the transform of each square of `side` px, taken every 4 px."""
    squares = band.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ squares.reshape(side**2, -1)).view(36, -1, band.shape[3])


def _iterate_bands(x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with the transformed patches that its convolution reads."""
    padded = _pad_to_tiles(x, 1)
    rows = 4 * (1 + _BAND_VALUES // (4 * x[:, :, 0].numel()))
    for top in range(0, x.shape[2], rows):
        yield slice(top, top + rows), _transform_tiles(padded[:, top : top + rows + 2], 6, _PATCH)


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    count, _, height, width = x.shape
    outputs = len(weight)
    kernels = (_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, -1).mT
    y = x.new_empty(count, height + -height % 4, width + -width % 4, outputs)
    for rows, patches in _iterate_bands(x):
        squares = y[:, rows].unfold(1, 4, 4).unfold(2, 4, 4).permute(4, 5, 0, 1, 2, 3)
        squares.copy_((_RESULT @ (patches @ kernels).flatten(1)).view(squares.shape))
    return y[:, :height, :width].permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = _convolve(x, weight)
        return y.clone() if bias is None else y + bias[:, None, None]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (dy,) = gradients
        dx = _convolve(dy, weight.flip(2, 3).transpose(0, 1)) if ctx.needs_input_grad[0] else None
        dw = None
        if ctx.needs_input_grad[1]:
            padded = _pad_to_tiles(dy, 0)
            kernels = weight.new_zeros(36, *weight.shape[:2])
            for rows, patches in _iterate_bands(x):
                kernels.baddbmm_(_transform_tiles(padded[:, rows], 4, _RESULT.T).mT, patches)
            dw = (_KERNEL.T @ kernels.flatten(1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return dx, dw, dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


class FastConvolutions(TorchFunctionMode):
    """In this mode, the convolution layers of any network use the kernels above where those are faster."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # As layers call it: the input, weight and bias, then the stride, padding, dilation and groups.
        if func is torch.conv2d and args[3:4] == args[5:6] == ((1, 1),) and args[6:] == (1,):
            x, weight, bias, _, padding = args[:5]
            large = min(weight.shape[:2]) >= _MIN_CHANNELS and x[:, 0].numel() >= _MIN_PIXELS
            if large and (weight.shape[2:], padding) == ((3, 3), (1, 1)):
                return _Winograd.apply(x, weight, bias)
            if x.requires_grad and (weight.shape[2:], padding) == ((1, 1), (0, 0)):
                return functional.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        return func(*args, **kwargs or {})
