"""The dense detector: a frozen backbone, a projection of its maps, and the head that trains."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.boxes import ImageSize, clip_boxes, compute_sizes
from fsodkit.detector.dense.calibration import SizeCalibration
from fsodkit.detector.dense.head import DenseHead
from fsodkit.detector.dense.peaks import Peaks, find_peaks
from fsodkit.detector.dense.projection import FeatureProjection
from fsodkit.detector.dense.similarity import ClutterFilter
from fsodkit.settings.detector import DetectorSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import convert_to_polygons

_MIN_SIDE_PX = 1
_ODDS_EXPONENT = 3
"""Spreads the reported scores over 0 to 1: twice the threshold is reported as 0.89."""


class DenseDetector(nn.Module):
    """A one-stage detector of novel classes only. It is called like `Detector`.

    Args:
        settings: Its `oriented_labels` are the classes whose detections carry their oriented box.
        backbone: Its stride-32 stage is removed.
        channel_count: Of the input images.
    """

    base_class_count = 0
    thresholds: Tensor
    """(classes,) the peak score of each class that is reported as 0.5."""

    def __init__(
        self, settings: DetectorSettings, backbone: Backbone, class_count: int, channel_count: int
    ) -> None:
        super().__init__()
        if backbone.is_staged:
            backbone.pop_last_stage()
        self.settings = settings
        self.class_count = class_count
        self.backbone = backbone.requires_grad_(False)
        self.projection = FeatureProjection(backbone, channel_count)
        self.head = DenseHead(self.projection.width, class_count)
        self.clutter_filter = ClutterFilter(class_count, self.projection.width)
        self.size_calibration = SizeCalibration(class_count)
        self.register_buffer("thresholds", torch.full((class_count,), 0.5))
        self.eval().to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def extract_vectors(self, images: Tensor) -> list[Tensor]:
        """Return the input of `projection` for (B, C, H, W) `images` from 0 to 255."""
        return self.projection.extract_vectors(images, self.backbone(images))

    @torch.no_grad()
    def forward(
        self, images: Tensor, image_sizes: list[ImageSize]
    ) -> tuple[Instances[Tensor], Instances[Tensor]]:
        """Return the detections in (B, C, H, W) `images`, sorted by image, and again as the proposals."""
        features = self.projection(self.extract_vectors(images))
        output = self.head(features)
        peaks = [
            self.clutter_filter(features[index], find_peaks(output, index, size))
            for index, size in enumerate(image_sizes)
        ]
        image_indices = torch.cat([torch.full_like(part.labels, index) for index, part in enumerate(peaks)])
        boxes, oriented_boxes, scores, labels = self.size_calibration(Peaks.concatenate(peaks))
        boxes = clip_boxes(boxes, image_indices, image_sizes)
        odds = (scores / self.thresholds[labels]) ** _ODDS_EXPONENT
        detections = Instances.from_tensors(
            boxes, scores=odds / (1 + odds), labels=labels, image_indices=image_indices
        )
        is_kept = (compute_sizes(boxes) >= _MIN_SIDE_PX).all(1)
        proposals = detections[is_kept]
        if not self.settings.oriented_labels:
            return proposals, proposals
        is_oriented = torch.isin(labels, labels.new_tensor(self.settings.oriented_labels))
        oriented_boxes = oriented_boxes.where(is_oriented[:, None], torch.nan)[is_kept]
        if torch.compiler.is_exporting():
            return replace(proposals, oriented_boxes=oriented_boxes), proposals
        return replace(proposals, polygons=convert_to_polygons(oriented_boxes.cpu().numpy())), proposals
