"""The optimizer of a detector's trainable parameters."""

import torch
from torch import Tensor

from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.errors import InputError
from fsodkit.settings.training import TrainingSettings
from fsodkit.training.muon import Muon
from fsodkit.training.whitening import WhitenedAdamW


def build_optimizer(detector: Detector | DenseDetector, settings: TrainingSettings) -> torch.optim.Optimizer:
    """Return the optimizer that `settings` names. Each group's `lr_factor` multiplies the learning rate."""
    pretrained = set(detector.backbone.parameters())
    if isinstance(detector, Detector) and detector.branch.settings.neck == "c4":
        pretrained |= set(detector.branch.box_head.embed.parameters())
    decoupling_factors = _get_decoupling_factors(detector) if settings.optimiser != "sgd" else {}
    parameters: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in detector.parameters():
        if parameter.requires_grad:
            lr_factor = settings.backbone_rate if parameter in pretrained else 1
            lr_factor *= decoupling_factors.get(parameter, 1)
            weight_decay = settings.weight_decay if parameter.ndim > 1 else 0
            parameters.setdefault((lr_factor, weight_decay), []).append(parameter)
    if not parameters:
        raise InputError(
            "No part in `trains` can learn. The backbone does only with keep_base=false in finetune."
        )
    groups = [
        {"params": group, "lr_factor": lr_factor, "weight_decay": weight_decay}
        for (lr_factor, weight_decay), group in parameters.items()
    ]
    if settings.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, foreach=True)
    if settings.optimiser == "whitened":
        return WhitenedAdamW(groups, detector)
    if settings.optimiser == "muon":
        return Muon(groups)
    return torch.optim.AdamW(groups, fused=True)


def _get_decoupling_factors(detector: Detector | DenseDetector) -> dict[Tensor, float]:
    """Return the gradient scale of each parameter ahead of the gradient-decoupled layers.

    An optimizer that normalizes its updates cancels this scale, so it must be applied to the learning rate.
    """
    if not isinstance(detector, Detector):
        return {}
    branch = detector.branch
    scale = max(branch.settings.proposer_gradient, branch.settings.box_gradient)
    return dict.fromkeys([*detector.backbone.parameters(), *branch.neck.parameters()], scale)
