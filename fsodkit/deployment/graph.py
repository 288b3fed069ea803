"""A detector as a function from one tile to one tensor, in the layout of Ultralytics' YOLO models."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.deployment.graph_spec import GraphSpec
from fsodkit.detector.boxes import compute_centres, compute_sizes
from fsodkit.inference.model_loader import combine_detectors, load_detector
from fsodkit.runtime.device import SIZE_DIVISOR
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import FILL_VALUE


class Resampler(nn.Module):
    """Resizes squares of `input_size` to `output_size` pixels, with Pillow's antialiased bilinear filter.

    It is a weighted sum of gathered rows, because runtimes differ in their support of antialiasing.
    """

    indices: Tensor
    weights: Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        ratio = input_size / output_size
        radius = max(ratio, 1)
        centres = (torch.arange(output_size)[:, None] + 0.5) * ratio
        indices = (centres - radius).floor().long() + torch.arange(math.ceil(2 * radius) + 1)
        weights = (1 - (indices + 0.5 - centres).abs() / radius).clamp(min=0)
        weights *= (indices >= 0) & (indices < input_size)
        self.register_buffer("indices", indices.clamp(0, input_size - 1))
        self.register_buffer("weights", functional.normalize(weights, p=1)[..., None])

    def forward(self, images: Tensor) -> Tensor:
        """Return the resized (B, C, H, W) `images` of values from 0 to 255, rounded as Pillow does."""
        for _ in range(2):
            rows = images.mT.index_select(2, self.indices.flatten()).unflatten(2, self.indices.shape)
            images = (rows * self.weights).sum(3).add(0.5).floor()
        return images


class ScaledDetector(nn.Module):
    """Runs `detector` on tiles of `tile_size`, resized to `window_size`, as `predict` runs it on a window."""

    def __init__(self, detector: nn.Module, tile_size: int, window_size: int) -> None:
        super().__init__()
        self.detector = detector
        self.window_size = window_size
        self.tile_scale = tile_size / window_size
        self.resampler = Resampler(tile_size, window_size) if tile_size != window_size else nn.Identity()

    def forward(self, tile: Tensor) -> Instances[Tensor]:
        """Return the detections in a (1, bands, H, W) `tile` of values from 0 to 255, in its pixels."""
        image = self.resampler(tile).expand(-1, max(tile.shape[1], 3), -1, -1)
        padding = -self.window_size % SIZE_DIVISOR
        image = functional.pad(image, (0, padding, 0, padding), value=FILL_VALUE)
        detections, _ = self.detector(image, [(self.window_size, self.window_size)])
        if detections.oriented_boxes is not None:
            factors = torch.tensor([self.tile_scale] * 4 + [1.0])
            detections = replace(detections, oriented_boxes=detections.oriented_boxes * factors)
        return replace(detections, boxes=detections.boxes * self.tile_scale)


class TileDetector(nn.Module):
    """The whole graph of `spec`. `detectors` has, by window size, the detector of those class groups."""

    def __init__(self, detectors: Mapping[int, nn.Module], spec: GraphSpec) -> None:
        super().__init__()
        self.spec = spec
        self.parts = nn.ModuleList(
            ScaledDetector(detector, spec.tile_size, size) for size, detector in detectors.items()
        )

    def forward(self, tile: Tensor) -> Tensor:
        """Return the detections in a (1, bands, `tile_size`, `tile_size`) `tile` of values from 0 to 1.

        Returns:
            (1, 4 + classes, N): the centre's x and y, the width and the height in pixels of `tile`, then a
            score for each class, which is 0 for all classes but one. An oriented graph appends the angle,
            in radians clockwise.
        """
        detections = Instances.concatenate([part(255 * tile) for part in self.parts])
        is_label = detections.labels[:, None] == torch.arange(self.spec.class_count)
        class_scores = is_label * detections.scores[:, None]
        boxes = torch.cat([compute_centres(detections.boxes), compute_sizes(detections.boxes)], 1)
        angles = []
        if self.spec.is_oriented:
            learned = detections.oriented_boxes
            assert learned is not None
            oriented_boxes = torch.where(learned.isnan(), functional.pad(boxes, (0, 1)), learned)
            boxes = oriented_boxes[:, :4]
            angles = [-oriented_boxes[:, 4:].deg2rad()]
        return torch.cat([boxes, class_scores, *angles], 1).T[None]


def load_tile_detector(model: Artifact, spec: GraphSpec) -> TileDetector:
    """Return the graph of `model`. Class groups with equal window sizes share a resampler."""
    groups: dict[int, dict[int, Any]] = {}
    for index, size in enumerate(spec.window_sizes):
        groups.setdefault(size, {})[index] = load_detector(model, index)
    detectors = {size: combine_detectors(read_card(model), members) for size, members in groups.items()}
    return TileDetector(detectors, spec).eval().to(memory_format=torch.contiguous_format)
