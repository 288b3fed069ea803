"""TFA's first fine-tuning on COCO: the novel outputs are learned on the novel shots alone, then combined."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from numpy.random import Generator
from torch import nn

from fsodkit.detector.roi_heads import BoxHead, compute_class_loss, get_candidate_classes
from fsodkit.detector.rpn import Losses
from fsodkit.methods.base import FinetuneMethod
from fsodkit.methods.supervised import run_first_stage
from fsodkit.structures.sample import Sample
from fsodkit.training.loop import Trainer
from fsodkit.training.method import Batch, Method
from fsodkit.training.sample_loading import Sampler
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.transforms import crop_random_object


class NovelPretraining(Method):
    """Trains the last layers of a copy of the detector of `method`, as if it had no base classes."""

    def __init__(self, method: FinetuneMethod) -> None:
        detector = deepcopy(method.detector)
        detector.set_trainable(["box_outputs"])
        super().__init__(detector, method.runtime)
        self.settings = method.settings.model_copy(
            update={"learning_rate": method.settings.novel_learning_rate, "warmup": 0, "decay_at": ()}
        )
        self.step_count = self.settings.novel_steps
        self.crop_size = method.crop_size
        self.shots = [shot for shot in method.shots if shot.label in detector.novel_classes]
        classifier = detector.branch.box_head.classifier
        nn.init.normal_(classifier.weight[0], std=0.01)
        if classifier.bias is not None:
            nn.init.zeros_(classifier.bias[0])

    def build_sampler(self) -> Sampler:
        shots = BalancedSampler.from_shots(self.shots)

        def draw_sample(rng: Generator) -> Sample:
            sample = crop_random_object(shots, self.settings, self.crop_size, rng)
            is_novel = sample.instances.labels >= self.detector.base_class_count
            return replace(sample, instances=sample.instances[is_novel])

        return lambda indices, rng: [draw_sample(rng) for _ in indices]

    def compute_losses(self, batch: Batch) -> Losses:
        detector = self.detector
        box_head = detector.branch.box_head
        _, rois, pooled = run_first_stage(detector, batch)
        embeddings = box_head.embed(pooled)
        candidates = get_candidate_classes(rois, detector.class_count, detector.base_class_count)
        class_indices = [0, *(label + 1 for label in detector.novel_classes)]
        logits = box_head.classify(embeddings)
        return {
            "class": compute_class_loss(logits[:, class_indices], candidates[:, class_indices]),
            "box": box_head.compute_box_loss(embeddings, rois),
        }


@torch.no_grad()
def copy_novel_rows(box_head: BoxHead, source: BoxHead, base_class_count: int) -> None:
    """Copy the novel classes' rows of the classifier, and of a class-specific regressor, from `source`."""
    first_rows = {"classifier": 1 + base_class_count}
    if box_head.class_specific:
        first_rows["regressor"] = 4 * (1 + base_class_count)
    for layer, first_row in first_rows.items():
        for name, parameter in box_head.get_submodule(layer).named_parameters():
            parameter[first_row:] = source.get_parameter(f"{layer}.{name}")[first_row:]


def pretrain_novel_rows(method: FinetuneMethod, scratch: Path) -> None:
    """Initialize the novel outputs of the detector of `method` by `NovelPretraining`.

    Args:
        scratch: A directory for its checkpoint, which is created if it is missing.
    """
    pretraining = NovelPretraining(method)
    scratch.mkdir(exist_ok=True)
    Trainer(pretraining, pretraining.settings, method.settings.training_seed).train(scratch)
    detector = method.detector
    copy_novel_rows(detector.branch.box_head, pretraining.detector.branch.box_head, detector.base_class_count)
