"""The CPU's fast convolutions against torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fsodkit.runtime import winograd
from fsodkit.runtime.winograd import FastConvolutions


def assert_as_torch(layer, x):
    """The output and every gradient."""
    x.requires_grad_()
    plain = layer(x).relu_()
    with FastConvolutions():
        fast = layer(x).relu_()
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)
    with FastConvolutions():
        fast = layer(x)
    inputs, seed = [x, *layer.parameters()], torch.randn_like(plain)
    expected = torch.autograd.grad(layer(x), inputs, seed)
    for ours, theirs in zip(torch.autograd.grad(fast, inputs, seed), expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(1, 3), st.integers(1, 21), st.integers(1, 21), st.booleans(), st.sampled_from([1, 1 << 19])
)
def test_winograd_on_any_size_in_one_band_or_many(count, height, width, bias, band):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_MIN_CHANNELS": 1, "_MIN_PIXELS": 1, "_BAND_VALUES": band}.items():
            patch.setattr(winograd, name, value)
        assert_as_torch(nn.Conv2d(5, 7, 3, padding=1, bias=bias), torch.randn(count, 5, height, width))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "padding": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 3},
        {"kernel_size": 3, "padding": "same"},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": 3, "padding": 1, "dilation": 2},
        {"kernel_size": 3, "padding": 1, "groups": 2},
    ],
)
def test_other_layers_keep_their_values(options):
    torch.manual_seed(0)
    assert_as_torch(nn.Conv2d(192, 96, **options), torch.randn(1, 192, 24, 24))


def test_a_wide_layer_takes_under_half_the_arithmetic():
    layer, x = nn.Conv2d(256, 256, 3, padding=1), torch.zeros(1, 256, 32, 32)
    with FlopCounterMode(display=False) as counter, FastConvolutions():
        layer(x)
    assert counter.get_total_flops() < 0.5 * (2 * 9 * 256 * 256 * 32 * 32)
