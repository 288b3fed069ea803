"""Features of a pretrained backbone, without gradient: one vector for each crop."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.boxes import compute_centres, compute_sizes
from fsodkit.detector.tracing import map_chunks
from fsodkit.structures.sample import FILL_VALUE

_CROP_PX = 96
_CROP_CONTEXT = 1.3
"""A crop's side, as a multiple of its box's longer side."""
_CPU_BATCH_SIZE = 32
_GPU_BATCH_SIZE = 512


def extract_crops(images: Tensor, boxes: Tensor, image_indices: Tensor) -> Tensor:
    """Return an (N, 3, 96, 96) RGB square around each of (N, 4) `boxes` in (B, C, H, W) `images`."""
    half_sides = compute_sizes(boxes).amax(1, keepdim=True) * _CROP_CONTEXT / 2
    centres = compute_centres(boxes)
    rois = torch.cat([image_indices[:, None], centres - half_sides, centres + half_sides], 1)
    return roi_align(images[:, :3].float() - FILL_VALUE, rois, _CROP_PX, aligned=True) + FILL_VALUE


class FeatureExtractor(nn.Module):
    """Unit-length descriptors from the maps of `backbone`."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    @torch.no_grad()
    def embed_crops(self, crops: Tensor) -> Tensor:
        """Return an (N, D) vector for each of (N, C, H, W) `crops`: the mean of its last map's interior."""
        batch_size = _CPU_BATCH_SIZE if crops.is_cpu else _GPU_BATCH_SIZE
        return functional.normalize(map_chunks(self._pool_last_map, crops, chunk_size=batch_size))

    def embed_boxes(self, images: Tensor, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Return the (N, D) vectors of the crops around (N, 4) `boxes`, with bounded memory."""
        chunk_size = 8 * _CPU_BATCH_SIZE if images.is_cpu else 2 * _GPU_BATCH_SIZE
        return map_chunks(
            lambda *chunk: self.embed_crops(extract_crops(images, *chunk)),
            boxes,
            image_indices,
            chunk_size=chunk_size,
        )

    def _pool_last_map(self, crops: Tensor) -> Tensor:
        last_map: Tensor = self.backbone(crops.contiguous(memory_format=torch.channels_last))[-1]
        return last_map[:, :, 1:-1, 1:-1].float().mean((2, 3))
