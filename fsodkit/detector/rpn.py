"""The region proposal network (RPN): an objectness score and a box for every anchor on every level."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from fsodkit.detector.box_coder import decode_boxes, encode_boxes
from fsodkit.detector.boxes import (
    ImageSize,
    compute_centres,
    compute_sizes,
    contains_centre,
    rank_within_image,
)
from fsodkit.detector.matcher import match_boxes, subsample_labels
from fsodkit.detector.postprocess import apply_nms
from fsodkit.detector.targets import Targets
from fsodkit.structures.instances import Instances
from fsodkit.structures.transfer import copy_to_device

type Losses = dict[str, Tensor]
"""Scalar losses by name."""

_NMS_IOU = 0.7
_SAMPLED_ANCHOR_COUNT = 256
_PRIOR_ODDS = 99
"""An untrained RPN gives every anchor an objectness of 1 in 100."""


class RPNOutput(NamedTuple):
    """An RPN's dense output for B images at A anchors."""

    logits: Tensor
    """(B, A) objectness."""
    deltas: Tensor
    """(B, A, 4)."""
    anchors: Tensor
    """(A, 4), level after level."""
    level_sizes: list[int]
    """The number of anchors on each level."""

    def decode(self, image_index: int) -> Tensor:
        """Return the (A, 4) predicted boxes of one image, without gradient."""
        return decode_boxes(self.deltas[image_index].detach(), self.anchors)


class AnchorMatch(NamedTuple):
    """What the ground truth of one image makes of each of A anchors."""

    positive: Tensor
    negative: Tensor
    object_indices: Tensor


class RPN(nn.Module, ABC):
    """What all RPNs share. They differ in their anchors, matching rule and losses.

    Args:
        channels: The width of the feature maps.
        strides: Of each level, in pixels.
        anchor_sizes: For each level, the (K, 2) widths and heights of the anchors at every position.
        depth: The number of 3 × 3 convolutions ahead of the outputs.
    """

    min_objectness = 0.0
    """Proposals under it are dropped in prediction."""

    def __init__(self, channels: int, strides: Sequence[int], anchor_sizes: list[Tensor], depth: int) -> None:
        super().__init__()
        self.strides = strides
        self.anchor_sizes = anchor_sizes
        convs = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(depth)]
        self.tower = nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU(inplace=True))))
        self.objectness = nn.Conv2d(channels, len(anchor_sizes[0]), 1)
        self.regressor = nn.Conv2d(channels, 4 * len(anchor_sizes[0]), 1)
        for conv in (*convs, self.regressor, self.objectness):
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))
        nn.init.constant_(self.objectness.get_parameter("bias"), -math.log(_PRIOR_ODDS))

    def forward(self, levels: list[Tensor]) -> RPNOutput:
        """Score and regress every anchor of the (B, C, H, W) feature maps `levels`."""
        logits = []
        deltas = []
        anchors = []
        for level, stride, sizes in zip(levels, self.strides, self.anchor_sizes, strict=True):
            hidden = self.tower(level)
            logits.append(self.objectness(hidden).permute(0, 2, 3, 1).flatten(1))
            deltas.append(self.regressor(hidden).permute(0, 2, 3, 1).reshape(len(hidden), -1, 4))
            anchors.append(_generate_anchors(level, stride, sizes))
        level_sizes = [len(level) for level in anchors]
        return RPNOutput(
            torch.cat(logits, 1).float(), torch.cat(deltas, 1).float(), torch.cat(anchors), level_sizes
        )

    @abstractmethod
    def match_anchors(self, output: RPNOutput, image_index: int, boxes: Tensor) -> AnchorMatch:
        """Label the anchors of one image from its (N, 4) ground-truth `boxes`."""

    def compute_objectness_loss(
        self, logits: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, A) losses of `logits`, and (B,) counts whose sum divides both of the RPN's losses.

        This is Faster R-CNN's cross-entropy on 256 random anchors of each image, up to half of them positive.
        """
        sampled = subsample_labels(positive, negative, _SAMPLED_ANCHOR_COUNT, 0.5)
        loss = functional.binary_cross_entropy_with_logits(
            logits, positive.float(), sampled.float(), reduction="none"
        )
        return loss, logits.new_full((len(logits),), _SAMPLED_ANCHOR_COUNT)

    @abstractmethod
    def compute_box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        """Return the (P,) losses of the (P, 4) `deltas` of positive `anchors` against target `boxes`."""

    def compute_losses(
        self,
        output: RPNOutput,
        targets: Targets,
        ignored: list[Tensor] | None = None,
        max_positive_count: float = math.inf,
    ) -> Losses:
        """Return the objectness and box losses.

        Args:
            ignored: For each image, an (A,) mask of anchors that are not negatives.
            max_positive_count: An image with more positive anchors is weighted as if it had this many.
        """
        positives = []
        negatives = []
        target_boxes = []
        for index, objects in enumerate(targets.objects):
            positive, negative, object_indices = self.match_anchors(output, index, objects.boxes)
            negative &= match_boxes(output.anchors, targets.ignore_boxes[index], contains_centre)[0] == 0
            if targets.partially_labelled[index]:
                negative &= match_boxes(output.anchors, objects.boxes, contains_centre)[0] > 0
            if ignored is not None:
                negative &= ~ignored[index]
            positives.append(positive)
            negatives.append(negative)
            target_boxes.append(objects.boxes[object_indices] if len(objects) else output.anchors)
        positive = torch.stack(positives)
        image_indices, anchor_indices = positive.nonzero().unbind(1)
        box_loss = self.compute_box_loss(
            output.deltas[image_indices, anchor_indices],
            output.anchors[anchor_indices],
            torch.stack(target_boxes)[image_indices, anchor_indices],
        )
        score_loss, counts = self.compute_objectness_loss(output.logits, positive, torch.stack(negatives))
        weights = (max_positive_count / positive.sum(1)).clamp(max=1)
        count = (weights * counts).sum().clamp(min=len(targets))
        return {
            "proposal_score": (weights[:, None] * score_loss).sum() / count,
            "proposal_box": (weights[image_indices] * box_loss).sum() / count,
        }


@torch.no_grad()
def select_proposals(
    output: RPNOutput, image_sizes: list[ImageSize], max_count: int, min_objectness: float
) -> Instances[Tensor]:
    """Return each image's best `max_count` boxes after NMS,
    sorted by image and then by falling objectness."""
    pre_nms_count = max_count * (6 if len(output.level_sizes) == 1 else 2)
    top_k = [
        torch.zeros_like(level).scatter(1, level.topk(min(pre_nms_count, level.shape[1])).indices, 1)
        for level in output.logits.split(output.level_sizes, 1)
    ]
    candidates = output.logits.sigmoid() * torch.cat(top_k, 1) > min_objectness
    image_indices, anchor_indices = candidates.nonzero().unbind(1)
    proposals = apply_nms(
        decode_boxes(output.deltas[image_indices, anchor_indices], output.anchors[anchor_indices]),
        output.logits[image_indices, anchor_indices].sigmoid(),
        torch.zeros_like(image_indices),
        image_indices,
        image_sizes=image_sizes,
        class_count=1,
        iou_threshold=_NMS_IOU,
    )
    return proposals[(rank_within_image(proposals.image_indices) < max_count).nonzero()[:, 0]]


def _generate_anchors(level: Tensor, stride: int, sizes: Tensor) -> Tensor:
    ys, xs = ((torch.arange(count, device=level.device) + 0.5) * stride for count in level.shape[2:])
    centres = torch.cartesian_prod(ys, xs).flip(1)[:, None]
    half_sizes = copy_to_device(sizes, level.device) / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], 2).flatten(0, 1)


class AnchorRPN(RPN):
    """Faster R-CNN's RPN: anchors of 32 to 512 px in three aspect ratios."""

    def __init__(self, channels: int, strides: Sequence[int]) -> None:
        sides = [[8 * stride] for stride in strides] if len(strides) > 1 else [[32, 64, 128, 256, 512]]
        anchor_sizes = [
            torch.tensor([[side / ratio**0.5, side * ratio**0.5] for side in level for ratio in (0.5, 1, 2)])
            for level in sides
        ]
        super().__init__(channels, strides, anchor_sizes, depth=1)

    def match_anchors(self, output: RPNOutput, image_index: int, boxes: Tensor) -> AnchorMatch:
        iou, object_indices = match_boxes(output.anchors, boxes)
        # Each object also takes its best anchor, however low their IoU.
        best_iou, best_anchors = match_boxes(boxes, output.anchors)
        claimants = torch.arange(len(boxes), device=boxes.device).where(best_iou > 0, -1)
        claimed = torch.full_like(object_indices, -1).scatter_reduce(0, best_anchors, claimants, "amax")
        positive = (iou >= 0.7) | (claimed >= 0)
        return AnchorMatch(positive, (iou < 0.3) & ~positive, claimed.where(claimed >= 0, object_indices))

    def compute_box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        return (deltas - encode_boxes(boxes, anchors)).abs().sum(1)


