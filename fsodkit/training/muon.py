"""Muon (Jordan et al., 2024): momentum whose update matrix is orthogonalized.

It trains a new head in a fraction of AdamW's steps. torch's own `Muon` takes no convolution weights, and
computes in bf16, which most CPUs emulate slowly.
"""

from typing import Any

import torch
from torch import Tensor

_MIN_SIDE = 32
_MOMENTUM = 0.9
_LR_FACTOR = 5
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 4


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return the (M, N) `matrix` with each singular value that is not negligible moved to about 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.AdamW):
    """Muon for weights with at least 32 outputs and 64 inputs, and AdamW for the other parameters."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate = _LR_FACTOR * group["lr"]
            for weight in group["params"]:
                if (
                    weight.grad is None
                    or weight.ndim < 2
                    or len(weight) < _MIN_SIDE
                    or weight[0].numel() < 2 * _MIN_SIDE
                ):
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
                update = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                weight.mul_(1 - rate * group["weight_decay"])
                weight.sub_(rate * orthogonalize(update.flatten(1)).view(weight.shape))
                weight.grad = None
        super().step()
