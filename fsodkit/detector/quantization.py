"""8-bit integer arithmetic for the MLPs of a ConvNeXt, which are most of a prediction's work on a CPU.

The residual stream, the depthwise convolutions and the heads stay in fp32. The range of each input is
measured as it is computed, so no imagery is needed in advance. As in SmoothQuant (Xiao et al., 2023), each
channel is first scaled so that its outliers are shared between the input and the weights.
"""

import platform
from typing import Any, Self

import torch
from timm.layers import Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.runner import copy_modules
from fsodkit.runtime.device import Runtime

_MAX_WEIGHT = 63
"""Seven bits. Without VNNI, the sum of two products saturates at 16 bits."""
_MAX_INPUT = 254
_CHUNK_VALUES = 1 << 17
"""Of an MLP's input, computed at once. Its hidden layer then stays in the cache."""
_PATTERN_PX = 128


class QuantizedLinear:
    """The layer with (M, C) `weight` and (M,) `bias`, for inputs whose channels reach about (C,) `ranges`."""

    def __init__(self, weight: Tensor, bias: Tensor, ranges: Tensor) -> None:
        self.input_factors = (weight.abs().amax(0).clamp(min=1e-12) / ranges.clamp(min=1e-6)).sqrt()
        weight = weight / self.input_factors
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / _MAX_WEIGHT
        integers = (weight / self.scales[:, None]).round().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(integers, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = bias

    def __call__(self, rows: Tensor, apply_gelu: bool = False) -> Tensor:
        """Return the (N, M) output for (N, C) `rows`, which are overwritten."""
        low, high = map(float, rows.mul_(self.input_factors).aminmax())
        scale = (max(high, 1e-6) - min(low, 0)) / _MAX_INPUT
        zero_point = round(max(-low, 0) / scale)
        integers = rows.mul_(1 / scale).add_(zero_point + 0.5).to(torch.uint8)
        operands = integers, scale, zero_point, self.weight, self.scales, self.zero_points, self.bias
        activation: Any = ("gelu", [], "none") if apply_gelu else ("none", [], "")
        return torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, torch.float32, *activation)


class QuantizedBlock(nn.Module):
    """Computes `block` for prediction. `rows` are (N, C) typical inputs of its MLP."""

    def __init__(self, block: Any, rows: Tensor) -> None:
        super().__init__()
        self.depthwise = block.conv_dw
        self.norm = block.norm
        first, second = block.mlp.fc1, block.mlp.fc2
        gains = torch.ones(rows.shape[1]) if block.gamma is None else block.gamma
        ranges = rows.abs().amax(0)
        hidden_ranges = functional.linear(rows, first.weight.flatten(1), first.bias).amax(0)
        self.expand = QuantizedLinear(first.weight.flatten(1), first.bias, ranges.clamp(ranges.mean() / 100))
        self.project = QuantizedLinear(
            gains[:, None] * second.weight.flatten(1), gains * second.bias, hidden_ranges.clamp(min=1)
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it keeps no state, and packed weights cannot be copied

    def forward(self, x: Tensor) -> Tensor:
        output = self.depthwise(x).movedim(1, -1).contiguous()
        width = x.shape[1]
        chunks = (
            part.reshape(-1, width).split(_CHUNK_VALUES // width) for part in (output, x.movedim(1, -1))
        )
        for rows, shortcut in zip(*chunks, strict=True):
            normalized = functional.layer_norm(
                rows, (width,), self.norm.weight, self.norm.bias, self.norm.eps
            )
            torch.add(shortcut, self.project(self.expand(normalized, apply_gelu=True)), out=rows)
        return output.movedim(-1, 1)


def supports_quantization() -> bool:
    """Return whether this CPU and this build of torch have the integer kernels."""
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


def quantize_for_runtime[Module: nn.Module](detector: Module, runtime: Runtime, precision: str) -> Module:
    """Return `quantize_backbones` of `detector` if the setting `precision` selects int8, else `detector`."""
    is_fp32_cpu = runtime.device.type == "cpu" and not runtime.bf16
    is_selected = precision == "auto" and is_fp32_cpu and supports_quantization()
    return quantize_backbones(detector) if is_selected else detector


@torch.no_grad()
def quantize_backbones[Module: nn.Module](detector: Module) -> Module:
    """Return a copy of `detector`, which is on the CPU, with `QuantizedBlock`s. It can only predict."""
    detector = copy_modules(detector)
    for backbone in [module for module in detector.modules() if isinstance(module, Backbone)]:
        blocks = {name: module for name, module in backbone.named_modules() if _is_plain_block(module)}
        if blocks:
            for (name, block), rows in zip(blocks.items(), _record_mlp_inputs(backbone), strict=True):
                backbone.set_submodule(name, QuantizedBlock(block, rows))
    return detector


def _is_plain_block(module: Any) -> bool:
    return (
        isinstance(module, ConvNeXtBlock)
        and isinstance(module.mlp, Mlp)
        and isinstance(module.norm, nn.LayerNorm)
        and isinstance(module.shortcut, nn.Identity)
        and type(module.mlp.act).__name__ == "GELU"
    )


def _record_mlp_inputs(backbone: Backbone) -> list[Tensor]:
    """Return the (N, C) input of each plain block's MLP, for random squares of every size and contrast."""
    generator = torch.Generator().manual_seed(0)
    pattern = torch.zeros(1, backbone.channel_count, _PATTERN_PX, _PATTERN_PX)
    for side in (2**power for power in range(1, _PATTERN_PX.bit_length())):
        noise = torch.randn(1, 1 + backbone.channel_count, side, side, generator=generator)
        pattern += functional.interpolate(noise[:, :1] + 0.4 * noise[:, 1:], _PATTERN_PX)
    inputs: list[Tensor] = []

    def record(mlp: Any, args: tuple[Tensor]) -> None:
        is_convolution = isinstance(mlp.fc1, nn.Conv2d)
        inputs.append((args[0].movedim(1, -1) if is_convolution else args[0]).flatten(0, 2))

    mlps = (module.get_submodule("mlp") for module in backbone.modules() if _is_plain_block(module))
    hooks = [mlp.register_forward_pre_hook(record) for mlp in mlps]
    backbone((128 + pattern * torch.linspace(3, 30, _PATTERN_PX)).clamp(0, 255))
    for hook in hooks:
        hook.remove()
    return inputs