class SampledPointRPN(RPN):
    """Anchor-free, like FCOS: points near an object's centre, on the levels for its size, are positive."""

    _ANCHOR_CELLS = 6
    """The side, in strides, of the square that a point's deltas refer to."""

    def __init__(self, channels: int, strides: Sequence[int]) -> None:
        anchor_sizes = [torch.full((1, 2), float(self._ANCHOR_CELLS * stride)) for stride in strides]
        super().__init__(channels, strides, anchor_sizes, depth=2)

    def _compute_centreness(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """Return (A, N) values that are positive where a point is assigned to an object,
        most at its centre."""
        stride = compute_sizes(anchors)[:, :1] / self._ANCHOR_CELLS
        size_in_cells = compute_sizes(boxes).prod(1).sqrt() / stride
        large_enough = (size_in_cells >= 4.5) | (stride == self.strides[0])
        small_enough = (size_in_cells <= 11) | (stride == self.strides[-1])
        radius = (compute_sizes(boxes) / 4).clamp(0.51 * stride[:, None], 1.5 * stride[:, None])
        distance = ((compute_centres(anchors)[:, None] - compute_centres(boxes)).abs() / radius).amax(2)
        return (1 - distance).clamp(min=0) * (large_enough & small_enough)

    def match_anchors(self, output: RPNOutput, image_index: int, boxes: Tensor) -> AnchorMatch:
        centreness, object_indices = match_boxes(output.anchors, boxes, self._compute_centreness)
        positive = centreness > 0
        # A point off the centre that still predicts the right box is not a false positive.
        inaccurate = match_boxes(output.decode(image_index), boxes)[0] < 0.6
        return AnchorMatch(positive, inaccurate & ~positive, object_indices)

    def compute_box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        return 2 * generalized_box_iou_loss(decode_boxes(deltas, anchors), boxes)


class PointRPN(SampledPointRPN):
    """Every point trains, under a focal loss, so the objectness is worth multiplying into the class score."""

    min_objectness = 0.04

    def compute_objectness_loss(
        self, logits: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss = sigmoid_focal_loss(logits, positive.float(), alpha=-1)
        return loss * (positive | negative), positive.sum(1)
