"""The one training loop. A `Method` supplies its samples, its losses and what it freezes."""

import io
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fsodkit.artifacts.files import write_atomically
from fsodkit.errors import FsodkitError
from fsodkit.progress import track
from fsodkit.runtime import distributed
from fsodkit.settings.training import TrainingSettings
from fsodkit.training.method import Batch, Method
from fsodkit.training.monitor import Monitor
from fsodkit.training.optimizer import build_optimizer
from fsodkit.training.sample_loading import Passes, StepSampler, prefetch_steps, select_worker_count
from fsodkit.training.schedule import compute_learning_rate

log = logging.getLogger(__name__)

type History = list[dict[str, float]]
"""Each step's losses and gradient norm."""

CHECKPOINT_SECONDS = 45.0
_GRADIENT_KEY = "gradient"
_SMOOTHING_STEPS = 20


class Trainer:
    """Runs `method` under `settings`.

    Randomness depends only on `seed`, the step and the accumulation pass. So a resumed run needs no saved
    random state, and N processes take the step that one process takes in N passes.
    """

    def __init__(self, method: Method[Any], settings: TrainingSettings, seed: int) -> None:
        self.method = method.to(method.runtime.device)
        self.settings = settings
        self.seed = seed
        self.optimizer = build_optimizer(method.detector, settings)
        self.history: History = []
        self.seconds = 0.0
        self._model: nn.Module = method
        if distributed.is_distributed():
            self._model = DistributedDataParallel(method, find_unused_parameters=True)

    def train(
        self,
        scratch: Path,
        *,
        stop_step: int | None = None,
        before_step: Callable[[int], None] = lambda step: None,
        monitor: Monitor | None = None,
    ) -> dict[str, Any]:
        """Train to `stop_step`, by default the schedule's end, from any checkpoint in `scratch`.

        Args:
            monitor: Receives each step's losses.

        Returns:
            The run's fields for the artifact's summary.
        """
        method = self.method
        checkpoint = scratch / f"checkpoint-of-{method.step_count}.pt"
        if checkpoint.exists():
            self._load_checkpoint(checkpoint)
        saved_at = time.monotonic()
        refresh_steps = method.get_refresh_steps()
        steps = range(len(self.history), method.step_count if stop_step is None else stop_step)
        description = f"Training from step {steps.start}" if steps.start else "Training"
        with monitor.open(steps) if monitor else nullcontext(), ExitStack() as loaders:
            for step in track(steps, description, get_status=self.format_losses):
                before_step(step)
                if step in refresh_steps:
                    loaders.close()
                    method.refresh_data(step)
                if step in refresh_steps or step == steps.start:
                    stop = min(later for later in (*refresh_steps, steps.stop) if later > step)
                    loader = loaders.enter_context(closing(self._prefetch_steps(range(step, stop))))
                started = time.monotonic()
                base_class_count = method.detector.base_class_count
                batches = [Batch(*drawn, method.runtime, base_class_count) for drawn in next(loader)]
                self.history.append(self.run_step(batches, step))
                self.seconds += time.monotonic() - started
                if monitor:
                    monitor.record_step(step + 1, self._get_scalars(step))
                if distributed.is_main_process() and time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    self._save_checkpoint(checkpoint)
                    saved_at = time.monotonic()
        if self.history:
            log.info("Trained for %d steps: %s", len(self.history), self.format_losses())
        return {
            "tensorboard": monitor and monitor.directory.name,
            "steps": len(self.history),
            "seconds_per_step": self.seconds / len(self.history) if self.history else None,
            "device": str(method.runtime.device),
            "precision": "bf16" if method.runtime.bf16 else "fp32",
        }

    def format_losses(self) -> str:
        """Return the total loss and each of its terms, averaged over the latest steps."""
        recent = self.history[-_SMOOTHING_STEPS:]
        names = [name for name in recent[-1] if name != _GRADIENT_KEY]
        means = {name: fmean(values[name] for values in recent) for name in names}
        terms = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
        return f"loss {sum(means.values()):.3f} ({terms})"

    def _get_scalars(self, step: int) -> dict[str, float]:
        """Return the losses, gradient norm and learning rate of `step`, by TensorBoard tag."""
        values = self.history[step]
        losses = {f"loss/{name}": value for name, value in values.items() if name != _GRADIENT_KEY}
        return losses | {
            "loss/total": sum(losses.values()),
            "optimizer/gradient_norm": values[_GRADIENT_KEY],
            "optimizer/learning_rate": compute_learning_rate(self.settings, step, self.method.step_count),
        }

    def _prefetch_steps(self, steps: range) -> Generator[Passes]:
        """Return this process's accumulation passes of each of `steps`, from a new sampler."""
        settings = self.settings
        pass_indices = distributed.get_shard(range(settings.accumulate))
        sampler = StepSampler(self.method.build_sampler(), settings, self.seed, pass_indices)
        device_type = self.method.runtime.device.type
        worker_count = select_worker_count(settings.workers, device_type, distributed.get_local_world_size())
        return prefetch_steps(sampler, steps, worker_count)

    def run_step(self, batches: list[Batch], step: int) -> dict[str, float]:
        """Take one optimizer step on `batches`. Return its mean losses and its gradient norm."""
        losses = self._accumulate_gradients(batches)
        max_norm = self.settings.clip or math.inf
        losses[_GRADIENT_KEY] = nn.utils.clip_grad_norm_(self.method.detector.parameters(), max_norm)
        means = np.mean(distributed.all_gather(torch.stack(list(losses.values())).tolist()), 0)
        values = dict(zip(losses, means.tolist(), strict=True))
        if non_finite := [name for name, value in values.items() if not math.isfinite(value)]:
            raise FsodkitError(
                f"Training diverged at step {step + 1}: {', '.join(non_finite)} not finite. "
                f"No model was written. "
                f"Try --set learning_rate={self.settings.learning_rate / 10:g}, or --set precision=fp32."
            )
        learning_rate = compute_learning_rate(self.settings, step, self.method.step_count)
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr_factor"] * learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.method.after_step(step)
        return values

    def _accumulate_gradients(self, batches: list[Batch]) -> dict[str, Tensor]:
        model = self._model
        means: dict[str, Tensor] = {}
        for batch in batches:
            torch.manual_seed(int(batch.rng.integers(2**62)))
            is_last = batch is batches[-1]
            with (
                model.no_sync()
                if isinstance(model, DistributedDataParallel) and not is_last
                else nullcontext()
            ):
                with self.method.runtime.autocast():
                    losses = model(batch)
                (torch.stack(list(losses.values())).sum() / len(batches)).backward()
            for name, loss in losses.items():
                means[name] = means.get(name, 0) + loss.detach() / len(batches)
        return means

    def _save_checkpoint(self, path: Path) -> None:
        state = {
            "method": self.method.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
            "seconds": self.seconds,
        }
        # Through a buffer, because torch reports a full disk as a RuntimeError that names no cause.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_atomically(path, buffer.getvalue())

    def _load_checkpoint(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        self.method.load_state_dict(state["method"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = state["history"]
        self.seconds = state["seconds"]
