"""Faster training of wide depthwise convolutions, such as ConvNeXt's, on a CPU that works in bf16.

torch has no fast kernel for their weights' gradient, which then takes a third of a training step. That
gradient is itself a depthwise convolution, of the input by the output's gradient, and those are fast.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _convolve(x: Tensor, kernels: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return torch.conv2d(x, kernels, bias, padding=padding, groups=len(kernels))


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (dy,) = gradients
        padding = weight.shape[2] // 2
        size = x.shape[2:]
        dx = _convolve(dy, weight.flip(2, 3), None, padding) if ctx.needs_input_grad[0] else None
        # The whole batch as the channels of one image, channels last.
        joined = x.permute(2, 3, 0, 1).reshape(1, *size, -1).permute(0, 3, 1, 2)
        dw = _convolve(joined, dy.reshape(-1, 1, *size), None, padding).reshape(-1, *weight.shape).sum(0)
        return dx, dw, dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


class FastDepthwise(TorchFunctionMode):
    """In this mode and under autocast, the trainable depthwise layers of any network use that kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # As layers call it: the input, weight and bias, then the stride, padding, dilation and groups.
        if func is torch.conv2d and args[3:4] == args[5:6] == ((1, 1),) and torch.is_grad_enabled():
            x, weight, bias, _, padding = args[:5]
            side = weight.shape[2]
            wide = side > 3 and side % 2 and weight.shape == (x.shape[1], 1, side, side)
            if wide and padding == (side // 2,) * 2 and weight.requires_grad:
                return _Depthwise.apply(*(t if t is None else t.bfloat16() for t in (x, weight, bias)))
        return func(*args, **kwargs or {})
