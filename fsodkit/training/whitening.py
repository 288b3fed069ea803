"""AdamW that is not dominated by the few directions in which all of a layer's inputs agree.

After base training, all but the base classes are nearly identical to the heads: the cosine between an
airplane's features and bare background's is over 0.9. That shared component dominates each gradient, and what
separates them is learned slowly. So each layer tracks the principal directions of its inputs, and damps them
to the power of the weakest tracked, both before Adam's scaling and after it.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.runtime.distributed import all_reduce

_DIRECTION_COUNT = 32
_MAX_PATCH_COUNT = 192
"""Of a convolution's input, in each pass. A linear layer gives up to four times as many rows."""
_AVERAGING_STEPS = 10
_WHITENED_LR_FACTOR = 2
"""A whitened layer can take a longer step without those directions."""
_BETAS = (0.9, 0.999)
_EPS = 1e-8


def sample_input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return (N, D) vectors that the weights of `layer` multiply: rows, or channels-last patches."""
    if not isinstance(layer, nn.Conv2d):
        rows = inputs.flatten(0, -2)
        return rows[:: 1 + len(rows) // (4 * _MAX_PATCH_COUNT)].clone()
    height, width = layer.kernel_size
    if inputs.shape[2] < height or inputs.shape[3] < width:
        inputs = functional.pad(inputs, (0, width, 0, height))
    patches = inputs.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 4, 5, 1)
    count = min(_MAX_PATCH_COUNT, 1 + patches.shape[:3].numel() // 4)
    indices = tuple(torch.randint(size, (count,), device=inputs.device) for size in patches.shape[:3])
    return patches[indices].flatten(1)


def update_preconditioner(rows: Tensor, state: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """Take a step of subspace iteration on the running second moment of (N, D) input `rows`.

    Returns:
        The function that damps the principal directions in each row of an (M, D) matrix.
    """
    if "basis" not in state:
        start = torch.randn(rows.shape[1], _DIRECTION_COUNT, generator=torch.Generator().manual_seed(0))
        state["basis"] = torch.linalg.qr(all_reduce(rows.T @ (rows @ start.to(rows)))).Q
        state["product"] = torch.zeros_like(state["basis"])
    product = all_reduce(rows.T @ (rows @ state["basis"]))
    state["product"].lerp_(product, 1 / min(state["step"], _AVERAGING_STEPS))
    basis, triangle = torch.linalg.qr(state["product"])
    basis = torch.where(triangle.diagonal() < 0, -basis, basis)
    state["basis"] = basis
    powers = triangle.diagonal().abs() + 1e-20
    corrections = (powers[-4:].mean() / powers).clamp(max=1).sqrt() - 1
    return lambda matrix: matrix.addmm(matrix @ basis * corrections, basis.T)


class WhitenedAdamW(torch.optim.Optimizer):
    """Whitens the wide linear and convolution layers of `model`. Each group needs `lr` and `weight_decay`."""

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module) -> None:
        super().__init__(groups, {})
        self.inputs: dict[Tensor, list[Tensor]] = defaultdict(list)
        for layer in model.modules():
            is_dense = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
            weight: Any = getattr(layer, "weight", None)
            is_trained = isinstance(weight, nn.Parameter) and weight.requires_grad
            if is_dense and is_trained and weight[0].numel() >= 2 * _DIRECTION_COUNT:
                layer.register_forward_pre_hook(partial(self._record_inputs, weight))

    def _record_inputs(self, weight: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            self.inputs[weight].append(sample_input_rows(layer, inputs[0].detach()).float())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    self._update_parameter(parameter, parameter.grad, group["lr"])
        self.inputs.clear()

    def _update_parameter(self, weight: Tensor, gradient: Tensor, learning_rate: float) -> None:
        state = self.state[weight]
        inputs = self.inputs.get(weight)
        if weight.ndim > 1:
            weight = weight.movedim(1, -1)
            gradient = gradient.movedim(1, -1).flatten(1)
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        state["step"] += 1
        precondition = update_preconditioner(torch.cat(inputs), state) if inputs else lambda matrix: matrix
        gradient = precondition(gradient)
        state["exp_avg"].lerp_(gradient, 1 - _BETAS[0])
        state["exp_avg_sq"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        bias_corrections = [1 - beta ** state["step"] for beta in _BETAS]
        update = precondition(
            state["exp_avg"] / (state["exp_avg_sq"] / bias_corrections[1]).sqrt_().add_(_EPS)
        )
        step_size = learning_rate * (_WHITENED_LR_FACTOR if inputs else 1) / bias_corrections[0]
        # torch refuses an `alpha` that overflows. The loop should report the divergence instead.
        weight.sub_(update.view(weight.shape), alpha=min(step_size, torch.finfo(weight.dtype).max))
