"""The detectors of a model's class groups, run as one detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsodkit.detector.boxes import ImageSize
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.detector.postprocess import merge_by_image, scale_odds
from fsodkit.structures.instances import Instances


class ClassGroup(NamedTuple):
    """A detector, and how its detections become the model's."""

    detector: Detector | DenseDetector
    first_label: int
    """The detector's labels below this one are not reported."""
    label_offset: int
    """Added to the labels that are."""
    odds_factor: float
    """Multiplies the odds of each score, so that one threshold suits every group."""


class GroupedDetector(nn.Module):
    """Is called like `Detector`. No group affects another's detections, and equal backbones run once."""

    def __init__(self, groups: Sequence[ClassGroup]) -> None:
        super().__init__()
        self.detectors = nn.ModuleList(group.detector for group in groups)
        self.mappings = [group[1:] for group in groups]
        backbones = [group.detector.backbone for group in groups]
        self.backbone_indices = [
            next(i for i, other in enumerate(backbones) if _has_equal_weights(backbone, other))
            for backbone in backbones
        ]

    @torch.no_grad()
    def forward(
        self, images: Tensor, image_sizes: list[ImageSize]
    ) -> tuple[Instances[Tensor], Instances[Tensor]]:
        """Return every group's detections in (B, C, H, W) `images`, sorted by image, and their proposals."""
        maps: dict[int, list[Tensor]] = {}
        all_detections = []
        all_proposals = []
        for detector, backbone_index, (first_label, label_offset, odds_factor) in zip(
            self.detectors, self.backbone_indices, self.mappings, strict=True
        ):
            if isinstance(detector, Detector):
                if backbone_index not in maps:
                    maps[backbone_index] = detector.backbone(images)
                detections, proposals = detector.detect(
                    images, maps[backbone_index], image_sizes, first_label
                )
            else:
                detections, proposals = detector(images, image_sizes)
            detections = detections[detections.labels >= first_label]
            scores = scale_odds(detections.scores, odds_factor)
            all_detections.append(replace(detections, labels=detections.labels + label_offset, scores=scores))
            all_proposals.append(proposals)
        return merge_by_image(all_detections), Instances.concatenate(all_proposals)


def _has_equal_weights(first: nn.Module, second: nn.Module) -> bool:
    if first is second:
        return True
    weights = first.state_dict()
    other_weights = second.state_dict()
    return weights.keys() == other_weights.keys() and all(
        torch.equal(tensor, other_weights[name]) for name, tensor in weights.items()
    )
