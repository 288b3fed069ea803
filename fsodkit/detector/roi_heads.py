"""The second stage: a class and a refined box for each region of interest (RoI).

A class index counts the background as 0, so it is an object's label plus 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.detector.box_coder import decode_boxes, encode_boxes
from fsodkit.detector.boxes import compute_ioa
from fsodkit.detector.matcher import match_boxes, subsample_labels
from fsodkit.detector.oriented_box_coder import (
    ORIENTED_DELTA_COUNT,
    decode_oriented_boxes,
    encode_oriented_boxes,
)
from fsodkit.detector.roi_align import OUTPUT_SIZE
from fsodkit.detector.targets import Targets

_COSINE_SCALE = 20
_DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_ORIENTED_LOSS_WEIGHT = 1
"""A higher weight lowers the AP of the axis-aligned boxes on short schedules."""
_POSITIVE_FRACTION = 0.25
_MAX_UNMATCHED_IOU = 0.2


class RoIs(NamedTuple):
    """R RoIs of a training batch, with what the ground truth says of each."""

    boxes: Tensor
    """(R, 4)."""
    image_indices: Tensor
    """(R,)."""
    class_indices: Tensor
    """(R,); 0 for background."""
    target_boxes: Tensor
    """(R, 4) the box of the object with the highest IoU."""
    target_scores: Tensor
    """(R,) that object's score, which is under 1 for a pseudo-label."""
    unmatched: Tensor
    """(R,) has an IoU under 0.2 with every label and is not a loose box on one, so may be pseudo-labelled."""
    maybe_novel: Tensor
    """(R,) background by the labels, but possibly an unlabelled novel object."""
    target_oriented_boxes: Tensor
    """(R, 5) the oriented box of the object with the highest IoU; NaN if it has none."""


def sample_rois(proposals: list[Tensor], targets: Targets, count: int) -> RoIs:
    """Return up to `count` RoIs of each image, from its (P, 4) `proposals` and its ground-truth boxes."""
    labelled = [_label_proposals(boxes, targets, index, count) for index, boxes in enumerate(proposals)]
    rows = torch.cat([sampled for _, sampled in labelled]).nonzero()[:, 0]
    return RoIs(*(torch.cat(column)[rows] for column in zip(*(rois for rois, _ in labelled), strict=True)))


def _label_proposals(
    proposals: Tensor, targets: Targets, image_index: int, count: int
) -> tuple[RoIs, Tensor]:
    """Return every candidate of one image, and a mask of those that are sampled."""
    objects = targets.objects[image_index]
    oriented_boxes = targets.oriented_boxes[image_index]
    boxes = torch.cat([objects.boxes, proposals])
    iou, matched = match_boxes(boxes, objects.boxes)
    positive = iou >= 0.5
    target_boxes = objects.boxes[matched] if len(objects) else boxes
    mislocalized = ~positive & ((iou >= 0.3) | ((iou >= 0.1) & (compute_ioa(target_boxes, boxes) > 0.8)))
    ignored = compute_ioa(boxes[:, None], targets.ignore_boxes[image_index]).sum(1) >= 0.5
    rois = RoIs(
        boxes=boxes,
        image_indices=torch.full_like(matched, image_index),
        class_indices=(objects.labels[matched] + 1) * positive if len(objects) else matched,
        target_boxes=target_boxes,
        target_scores=objects.scores[matched] if len(objects) else iou,
        unmatched=(iou < _MAX_UNMATCHED_IOU) & ~mislocalized,
        maybe_novel=~positive & ~mislocalized & targets.partially_labelled[image_index],
        target_oriented_boxes=oriented_boxes[matched]
        if len(objects)
        else boxes.new_full((len(boxes), 5), torch.nan),
    )
    return rois, subsample_labels(positive, ~positive & ~ignored, count, _POSITIVE_FRACTION)


