"""All that follows the backbone for one range of classes: a neck, one or two RPNs and a box head."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.boxes import ImageSize, clip_boxes
from fsodkit.detector.neck import FPN, C4Neck, GradientDecoupledLayer
from fsodkit.detector.postprocess import apply_nms, apply_oriented_box_nms, merge_by_image, scale_odds
from fsodkit.detector.roi_align import multiscale_roi_align
from fsodkit.detector.roi_heads import BoxHead, RoIs, TwoMLPHead, sample_rois
from fsodkit.detector.rpn import RPN, AnchorRPN, PointRPN, RPNOutput, SampledPointRPN, select_proposals
from fsodkit.detector.targets import Targets
from fsodkit.detector.tracing import map_chunks
from fsodkit.settings.detector import DetectorSettings
from fsodkit.structures.instances import Instances

_MIN_CLASS_PROBABILITY = 0.01
_NMS_IOU = 0.5
_ROIS_PER_CHUNK = 1024
_PROPOSAL_ONLY_STRIDE = 64
_REFERENCE_AREA_PX = 800**2
"""The area that the `proposals` setting is stated for."""


class Features(NamedTuple):
    """The (B, C, H, W) feature maps of a batch, as each stage reads them."""

    for_rpn: list[Tensor]
    for_box_head: list[Tensor]


class Branch(nn.Module):
    """The heads that detect `classes`.

    Args:
        settings: The architecture.
        backbone: What gives the branch its maps. It is not stored.
        classes: The labels that it reports. Its classifier has rows for the earlier labels too, as contrast.
        c4_stage: The backbone's last stage, where that serves as the box head.
    """

    def __init__(
        self,
        settings: DetectorSettings,
        backbone: Backbone,
        classes: range,
        c4_stage: nn.Sequential | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.classes = classes
        self.neck: nn.Module
        embed: nn.Module
        if c4_stage is not None:
            channels = backbone.channels[-1]
            width = backbone.net.feature_info.channels()[-1]
            self.neck = C4Neck()
            embed = nn.Sequential(c4_stage, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        else:
            channels = settings.channels
            width = settings.hidden
            self.neck = FPN(
                backbone.strides, backbone.channels, settings.strides, channels, settings.neck_norm
            )
            embed = TwoMLPHead(channels, width)
        self.rpn_input = GradientDecoupledLayer(channels, settings.proposer_gradient, settings.affine)
        self.box_input = GradientDecoupledLayer(channels, settings.box_gradient, settings.affine)
        point_rpn_class = PointRPN if settings.objectness == "dense" else SampledPointRPN
        rpn_class = point_rpn_class if settings.proposer == "points" else AnchorRPN
        self.rpn: RPN = rpn_class(channels, settings.strides)
        self.novel_rpn: RPN | None = (
            rpn_class(channels, settings.strides) if settings.novel_proposer else None
        )
        """ST-RPN's second proposal branch. With it, `rpn` learns the base classes only."""
        self.fuses_objectness = rpn_class is PointRPN
        """Whether a score is the geometric mean of objectness and class probability, or the latter alone."""
        self.box_head = BoxHead(
            embed, width, classes.stop, settings.classifier == "cosine", settings.class_boxes
        )
        self.box_head.set_oriented(bool(settings.oriented_labels))

    def set_oriented_labels(self, labels: Sequence[int]) -> None:
        """Regress an oriented box for those of `labels` that the branch reports, and for no others."""
        reported = tuple(label for label in labels if label in self.classes)
        self.settings = self.settings.model_copy(update={"oriented_labels": reported})
        self.box_head.set_oriented(bool(reported))

    def get_novel_rpn(self) -> RPN:
        """Return the RPN that learns the novel classes."""
        return self.novel_rpn or self.rpn

    def compute_features(self, maps: list[Tensor], batch_size_px: torch.Size) -> Features:
        """Apply the neck to the backbone's `maps` of a batch whose height and width are `batch_size_px`."""
        levels = self.neck(maps, batch_size_px)
        return Features(self.rpn_input(levels), self.box_input(levels))

    def pool_rois(self, features: Features, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Return (R, C, 7, 7) RoIAlign features of (R, 4) `boxes` in the images (R,) `image_indices`."""
        strides = [s for s in self.settings.strides if s < _PROPOSAL_ONLY_STRIDE] or self.settings.strides
        levels = features.for_box_head[: len(strides)]
        return multiscale_roi_align(levels, strides, boxes, image_indices, self.settings.pool_samples)

    def sample_rois(self, outputs: list[RPNOutput], targets: Targets, image_sizes: list[ImageSize]) -> RoIs:
        """Return the RoIs that train the box head, from the proposals of every RPN's output."""
        max_count = self.settings.train_proposals
        proposals = merge_by_image(
            [select_proposals(output, image_sizes, max_count, 0) for output in outputs]
        )
        counts = proposals.image_indices.bincount(minlength=len(targets)).tolist()
        return sample_rois(list(proposals.boxes.split(counts)), targets, self.settings.rois)

    def forward(
        self, features: Features, image_sizes: list[ImageSize]
    ) -> tuple[Instances[Tensor], Instances[Tensor]]:
        """Return the detections and the proposals of a batch, each sorted by image."""
        area_ratio = max(height * width for height, width in image_sizes) / _REFERENCE_AREA_PX
        max_count = round(self.settings.proposals * max(1, area_ratio))
        rpns = [rpn for rpn in (self.rpn, self.novel_rpn) if rpn is not None]
        proposals = merge_by_image(
            [
                select_proposals(rpn(features.for_rpn), image_sizes, max_count, rpn.min_objectness)
                for rpn in rpns
            ]
        )
        embeddings = map_chunks(
            lambda *chunk: self.box_head.embed(self.pool_rois(features, *chunk)),
            proposals.boxes,
            proposals.image_indices,
            chunk_size=_ROIS_PER_CHUNK,
        )
        probabilities = self.box_head.classify(embeddings).softmax(1)[:, 1:]
        probabilities[:, : self.classes.start] = 0
        rows, labels = (probabilities > _MIN_CLASS_PROBABILITY).nonzero().unbind(1)
        scores = probabilities[rows, labels]
        if self.fuses_objectness:
            scores = (scores * proposals.scores[rows]).sqrt()
        scores = scale_odds(scores, self.settings.odds_factor)
        boxes = self.box_head.refine_boxes(embeddings[rows], proposals.boxes[rows], labels + 1)
        image_indices = proposals.image_indices[rows]
        if self.settings.oriented_labels:
            boxes = clip_boxes(boxes, image_indices, image_sizes)
            oriented_boxes = self.box_head.predict_oriented_boxes(embeddings[rows], boxes)
            is_oriented = torch.isin(labels, labels.new_tensor(self.settings.oriented_labels))
            candidates = Instances.from_tensors(
                boxes, scores=scores, labels=labels, image_indices=image_indices
            )
            oriented_boxes = oriented_boxes.where(is_oriented[:, None], torch.nan)
            return apply_oriented_box_nms(candidates, oriented_boxes, self.classes.stop), proposals
        detections = apply_nms(
            boxes,
            scores,
            labels,
            image_indices,
            image_sizes=image_sizes,
            class_count=self.classes.stop,
            iou_threshold=_NMS_IOU,
        )
        return detections, proposals
