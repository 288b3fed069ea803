import pytest
import torch
from torch.nn import functional

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.quantization import (
    QuantizedBlock,
    QuantizedLinear,
    quantize_backbones,
    supports_quantization,
)

pytestmark = pytest.mark.skipif(not supports_quantization(), reason="needs an x86 CPU")


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def count_quantized_blocks(backbone):
    return sum(isinstance(module, QuantizedBlock) for module in backbone.modules())


@pytest.mark.parametrize("apply_gelu", [False, True])
def test_a_channel_of_large_inputs_does_not_swamp_the_others(apply_gelu):
    torch.manual_seed(0)
    ranges = torch.tensor([1000.0] + [1.0] * 63)
    rows = torch.randn(500, 64) * ranges
    weight = torch.randn(32, 64) / ranges
    bias = torch.randn(32)
    expected = functional.linear(rows, weight, bias)
    actual = QuantizedLinear(weight, bias, ranges)(rows, apply_gelu)
    assert compute_relative_error(actual, functional.gelu(expected) if apply_gelu else expected) < 0.03


def test_inputs_of_zero_give_the_bias():
    layer = QuantizedLinear(torch.ones(2, 4), torch.tensor([3.0, -1.0]), torch.ones(4))
    assert layer(torch.zeros(1, 4)).tolist() == [[3, -1]]


@pytest.mark.parametrize("conv_mlp", [False, True])
@pytest.mark.parametrize("channel_count", [3, 4])
@torch.no_grad()
def test_a_quantized_copy_gives_nearly_the_same_maps(conv_mlp, channel_count):
    torch.manual_seed(0)
    backbone = Backbone("convnext_atto", False, conv_mlp=conv_mlp, ls_init_value=20.0)
    backbone.set_channel_count(channel_count)
    images = torch.randint(256, (2, channel_count, 256, 320), dtype=torch.uint8)
    quantized = quantize_backbones(backbone)
    assert (count_quantized_blocks(backbone), count_quantized_blocks(quantized)) == (0, 12)
    for actual, expected in zip(quantized(images), backbone(images), strict=True):
        assert 1e-3 < compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("name", ["test_resnet", "convnextv2_atto"])
def test_other_blocks_stay_in_fp32(name):
    assert count_quantized_blocks(quantize_backbones(Backbone(name, False))) == 0
