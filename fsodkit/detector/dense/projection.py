"""From a frozen backbone's maps to one compact map, by principal component analysis (PCA) of the imagery."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.neck import find_nearest_map

CELL_PX = 8
"""The stride of the projected map."""

_MAP_WIDTHS = {4: 32, 8: 64, 16: 96}
"""The number of components that are kept of the backbone map nearest each stride."""
_COLOUR_CELL_PX = 4
_COLOUR_WIDTH = 16
_COLOUR_NORM = 4
_MAP_NORM = 8
"""The root mean square length of a map's projected vectors."""
_COARSE_MAP_WEIGHT = 0.7
_WHITENING_EXPONENT = 0.25
"""Of a component's variance. Full whitening (0.5) amplifies noise, by which the head memorizes examples."""
_RIDGE = 0.1


class PrincipalComponents(nn.Module):
    """Projects (..., `in_width`) vectors onto their first `out_width` components, partly whitened."""

    mean: Tensor
    basis: Tensor

    def __init__(self, in_width: int, out_width: int, norm: float) -> None:
        super().__init__()
        self.norm = norm
        self.out_width = min(in_width, out_width)
        self.register_buffer("mean", torch.zeros(in_width))
        self.register_buffer("basis", torch.zeros(in_width, self.out_width))

    def fit(self, vectors: Tensor) -> None:
        """Set the projection from (N, `in_width`) `vectors`."""
        self.mean = vectors.mean(0)
        centred = vectors - self.mean
        variances, directions = torch.linalg.eigh((centred.T @ centred).cpu().double() / len(vectors))
        gains = (variances + _RIDGE * variances.mean() + 1e-6) ** -_WHITENING_EXPONENT
        kept = slice(-self.out_width, None)
        length = (variances * gains**2)[kept].sum().clamp(min=1e-2).sqrt()
        self.basis = (directions * gains * self.norm / length)[:, kept].to(vectors)

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) @ self.basis


class FeatureProjection(nn.Module):
    """Concatenates the principal components of three maps of `backbone` and of the mean band values.

    The backbone reads three bands, so any others of the `channel_count` reach the head by their values alone.
    """

    def __init__(self, backbone: Backbone, channel_count: int) -> None:
        super().__init__()
        widths: dict[int, int] = {}
        for stride, width in _MAP_WIDTHS.items():
            index = find_nearest_map(backbone.strides, stride)
            widths[index] = widths.get(index, 0) + width
        self.block_sizes = {index: max(1, CELL_PX // backbone.strides[index]) for index in widths}
        """For each map that is read, by its index, the side of the blocks that are stacked into one cell."""
        colour_width = channel_count * (CELL_PX // _COLOUR_CELL_PX) ** 2
        parts = [PrincipalComponents(colour_width, _COLOUR_WIDTH, _COLOUR_NORM)]
        for index, size in self.block_sizes.items():
            norm = _MAP_NORM * (_COARSE_MAP_WEIGHT if backbone.strides[index] > 8 else 1)
            parts.append(PrincipalComponents(backbone.channels[index] * size**2, widths[index], norm))
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.out_width for part in parts)

    def extract_vectors(self, images: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        """Return the (B, h, w, D) input of each part, from (B, C, H, W) `images` and their `maps`."""
        colours = functional.avg_pool2d(images.float() / 255, _COLOUR_CELL_PX)
        vectors = [functional.pixel_unshuffle(colours, CELL_PX // _COLOUR_CELL_PX)]
        for index, size in self.block_sizes.items():
            positions = maps[index].float().movedim(1, -1)
            normalized = functional.layer_norm(positions, positions.shape[-1:]).movedim(-1, 1)
            vectors.append(functional.pixel_unshuffle(normalized, size))
        return [part.movedim(1, -1) for part in vectors]

    def fit(self, batches: Sequence[list[Tensor]]) -> None:
        """Fit every part to `batches` of `extract_vectors`."""
        for part, vectors in zip(self.parts, zip(*batches, strict=True), strict=True):
            rows = torch.cat([batch.flatten(0, 2)[::3] for batch in vectors])
            cast(PrincipalComponents, part).fit(rows)

    def forward(self, vectors: list[Tensor]) -> Tensor:
        """Return the (B, `width`, H / 8, W / 8) map of the `vectors` of `extract_vectors`."""
        maps = [part(x).movedim(-1, 1) for part, x in zip(self.parts, vectors, strict=True)]
        size = maps[0].shape[2:]
        resized = [
            x if x.shape[2:] == size else functional.interpolate(x, size, mode="bilinear") for x in maps
        ]
        return torch.cat([x.movedim(1, -1) for x in resized], -1).movedim(-1, 1)
