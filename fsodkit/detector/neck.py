"""From the backbone's maps to the maps that the heads read."""

import math
from collections.abc import Sequence

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional

_MIN_VARIANCE = 1e-12


def find_nearest_map(strides: list[int], stride: int) -> int:
    """Return the index of the one of a backbone's `strides` that is nearest `stride`; of several,
    the last."""
    return min(range(len(strides)), key=lambda i: (abs(math.log(strides[i] / stride)), -i))


class FPN(nn.Module):
    """A feature pyramid network (Lin et al., 2017). Each level reads the backbone map nearest its stride."""

    def __init__(
        self, in_strides: list[int], in_channels: list[int], strides: Sequence[int], channels: int, norm: bool
    ) -> None:
        super().__init__()
        self.pooled_top = strides[-1] == 64 and len(strides) > 1
        self.strides = strides[:-1] if self.pooled_top else strides
        self.map_indices = [find_nearest_map(in_strides, stride) for stride in self.strides]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_channels[i], channels, 1), *([LayerNorm2d(channels)] if norm else []))
            for i in self.map_indices
        )
        self.outputs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in self.strides)

    @torch.no_grad()
    def standardize_laterals(self, maps: list[Tensor]) -> None:
        """Rescale the random lateral weights so that each channel of the typical `maps` contributes equally.

        A pretrained backbone may have a nearly constant channel that is a hundred times as large as the rest.
        It would dominate the lateral's output, whose normalization then removes the other channels.
        """
        for lateral, index in zip(self.laterals, self.map_indices, strict=True):
            variance, mean = torch.var_mean(maps[index], (0, 2, 3), correction=0)
            typical = variance.median().clamp(min=_MIN_VARIANCE)
            weight = lateral.get_parameter("0.weight")
            weight.mul_((1.25 * typical / (variance + typical / 4)).sqrt()[:, None, None])
            lateral.get_parameter("0.bias").copy_(-weight.flatten(1) @ mean)

    def forward(self, maps: list[Tensor], size: tuple[int, int]) -> list[Tensor]:
        """Return a (B, channels, H / stride, W / stride) level for each stride. `size` is H and W."""
        levels: list[Tensor] = []
        coarser = None
        for i in reversed(range(len(self.strides))):
            shape = [math.ceil(side / self.strides[i]) for side in size]
            merged = self.laterals[i](maps[self.map_indices[i]])
            if list(merged.shape[2:]) != shape:
                merged = functional.interpolate(merged, shape, mode="bilinear")
            if coarser is not None:
                merged = merged + functional.interpolate(coarser, shape)
            levels.insert(0, self.outputs[i](merged))
            coarser = merged
        return [*levels, functional.max_pool2d(levels[-1], 1, 2)] if self.pooled_top else levels


class C4Neck(nn.Module):
    """The neck of a C4 detector: the stride-16 map alone."""

    def forward(self, maps: list[Tensor], size: tuple[int, int]) -> list[Tensor]:
        return maps[-1:]


class GradientDecoupledLayer(nn.Module):
    """DeFRCN's gradient-decoupled layer: scales the gradient, then applies a learned affine map."""

    def __init__(self, channels: int, gradient_scale: float, affine: bool) -> None:
        super().__init__()
        self.gradient_scale = gradient_scale
        self.affine = affine
        if affine:
            self.scale = nn.Parameter(torch.ones(channels))
            self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        if self.gradient_scale == 0:
            levels = [x.detach() for x in levels]
        elif self.gradient_scale != 1:
            levels = [
                x.detach() + self.gradient_scale * (x - x.detach()) if x.requires_grad else x for x in levels
            ]
        if not self.affine:
            return levels
        scale, shift = (p.to(levels[0].dtype)[:, None, None] for p in (self.scale, self.shift))
        return [x * scale + shift for x in levels]
