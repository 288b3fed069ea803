"""The detector: a backbone, its branches, and the rescorers of their detections."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Self, cast

import torch
from torch import Tensor, nn

from fsodkit.detector.backbone import Backbone, Weights
from fsodkit.detector.boxes import ImageSize
from fsodkit.detector.branch import Branch, Features
from fsodkit.detector.calibration import PrototypeCalibration
from fsodkit.detector.postprocess import merge_by_image
from fsodkit.detector.rescoring import DiscriminantRescorer, Rescorer
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.training import Part
from fsodkit.structures.instances import Instances


class Detector(nn.Module):
    """A generalized R-CNN whose classes are numbered base first, then novel. It has no training mode.

    Args:
        backbone: Shared by the branches.
        branches: Each detects its own range of classes. The last is the one that trains.
        rescorers: Applied in order to the branches' detections.
        base_class_count: How many of the classes are base classes.
    """

    def __init__(
        self,
        backbone: Backbone,
        branches: Sequence[Branch],
        rescorers: Sequence[Rescorer],
        base_class_count: int,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.branches = nn.ModuleList(branches)
        self.rescorers = nn.ModuleList(rescorers)
        self.base_class_count = base_class_count
        self.class_count = branches[-1].classes.stop
        self.eval().to(memory_format=torch.channels_last)

    @property
    def branch(self) -> Branch:
        """The branch that trains."""
        return cast(Branch, self.branches[-1])

    @property
    def base_branch(self) -> Branch | None:
        """The base model's own branch, if it is kept, frozen, to detect the base classes."""
        return cast(Branch, self.branches[0]) if len(self.branches) > 1 else None

    @property
    def novel_classes(self) -> range:
        """The labels of the novel classes."""
        return range(self.base_class_count, self.class_count)

    def get_rescorer[T: Rescorer](self, rescorer_class: type[T]) -> T | None:
        """Return the rescorer of this class, if the detector has one."""
        return next((rescorer for rescorer in self.rescorers if isinstance(rescorer, rescorer_class)), None)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def set_trainable(self, parts: Collection[Part]) -> None:
        """Freeze all but `parts` of `branch`. The backbone stays frozen if `base_branch` reads it."""
        branch = self.branch
        modules: dict[Part, list[nn.Module | None]] = {
            "neck": [branch.neck],
            "proposer": [branch.rpn],
            "novel_proposer": [branch.rpn if self.base_branch else branch.novel_rpn],
            "affine": [branch.rpn_input, branch.box_input],
            "box_features": [branch.box_head.embed],
            "box_outputs": [
                branch.box_head.classifier,
                branch.box_head.regressor,
                branch.box_head.oriented_regressor,
            ],
        }
        self.requires_grad_(False)
        for part in parts:
            if part != "backbone":
                nn.ModuleList(module for module in modules[part] if module is not None).requires_grad_(True)
            elif not self.base_branch:
                self.backbone.freeze_up_to(branch.settings.frozen_stride)

    def compute_features(self, images: Tensor) -> Features:
        """Return the feature maps that `branch` makes of (B, C, H, W) `images`."""
        return self.branch.compute_features(self.backbone(images), images.shape[2:])

    @torch.no_grad()
    def forward(
        self, images: Tensor, image_sizes: list[ImageSize]
    ) -> tuple[Instances[Tensor], Instances[Tensor]]:
        """Detect objects in (B, C, H, W) `images` from 0 to 255, which fill `image_sizes` from the top left.

        Returns:
            The batch's detections, sorted by image, and its proposals, sorted by falling objectness.
        """
        return self.detect(images, self.backbone(images), image_sizes)

    def detect(
        self, images: Tensor, maps: list[Tensor], image_sizes: list[ImageSize], first_label: int = 0
    ) -> tuple[Instances[Tensor], Instances[Tensor]]:
        """Return what `forward` does, from the backbone's `maps` of `images`.

        A branch whose labels are all below `first_label` is not run.
        """
        branches = [b for b in cast(list[Branch], list(self.branches)) if b.classes.stop > first_label]
        outputs = [
            branch(branch.compute_features(maps, images.shape[2:]), image_sizes) for branch in branches[::-1]
        ]
        detections = merge_by_image([detections for detections, _ in outputs])
        for rescorer in self.rescorers:
            detections = replace(detections, scores=rescorer(images, detections))
        proposals = Instances.concatenate([proposals for _, proposals in outputs])
        return detections, proposals[proposals.scores.argsort(descending=True, stable=True)]


def build_detector(
    settings: DetectorSettings,
    base_class_count: int,
    novel_class_count: int,
    *,
    channel_count: int = 3,
    base_branch: DetectorSettings | None = None,
    discriminant: bool = False,
    backbone_weights: Weights = False,
    rescorer_weights: Weights = False,
) -> Detector:
    """Return a detector with randomly initialized heads.

    Args:
        settings: The architecture of the backbone and of the branch that trains.
        channel_count: Of the input images. The rescorers read only the first three.
        base_branch: The architecture of a separate branch for the base classes.
        discriminant: Whether to add a `DiscriminantRescorer` for the novel classes.
        backbone_weights: The pretrained weights of the backbone.
        rescorer_weights: The pretrained weights of the rescorers' own backbones.
    """
    class_count = base_class_count + novel_class_count
    novel_classes = range(base_class_count, class_count)
    backbone = Backbone(settings.backbone, backbone_weights)
    backbone.set_channel_count(channel_count)
    strides = backbone.strides  # of every stage, also for a C4 detector
    c4_stage = backbone.pop_last_stage() if settings.neck == "c4" else None
    branches = [Branch(settings, backbone, novel_classes if base_branch else range(class_count), c4_stage)]
    if base_branch:
        branches.insert(0, Branch(base_branch, backbone, range(base_class_count), deepcopy(c4_stage)))
    rescorers: list[Rescorer] = []
    if settings.calibration:
        rescorers.append(PrototypeCalibration(settings.backbone, rescorer_weights, class_count))
    if discriminant:
        rescorers.append(
            DiscriminantRescorer(
                settings.backbone, rescorer_weights, strides, novel_classes, settings.similarity_weight
            )
        )
    return Detector(backbone, branches, rescorers, base_class_count)
