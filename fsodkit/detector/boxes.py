"""Geometry of box tensors, which are (..., 4) float32 `xmin, ymin, xmax, ymax` in pixels.

A shape that depends on values synchronizes a GPU with the host. So the detector keeps the boxes of a batch
in one tensor with a column of image indices, and selects rows once for the whole batch.
"""

import torch
from torch import Tensor

type ImageSize = tuple[int, int]
"""Height and width in pixels."""


def compute_centres(boxes: Tensor) -> Tensor:
    """Return the (..., 2) centres of `boxes`, as x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_ioa(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return the fraction of each box's area that lies in its region. The two arguments broadcast."""
    top_left = boxes[..., :2].maximum(regions[..., :2])
    bottom_right = boxes[..., 2:].minimum(regions[..., 2:])
    return (bottom_right - top_left).clamp(min=0).prod(-1) / compute_sizes(boxes).prod(-1)


def contains_centre(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return an (N, M) matrix that is 1 where the centre of one of N `boxes` is in one of M `regions`."""
    distances = (compute_centres(boxes)[:, None] - compute_centres(regions)).abs()
    return (distances <= compute_sizes(regions) / 2).all(2).float()


def clip_boxes(boxes: Tensor, image_indices: Tensor, image_sizes: list[ImageSize]) -> Tensor:
    """Return (N, 4) `boxes`, each clipped to the image that (N,) `image_indices` names."""
    limits = boxes.new_tensor([(width, height) * 2 for height, width in image_sizes])
    return boxes.clamp(min=0).minimum(limits[image_indices])


def count_by_image(flags: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
    """Return the (B,) number of true (N,) `flags` in each image.
    Unlike `bincount`, it does not synchronize."""
    return (flags & (image_indices == torch.arange(image_count, device=flags.device)[:, None])).sum(1)


def rank_within_image(image_indices: Tensor) -> Tensor:
    """Return each row's position among the rows of its image, from 0. `image_indices` must be sorted."""
    positions = torch.arange(image_indices.shape[0], device=image_indices.device)
    if torch.compiler.is_exporting():  # for one image; ONNX has no searchsorted
        return positions
    return positions - torch.searchsorted(image_indices, image_indices)
