"""Faster R-CNN's four losses on labelled samples: base training, TFA, DeFRCN, and part of both papers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fsodkit.detector.branch import Features
from fsodkit.detector.model import Detector
from fsodkit.detector.neck import FPN
from fsodkit.detector.roi_heads import RoIs, compute_class_loss, get_candidate_classes
from fsodkit.detector.rpn import Losses, RPNOutput
from fsodkit.methods.base_sampling import BaseSampler
from fsodkit.runtime.device import Runtime
from fsodkit.settings.training import Part, TrainingSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from fsodkit.training.crop_groups import CropGroups, list_crop_sizes
from fsodkit.training.images import LabelledImage
from fsodkit.training.method import Batch, Method
from fsodkit.training.sample_loading import Sampler
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.schedule import MIN_CROP_PX, compute_step_count, select_crop_size

_MAX_POSITIVE_COUNT = 16
"""Of a sample, in the RPN of a novel branch. A sample of packed pseudo-labels would outweigh the shots."""
_MAX_EMPTY_FRACTION = 0.12
"""Of the samples, from images without an object."""
_INITIALIZATION_SAMPLE_COUNT = 16
_SAMPLES_PER_OBJECT = 6
_MIN_SAMPLE_COUNT = 2_000
_SAMPLE_BUDGET = 9_000
"""For up to `_BUDGET_OBJECT_COUNT` objects. It grows with the root of their number."""
_BUDGET_OBJECT_COUNT = 5_000
_MAX_SAMPLE_BUDGET = 48_000


class FirstStage(NamedTuple):
    """A labelled batch carried as far as the box head."""

    losses: Losses
    """Of the RPNs."""
    rois: RoIs
    pooled: Tensor
    """(R, C, 7, 7) features of `rois`."""


def run_first_stage(
    detector: Detector,
    batch: Batch,
    features: Features | None = None,
    novel_output: RPNOutput | None = None,
    ignored_anchors: list[Tensor] | None = None,
) -> FirstStage:
    """Compute each RPN's losses on its own classes (ST-FSOD's Eq. 2 and 3), and pool RoIs from both.

    Args:
        features: Of `batch`, where the caller has computed them.
        novel_output: Of the RPN that learns the novel classes, where the caller has run it.
        ignored_anchors: For each image, an (A,) mask of anchors that are not negatives of that RPN.
    """
    branch = detector.branch
    targets = batch.targets
    features = features or detector.compute_features(batch.images)
    novel_output = novel_output or branch.get_novel_rpn()(features.for_rpn)
    outputs = [novel_output]
    if detector.base_branch:
        losses = branch.rpn.compute_losses(
            novel_output, targets.filter_novel(), ignored_anchors, _MAX_POSITIVE_COUNT
        )
    elif branch.novel_rpn:
        outputs.insert(0, branch.rpn(features.for_rpn))
        losses = branch.rpn.compute_losses(outputs[0], targets.filter_base())
        novel_losses = branch.novel_rpn.compute_losses(novel_output, targets.filter_novel(), ignored_anchors)
        losses |= {f"novel_{name}": loss for name, loss in novel_losses.items()}
    else:
        losses = branch.rpn.compute_losses(novel_output, targets, ignored_anchors)
    rois = branch.sample_rois(outputs, targets, batch.image_sizes)
    return FirstStage(losses, rois, branch.pool_rois(features, rois.boxes, rois.image_indices))


def compute_box_head_losses(
    detector: Detector, embeddings: Tensor, rois: RoIs, candidates: Tensor | None = None, dropout: float = 0
) -> Losses:
    """Return the classification, box and any oriented box losses of the (R, D) `embeddings` of `rois`.

    Args:
        candidates: An (R, 1 + classes) mask of the classes that count as right; by default, from the labels.
        dropout: DeFRCN's, on the classifier's input alone.
    """
    box_head = detector.branch.box_head
    if candidates is None:
        candidates = get_candidate_classes(rois, detector.class_count, detector.base_class_count)
    logits = box_head.classify(embeddings, dropout)
    losses = {
        "class": compute_class_loss(logits, candidates),
        "box": box_head.compute_box_loss(embeddings, rois),
    }
    if box_head.oriented_regressor:
        losses["oriented_box"] = box_head.compute_oriented_loss(embeddings, rois)
    return losses


@torch.no_grad()
def initialize_neck(method: Method, sampler: Sampler, seed: int) -> None:
    """Adapt the random weights of a normalized neck to the backbone's maps of some samples."""
    detector = method.detector
    if isinstance(detector.branch.neck, FPN) and detector.branch.settings.neck_norm:
        samples = sampler(range(_INITIALIZATION_SAMPLE_COUNT), np.random.default_rng(seed))
        images = method.runtime.stack_images([sample.image for sample in samples])
        detector.branch.neck.standardize_laterals(detector.backbone(images))


class BaseTraining(Method):
    """Trains every part of a detector on fully labelled `images`.

    Args:
        object_count: The number of distinct objects in `images`, which sets the default schedule.
    """

    def __init__(
        self,
        detector: Detector,
        runtime: Runtime,
        settings: TrainingSettings,
        images: Sequence[LabelledImage],
        object_count: int,
    ) -> None:
        detector.set_trainable(get_args(Part))
        super().__init__(detector, runtime)
        self.settings = settings
        objects = BalancedSampler.from_classes(images, range(detector.class_count), settings.class_balance)
        self.crop_size = select_crop_size(
            settings, Instances.from_boxes(objects.boxes), MIN_CROP_PX, objects.weights
        )
        self.crop_groups = CropGroups(
            [objects], list_crop_sizes(settings.crop or MIN_CROP_PX, self.crop_size)
        )
        empty_images = [image for image in images if not len(image.instances)]
        empty_fraction = min(len(empty_images) / len(images), _MAX_EMPTY_FRACTION)
        self.sampler = BaseSampler(settings, self.crop_groups, empty_images, empty_fraction)
        sample_count = max(_SAMPLES_PER_OBJECT * object_count, _MIN_SAMPLE_COUNT)
        budget = _SAMPLE_BUDGET * math.sqrt(max(object_count / _BUDGET_OBJECT_COUNT, 1))
        self.step_count = compute_step_count(
            settings, runtime, self.crop_groups.mean_size, sample_count, min(budget, _MAX_SAMPLE_BUDGET)
        )

    def draw_small_samples(self, indices: range, rng: Generator) -> list[Sample]:
        """A `Sampler` of the smallest crops alone."""
        return [self.sampler.draw_sample(self.crop_groups.groups[0], rng) for _ in indices]

    def build_sampler(self) -> Sampler:
        return self.sampler

    def compute_losses(self, batch: Batch) -> Losses:
        losses, rois, pooled = run_first_stage(self.detector, batch)
        return losses | compute_box_head_losses(
            self.detector, self.detector.branch.box_head.embed(pooled), rois
        )
