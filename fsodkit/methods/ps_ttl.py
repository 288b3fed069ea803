"""PS-TTL (Gao et al., 2024, Algorithm 1): a mean teacher that learns from unlabelled test images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from fsodkit.detector.branch import Branch
from fsodkit.detector.model import Detector
from fsodkit.detector.rescoring import DiscriminantRescorer
from fsodkit.detector.roi_heads import compute_class_loss
from fsodkit.detector.rpn import Losses
from fsodkit.detector.runner import BatchRunner, copy_modules
from fsodkit.methods.presence import clamp_class_scores, find_absent_classes
from fsodkit.methods.pseudo_labels import compute_best_iou, create_pseudo_labels, suppress_duplicates
from fsodkit.methods.rescorer_fitting import ExampleMemory, move_to_device
from fsodkit.methods.supervised import compute_box_head_losses, run_first_stage
from fsodkit.progress import track
from fsodkit.runtime.device import Runtime
from fsodkit.settings.ttl import TtlSettings
from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Pixels, Sample
from fsodkit.training.crop_groups import CropGroups, list_crop_sizes
from fsodkit.training.ema import create_teacher, update_ema
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.method import Batch, Method
from fsodkit.training.sample_loading import Sampler
from fsodkit.training.samplers import BalancedSampler, RepeatSampler
from fsodkit.training.schedule import MIN_CROP_PX, compute_required_crop_sizes, select_crop_size
from fsodkit.training.transforms import (
    apply_strong_augmentation,
    crop_random_object,
    crop_randomly,
    warp_whole_image,
)

_RANDOM_CROP_SCORE = 0.375
"""A random position is cropped as often as a detection with this score."""
_MIN_CROP_WITHOUT_BASE_BRANCH_PX = 288


class Examples(NamedTuple):
    """The (N, D) box-head embeddings of some objects, and their (N,) labels."""

    embeddings: Tensor
    labels: Tensor


class UnsupervisedPass(NamedTuple):
    """The student's results on one pseudo-labelled sample."""

    loss: Tensor
    hard_examples: Examples
    soft_embeddings: Tensor
    soft_logits: Tensor


def create_probability_scorer(detector: Detector) -> Detector:
    """Return a detector that shares the weights of `detector`, and scores by class probability alone."""
    scorer = copy_modules(detector)
    del scorer.rescorers[:]
    for branch in cast(list[Branch], scorer.branches):
        branch.fuses_objectness = False
        branch.settings = branch.settings.model_copy(update={"odds_factor": 1})
    return scorer


def select_pseudo_labels(
    detections: Instances, upper: float, lower: float, ignore_above: float | None
) -> Instances:
    """Section 3.4: return hard labels above `upper` and,
    above `lower`, the boxes that no better one overlaps.

    Such boxes from `ignore_above` to `lower` are returned as ignore regions.
    """
    scores = torch.from_numpy(detections.scores)
    tensors = detections.to(scores.device)
    is_hard = scores > upper
    is_soft = ~is_hard & (scores > min(lower, 1 if ignore_above is None else ignore_above))
    is_soft &= compute_best_iou(tensors, tensors[is_hard]) <= 0.5
    soft_rows = is_soft.nonzero()[:, 0][suppress_duplicates(tensors[is_soft], 0.5)]
    kept = detections[torch.cat([is_hard.nonzero()[:, 0], soft_rows]).numpy()]
    return create_pseudo_labels(kept, ignore=kept.scores <= lower)


def draw_crop_boxes(detections: Instances, count: int, rng: Generator) -> list[Floats | None]:
    """Return `count` boxes to crop around, mostly of the best `detections`. None is a random position."""
    boxes: list[Floats | None] = [*detections.boxes, None]
    weights = np.append(detections.scores, _RANDOM_CROP_SCORE) ** 4
    return [boxes[index] for index in rng.choice(len(boxes), count, p=weights / weights.sum()).tolist()]


