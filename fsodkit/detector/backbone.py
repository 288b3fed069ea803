"""A timm model as a source of feature maps."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from fsodkit.errors import InputError

type Weights = bool | Path
"""True for the published weights, a file of them, or False when a saved model will supply them."""


def create_timm_model(name: str, weights: Weights, **options: Any) -> Any:
    """Return the timm model `name`, built with `options`. If `weights` fail to load, raise `InputError`."""
    if not timm.is_model(name) or ":" in name:
        raise InputError(
            f"'{name}' is neither a timm model nor a weights file. Name one such as resnet50.a1_in1k."
        )
    if isinstance(weights, Path):
        options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    try:
        return timm.create_model(name, pretrained=bool(weights), **options)
    except Exception as error:  # timm passes on whatever its hub client or file loader raises
        cause = " ".join(str(error).split())[:200]
        if isinstance(weights, Path):
            raise InputError(
                f"{weights} does not hold the weights of {name} ({cause}). "
                "Name the file after its timm model, such as resnet50.safetensors."
            ) from error
        raise InputError(
            f"The backbone {name} could not be loaded ({cause}). Check the name and the connection, or "
            f"fetch model.safetensors from huggingface.co/timm/{name} elsewhere, save it as "
            f"{name}.safetensors and give that file as --backbone."
        ) from error


class FoldedConv(nn.Module):
    """A convolution and a batch norm with fixed statistics, run as one convolution."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv: Any = conv
        self.norm: Any = norm

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = conv.weight * scale[:, None, None, None]
        bias = norm.bias - norm.running_mean * scale
        return functional.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class _ExtraChannels(nn.Module):
    """Extends a convolution's RGB weights by `count` input channels, whose weights start at zero."""

    def __init__(self, rgb_weight: Tensor, count: int) -> None:
        super().__init__()
        self.extra = nn.Parameter(rgb_weight.new_zeros(len(rgb_weight), count, *rgb_weight.shape[2:]))

    def forward(self, rgb_weight: Tensor) -> Tensor:
        return torch.cat([rgb_weight, self.extra], 1)


def _fold_norms(net: nn.Module) -> None:
    for parent in list(net.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and conv.bias is None and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, FoldedConv(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def _get_dynamic_size_options(name: str) -> dict[str, bool]:
    """Transformers are built for one image size unless told otherwise."""
    if is_model_in_modules(name, ["vision_transformer", "deit", "eva"]):
        return {"dynamic_img_size": True, "dynamic_img_pad": True}
    if is_model_in_modules(name, ["swin_transformer", "swin_transformer_v2"]):
        return {"strict_img_size": False, "always_partition": True}
    return {}


class Backbone(nn.Module):
    """The timm model `name` as a feature extractor. Batch-norm statistics are never updated.

    `strides` and `channels` describe its maps. `options` go to `timm.create_model`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights: Weights, **options: Any) -> None:
        super().__init__()
        self.name = name
        if weights:
            create_timm_model(name, weights)  # timm loads strictly only into a whole model
        self.net = create_timm_model(
            name, weights, features_only=True, **_get_dynamic_size_options(name), **options
        ).eval()
        self.strides: list[int] = self.net.feature_info.reduction()
        self.channels: list[int] = self.net.feature_info.channels()
        if is_model_in_modules(name, ["resnet"]):
            _fold_norms(self.net)
        for statistic in ("mean", "std"):
            values = torch.tensor(self.net.pretrained_cfg[statistic])
            self.register_buffer(statistic, 255 * values[:, None, None])

    @property
    def channel_count(self) -> int:
        """The number of input channels that the first convolution takes."""
        return len(self.mean)

    def set_channel_count(self, channel_count: int) -> None:
        """Make the first convolution take `channel_count` channels, the first three with its RGB weights.

        If the count changes, the weights of the extra channels start at zero, and are trainable.
        """
        if channel_count == self.channel_count:
            return
        stem = next(module for module in self.net.modules() if isinstance(module, nn.Conv2d))
        if parametrize.is_parametrized(stem):
            parametrize.remove_parametrizations(stem, "weight", leave_parametrized=False)
        extra_count = channel_count - 3
        if extra_count:
            extension = _ExtraChannels(stem.weight, extra_count)
            parametrize.register_parametrization(stem, "weight", extension, unsafe=True)
        for statistic in ("mean", "std"):
            rgb = self.get_buffer(statistic)[:3]
            setattr(self, statistic, torch.cat([rgb, rgb.mean().expand(extra_count, 1, 1)]))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return a (B, D, H / stride, W / stride) map for each stage.

        Args:
            images: (B, C, H, W) values of 0 to 255. Only the first `channel_count` channels are read.
        """
        maps = self.net((images[:, : self.channel_count] - self.mean) / self.std)
        if getattr(self.net, "output_fmt", None) == "NHWC":
            return [m.permute(0, 3, 1, 2) for m in maps]
        return list(maps)

    @property
    def is_staged(self) -> bool:
        """Whether the network is a sequence of stages that ends with strides 16 and 32."""
        return hasattr(self.net, "return_layers") and self.strides[-2:] == [16, 32]

    def pop_last_stage(self) -> nn.Sequential:
        """Remove what follows the stride-16 map and return it, to serve as a C4 box head."""
        if not self.is_staged:
            raise InputError(f"A c4 detector needs a staged backbone such as a ResNet, not {self.name}.")
        names = list(self.net.keys())
        stride_16 = list(self.net.return_layers)[-2]
        self.strides = self.strides[:-1]
        self.channels = self.channels[:-1]
        return nn.Sequential(*(self.net.pop(name) for name in names[names.index(stride_16) + 1 :]))

    def freeze_up_to(self, stride: int) -> None:
        """Freeze the parameters that the maps of `stride` or finer depend on, and unfreeze the others.

        The weights of extra input channels are not pretrained, and are never frozen.
        """
        self.requires_grad_(True)
        pretrained = (module for module in self.modules() if not isinstance(module, _ExtraChannels))
        parameters = [parameter for module in pretrained for parameter in module.parameters(recurse=False)]
        try:
            with torch.enable_grad():
                maps = self(self.mean.new_zeros(1, self.channel_count, 64, 96))
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"{self.name} takes only one image size. Choose another backbone.") from error
        early = [m.sum() for m, s in zip(maps, self.strides, strict=True) if s <= stride]
        if early:
            gradients = torch.autograd.grad(early, parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is None)
