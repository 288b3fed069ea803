"""The bf16 kernel for depthwise layers against torch's own in fp32."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fsodkit.runtime.device import Runtime

BF16 = Runtime(torch.device("cpu"), bf16=True)


def get_backward_name(layer, x):
    """The name of the layer's backward step, once its output and every gradient are found right."""
    with BF16.autocast():
        fast = layer(x.requires_grad_())
    plain, inputs = layer(x), [x, *layer.parameters()]
    seed = torch.randn_like(plain)
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, seed.to(y.dtype))) for y in (fast, plain))
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got.float(), expected, atol=0.02 * expected.abs().max().item(), rtol=0)
    return fast.grad_fn.name()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 21), st.integers(1, 21), st.booleans(), st.sampled_from([5, 7]))
def test_wide_depthwise_layers_on_any_size(count, height, width, bias, kernel):
    torch.manual_seed(0)
    layer = nn.Conv2d(24, 24, kernel, padding=kernel // 2, groups=24, bias=bias)
    assert get_backward_name(layer, torch.randn(count, 24, height, width)) == "_DepthwiseBackward"


@pytest.mark.parametrize(
    "change",
    [
        {"groups": 4},
        {"out_channels": 16},
        {"stride": 2},
        {"dilation": 2},
        {"padding": 2},
        {"padding": "same"},
        {"kernel_size": (5, 7), "padding": (2, 3)},
    ],
)
def test_other_layers_are_left_to_torch(change):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, **{"out_channels": 8, "kernel_size": 7, "padding": 3, "groups": 8} | change)
    assert get_backward_name(layer, torch.randn(2, 8, 16, 16)) == "ConvolutionBackward0"