class TwoMLPHead(nn.Sequential):
    """Two linear layers, from pooled (R, C, 7, 7) features to (R, `width`) embeddings."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            nn.Linear(channels * OUTPUT_SIZE**2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1).flatten(1))


class BoxHead(nn.Module):
    """An embedding of each RoI, a classifier, a box regressor and, optionally, an oriented box regressor.

    Args:
        embed: From pooled (R, C, 7, 7) features to (R, `width`) embeddings.
        class_count: Without the background.
        cosine: Classify by scaled cosine similarity, as TFA does, instead of by a linear layer.
        class_specific: Regress a box for each class instead of one for all.
    """

    def __init__(
        self, embed: nn.Module, width: int, class_count: int, cosine: bool, class_specific: bool
    ) -> None:
        super().__init__()
        self.embed = embed
        self.cosine = cosine
        self.class_specific = class_specific
        self.classifier = nn.Linear(width, class_count + 1, bias=not cosine)
        self.regressor = nn.Linear(width, 4 * (class_count + 1 if class_specific else 1))
        for layer, std in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        self.oriented_regressor: nn.Linear | None = None

    def set_oriented(self, is_oriented: bool) -> None:
        """Add or remove `oriented_regressor`, which all classes share. A new one predicts the box itself."""
        if not is_oriented:
            self.oriented_regressor = None
        elif self.oriented_regressor is None:
            self.oriented_regressor = nn.Linear(self.regressor.in_features, ORIENTED_DELTA_COUNT)
            for parameter in self.oriented_regressor.parameters():
                nn.init.zeros_(parameter)

    def classify(self, embeddings: Tensor, dropout: float = 0) -> Tensor:
        """Return the (R, 1 + classes) logits of `embeddings`,
        in fp32 so that close scores keep their order."""
        with torch.autocast(embeddings.device.type, enabled=False):
            if not self.cosine:
                return self.classifier(functional.dropout(embeddings.float(), dropout))
            # Dropout ahead of the normalization would shrink the cosines in training, and not in prediction.
            directions = functional.dropout(functional.normalize(embeddings.float(), eps=1e-5), dropout)
            weight = functional.normalize(self.classifier.weight, eps=1e-5)
            return torch.func.functional_call(self.classifier, {"weight": weight}, _COSINE_SCALE * directions)

    def refine_boxes(self, embeddings: Tensor, boxes: Tensor, class_indices: Tensor) -> Tensor:
        """Return the (R, 4) regressed boxes of RoIs `boxes`, each for its class in (R,) `class_indices`."""
        return decode_boxes(
            self._predict_deltas(embeddings, class_indices) / boxes.new_tensor(_DELTA_WEIGHTS), boxes
        )

    def compute_box_loss(self, embeddings: Tensor, rois: RoIs) -> Tensor:
        """Return the L1 loss of the positive RoIs' deltas, divided by the number of all RoIs."""
        rows = rois.class_indices.nonzero()[:, 0]
        expected = encode_boxes(rois.target_boxes[rows], rois.boxes[rows]) * rois.boxes.new_tensor(
            _DELTA_WEIGHTS
        )
        predicted = self._predict_deltas(embeddings[rows], rois.class_indices[rows])
        return (predicted - expected).abs().sum() / max(len(embeddings), 1)

    def predict_oriented_boxes(self, embeddings: Tensor, boxes: Tensor) -> Tensor:
        """Return the (R, 5) oriented boxes of RoIs whose regressed boxes are (R, 4) `boxes`."""
        assert self.oriented_regressor
        return decode_oriented_boxes(self.oriented_regressor(embeddings).float(), boxes)

    def compute_oriented_loss(self, embeddings: Tensor, rois: RoIs) -> Tensor:
        """Return the L1 loss of the positive RoIs that have an oriented box, divided by the number of all."""
        assert self.oriented_regressor
        rows = ((rois.class_indices > 0) & ~rois.target_oriented_boxes[:, 0].isnan()).nonzero()[:, 0]
        expected = encode_oriented_boxes(rois.target_oriented_boxes[rows], rois.target_boxes[rows])
        predicted: Tensor = self.oriented_regressor(embeddings[rows]).float()
        return _ORIENTED_LOSS_WEIGHT * (predicted - expected).abs().sum() / max(len(embeddings), 1)

    def _predict_deltas(self, embeddings: Tensor, class_indices: Tensor) -> Tensor:
        deltas = self.regressor(embeddings).float().unflatten(1, (-1, 4))
        if self.class_specific:
            deltas = deltas.gather(1, class_indices[:, None, None].expand(-1, 1, 4))
        return deltas[:, 0]


def get_candidate_classes(rois: RoIs, class_count: int, base_class_count: int) -> Tensor:
    """Return an (R, 1 + `class_count`) mask of the classes that the labels leave possible for each RoI."""
    candidates = functional.one_hot(rois.class_indices, class_count + 1).bool()
    candidates[:, 1 + base_class_count :] |= rois.maybe_novel[:, None]
    return candidates


def compute_class_loss(logits: Tensor, candidates: Tensor) -> Tensor:
    """Return the mean of -log P(any candidate class),
    which is cross-entropy where a RoI has one candidate."""
    losses = logits.logsumexp(1) - logits.masked_fill(~candidates, -torch.inf).logsumexp(1)
    return losses.sum() / max(len(losses), 1)
