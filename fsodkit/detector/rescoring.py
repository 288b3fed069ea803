"""Rescoring novel detections with the backbone as it was before any training on boxes.

Base training teaches a backbone that all else is background, so it then separates novel objects from clutter
worse than it did at first. Here each detection is cropped and compared with the shots by a linear
discriminant.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fsodkit.detector.backbone import Backbone, Weights
from fsodkit.detector.boxes import compute_ioa, count_by_image, rank_within_image
from fsodkit.detector.discriminant import fit_discriminant
from fsodkit.detector.feature_extractor import FeatureExtractor
from fsodkit.detector.neck import find_nearest_map
from fsodkit.detector.tracing import can_skip_rows, split_rows
from fsodkit.structures.instances import Instances

BACKGROUND_CROP_COUNT = 256
_STRONG_SCORE = 0.3
_WEAK_SCORE = 0.1
_MAX_WEAK_COUNT = 64
"""Every strong detection of an image is cropped, and this many of the weak. The rest get similarity 0."""
_GROUP_PENALTY = 0.6
_ROWS_PER_CHUNK = 256


class Rescorer(nn.Module, ABC):
    """A frozen part of a detector that gives its detections new scores."""

    @abstractmethod
    def forward(self, images: Tensor, detections: Instances[Tensor]) -> Tensor:
        """Return the (N,) new scores of the `detections` in (B, C, H, W) `images`."""


def find_group_boxes(detections: Instances[Tensor], scores: Tensor) -> Tensor:
    """Return an (N,) mask of the boxes that hold two smaller ones of their class with similar `scores`."""
    boxes = detections.boxes
    masks = []
    for rows in split_rows(torch.arange(boxes.shape[0], device=boxes.device), _ROWS_PER_CHUNK):
        members = compute_ioa(boxes, boxes[rows, None]) > 0.7
        members &= detections.areas < 0.7 * detections.areas[rows, None]
        members &= detections.labels == detections.labels[rows, None]
        members &= detections.image_indices == detections.image_indices[rows, None]
        members &= scores > 0.8 * scores[rows, None]
        masks.append(members.sum(1) >= 2)
    return torch.cat(masks)


class DiscriminantRescorer(Rescorer):
    """The `second_opinion` setting: averages each novel score with its crop's similarity to the shots.

    Args:
        backbone_name: A timm model.
        strides: Of all that model's maps.
        classes: The labels that it rescores, which are the detector's last.
        weight: Of the similarity in the average.
    """

    background: Tensor
    """(256, D) features of crops from anywhere in the training images."""
    directions: Tensor
    """(classes, D + 1) each class's discriminant: its weights and its bias."""

    def __init__(
        self, backbone_name: str, weights: Weights, strides: list[int], classes: range, weight: float = 0.5
    ) -> None:
        super().__init__()
        self.classes = classes
        self.weight = weight
        # Counted from the end, since a transformer's maps are its last few blocks.
        map_index = find_nearest_map(strides, 16) - len(strides)
        backbone = Backbone(backbone_name, weights, out_indices=(map_index,)).requires_grad_(False)
        self.extractor = FeatureExtractor(backbone)
        self.register_buffer("background", torch.zeros(BACKGROUND_CROP_COUNT, backbone.channels[0]))
        self.register_buffer("directions", torch.zeros(len(classes), backbone.channels[0] + 1))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Set each class's discriminant from the (N, D) `features` of examples with (N,) `labels`."""
        with torch.autocast(features.device.type, enabled=False):
            centred = (features - self.background.mean(0)).cpu()
            covariance = self.background.T.cov().cpu()
            for direction, label in zip(self.directions, self.classes, strict=True):
                direction.copy_(fit_discriminant(centred[labels.cpu() == label], covariance))

    def compute_similarity(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return (N,) values from 0, for average background, to 1, for a typical example of the class."""
        directions = self.directions[labels - self.classes.start]
        projections = ((features - self.background.mean(0)) * directions[:, :-1]).sum(1)
        return (projections + directions[:, -1]).clamp(0, 1)

    def forward(self, images: Tensor, detections: Instances[Tensor]) -> Tensor:
        """Average each novel score with the similarity, and lower it for a box around a group of objects."""
        is_novel = detections.labels >= self.classes.start
        rows = _select_rows(detections.scores * is_novel, detections.image_indices, len(images))
        scores = torch.where(is_novel, (1 - self.weight) * detections.scores, detections.scores)
        if can_skip_rows(rows):
            return scores
        selected = detections[rows]
        features = self.extractor.embed_boxes(images, selected.boxes, selected.image_indices)
        means = scores[rows] + self.weight * self.compute_similarity(features, selected.labels)
        return scores.index_put(
            (rows,), torch.where(find_group_boxes(selected, means), _GROUP_PENALTY * means, means)
        )


def _select_rows(scores: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
    """Return the rows that are worth cropping, sorted by image and then by falling score."""
    order = scores.argsort(descending=True, stable=True)
    order = order[image_indices[order].argsort(stable=True)]
    limits = count_by_image(scores > _STRONG_SCORE, image_indices, image_count) + _MAX_WEAK_COUNT
    within_limit = rank_within_image(image_indices[order]) < limits[image_indices[order]]
    return order[within_limit & (scores[order] > _WEAK_SCORE)]