def compute_soft_labels(embeddings: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """Eq. 5 and its softmax: return (R, 1 + classes) probabilities, with none on the background."""
    cosines = functional.cosine_similarity(embeddings[:, None], prototypes[None], dim=2)
    return functional.pad((cosines / temperature).softmax(1), (1, 0))


def compute_kl_loss(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """Eq. 6: return the KL divergence of (R, 1 + classes) `logits` from `soft_labels`, averaged over RoIs."""
    return functional.kl_div(logits.log_softmax(1), soft_labels, reduction="sum") / max(len(soft_labels), 1)


def compute_class_means(embeddings: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Eq. 7: return the (classes, D) means of (N, D) `embeddings`; zeros for a class with no example."""
    sums = embeddings.new_zeros(class_count, embeddings.shape[1]).index_add(0, labels, embeddings)
    return sums / labels.bincount(minlength=class_count).clamp(min=1)[:, None]


def update_prototypes(prototypes: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
    """Eq. 8 and 9: return `prototypes`, each moved towards its class's new mean by their similarity."""
    means = compute_class_means(embeddings, labels, len(prototypes))
    similarity = (functional.cosine_similarity(prototypes, means) + 1) / 2
    is_present = labels.bincount(minlength=len(prototypes)) > 0
    return prototypes.lerp(means, (similarity * is_present)[:, None])


class PsTtl(Method):
    """Adapts `detector`, the student, for `step_count` steps. `teacher` is the result.

    Args:
        shots: The K shots of every class.
        windows: The unlabelled images, in the order that they are learned from.
    """

    prototypes: Tensor
    """(classes, D)."""

    def __init__(
        self,
        detector: Detector,
        runtime: Runtime,
        settings: TtlSettings,
        shots: Sequence[Shot],
        windows: Sequence[LabelledImage],
        step_count: int,
    ) -> None:
        super().__init__(detector, runtime)
        self.settings = settings
        self.windows = windows
        self.step_count = step_count
        instances = Instances.concatenate([shot.image.instances for shot in shots])
        trained = instances[instances.labels >= detector.branch.classes.start]
        self.small_crop_size = settings.crop or (
            MIN_CROP_PX if detector.base_branch else _MIN_CROP_WITHOUT_BASE_BRANCH_PX
        )
        self.crop_size = select_crop_size(settings, trained, self.small_crop_size)
        if settings.partial_labels:
            shots = [
                replace(s, image=s.image.mark_partially_labelled(detector.base_class_count)) for s in shots
            ]
        self.shots = shots

        detector.set_trainable(settings.trains)
        self.teacher = create_teacher(detector)
        self.teacher_runner = BatchRunner(self.teacher, runtime)
        scorer = create_probability_scorer(self.teacher) if settings.score == "probability" else self.teacher
        self.pseudo_label_runner = BatchRunner(scorer, runtime)
        rescorer = self.teacher.get_rescorer(DiscriminantRescorer)
        self.memory = None
        if rescorer and settings.additions and settings.prototypes == "dynamic":
            self.memory = ExampleMemory(rescorer, shots, runtime, settings.is_overhead)
        labels = torch.tensor([shot.label for shot in shots], device=runtime.device)
        embeddings = torch.cat([self._embed_shot(shot) for shot in shots])
        self.register_buffer("prototypes", compute_class_means(embeddings, labels, detector.class_count))

        self.absent_classes: list[int] = []
        """The novel classes that get no pseudo-label."""
        if settings.sure is not None:
            pending = track(windows, "Checking which novel classes are present")
            detections = (self.pseudo_label_runner([window.read()])[0].detections for window in pending)
            self.absent_classes = find_absent_classes(
                detections, detector.novel_classes, settings.upper, settings.sure
            )

    @torch.no_grad()
    def _embed_shot(self, shot: Shot) -> Tensor:
        branch = self.detector.branch
        images, boxes, image_indices = move_to_device(shot.image.read(), shot.box[None], self.runtime)
        with self.runtime.autocast():
            pooled = branch.pool_rois(self.detector.compute_features(images), boxes, image_indices)
            return branch.box_head.embed(pooled).float()

    def build_sampler(self) -> Sampler:
        """Draw the unlabelled windows of a pass, followed by `shot_views` samples of the shots for each."""
        settings = self.settings
        trained_shots = [shot for shot in self.shots if shot.label in self.detector.branch.classes]
        sampler = BalancedSampler.from_shots(trained_shots, settings.class_balance)
        crop_groups = CropGroups([sampler], list_crop_sizes(self.small_crop_size, self.crop_size))

        def draw_samples(indices: range, rng: Generator) -> list[Sample]:
            windows = [self.windows[index % len(self.windows)] for index in indices]
            shot_count = settings.shot_views * len(indices)
            group = crop_groups.draw(rng)
            shots = RepeatSampler(group.samplers[0], settings.repeat)
            shot_samples = [
                crop_random_object(shots, settings, group.crop_size, rng) for _ in range(shot_count)
            ]
            return [*(Sample(window.read(), window.instances) for window in windows), *shot_samples]

        return draw_samples

    def create_student_samples(self, pixels: Pixels, rng: Generator) -> list[Sample]:
        """Return the student's samples of an unlabelled window, with the teacher's pseudo-labels."""
        settings = self.settings
        if settings.student_view != "turned":
            pixels = warp_whole_image(
                LabelledImage.from_array(pixels, Instances.from_boxes()), settings, rng
            ).image
        lower = settings.lower if settings.kl_weight else settings.upper
        detections = clamp_class_scores(
            self.pseudo_label_runner([pixels])[0].detections, self.absent_classes, lower
        )
        pseudo_labels = select_pseudo_labels(detections, settings.upper, lower, settings.ignore_above)
        if self.memory:
            is_hard = ~pseudo_labels.ignore & (pseudo_labels.scores > settings.upper)
            self.memory.add_examples(pixels, pseudo_labels[is_hard])
        if settings.student_view == "weak":
            return [Sample(pixels, pseudo_labels)]
        if settings.student_view == "strong":
            return [Sample(apply_strong_augmentation(pixels, rng), pseudo_labels)]
        image = LabelledImage.from_array(pixels, pseudo_labels)
        if not settings.student_crops:
            return [warp_whole_image(image, settings, rng)]
        trained = detections[detections.labels >= self.detector.branch.classes.start]
        boxes = draw_crop_boxes(trained, settings.student_crops, rng)
        return [crop_randomly(image, box, settings, self._select_crop_size(box), rng) for box in boxes]

    def _select_crop_size(self, box: Floats | None) -> int:
        is_large = box is not None and compute_required_crop_sizes(box) > self.small_crop_size
        return self.crop_size if is_large else self.small_crop_size

    def run_supervised_pass(self, batch: Batch) -> tuple[Tensor, Examples]:
        """Eq. 3: return the summed loss on samples of the shots, and their positive RoIs."""
        losses, rois, pooled = run_first_stage(self.detector, batch)
        embeddings = self.detector.branch.box_head.embed(pooled)
        losses |= compute_box_head_losses(self.detector, embeddings, rois)
        positive = rois.class_indices > 0
        return torch.stack(list(losses.values())).sum(), Examples(
            embeddings[positive], rois.class_indices[positive] - 1
        )

    def run_unsupervised_pass(self, batch: Batch) -> UnsupervisedPass:
        """Eq. 2, which has no regression term, on the RoIs that have no soft label."""
        box_head = self.detector.branch.box_head
        rpn_losses, rois, pooled = run_first_stage(self.detector, batch)
        embeddings = box_head.embed(pooled)
        logits = box_head.classify(embeddings)
        positive = rois.class_indices > 0
        is_soft = positive & (rois.target_scores <= self.settings.upper)
        is_hard = positive & ~is_soft
        candidates = functional.one_hot(rois.class_indices, self.detector.class_count + 1).bool()
        objectness_loss = sum(loss for name, loss in rpn_losses.items() if name.endswith("score"))
        return UnsupervisedPass(
            loss=compute_class_loss(logits[~is_soft], candidates[~is_soft]) + objectness_loss,
            hard_examples=Examples(embeddings[is_hard], rois.class_indices[is_hard] - 1),
            soft_embeddings=embeddings[is_soft],
            soft_logits=logits[is_soft],
        )

    def compute_losses(self, batch: Batch) -> Losses:
        """Lines 4 to 9 of Algorithm 1. The sum of the losses is Eq. 10."""
        settings = self.settings
        window_count = len(batch.samples) // (1 + settings.shot_views)
        windows = batch.samples[:window_count]
        samples = [
            sample for window in windows for sample in self.create_student_samples(window.image, batch.rng)
        ]
        passes = [self.run_unsupervised_pass(replace(batch, samples=[sample])) for sample in samples]
        supervised_loss, shot_examples = self.run_supervised_pass(
            replace(batch, samples=batch.samples[window_count:])
        )
        if settings.prototypes == "dynamic":
            examples = [shot_examples, *(result.hard_examples for result in passes)]
            embeddings = torch.cat([part.embeddings for part in examples]).detach().float()
            self.prototypes = update_prototypes(
                self.prototypes, embeddings, torch.cat([part.labels for part in examples])
            )
        soft_embeddings = torch.cat([result.soft_embeddings for result in passes]).detach().float()
        soft_labels = compute_soft_labels(soft_embeddings, self.prototypes, settings.temperature)
        soft_logits = torch.cat([result.soft_logits for result in passes])
        return {
            "supervised": settings.supervised_weight * supervised_loss,
            "pseudo": settings.pseudo_weight * torch.stack([result.loss for result in passes]).mean(),
            "kl": settings.kl_weight * compute_kl_loss(soft_logits, soft_labels),
        }

    def after_step(self, step: int) -> None:
        """Eq. 4: update the EMA teacher."""
        momentum = 1 - 2 / max(self.step_count, 4) if self.settings.ema is None else self.settings.ema
        update_ema(self.teacher, self.detector, momentum)
