"""A cheap guess at where a detector will fire, which it learns from that detector's output on one scene.

The backbone's maps at strides 8 and 16 of an image at half the resolution cost a seventh of a prediction. A
linear probe on them is retrained as more of the scene is searched.
"""

from collections.abc import Sequence
from itertools import batched
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.runner import copy_modules
from fsodkit.runtime.device import Runtime
from fsodkit.structures.boxes import Floats
from fsodkit.structures.sample import Pixels

_LEVELS_PER_UNIT = 16
"""Features are stored as 8-bit integers."""
_IMAGES_PER_CHUNK = 8
_HARD_CELL_COUNT = 24
_RANDOM_CELL_COUNT = 24
"""With the cells of its detections, what is kept of a searched image for training."""
_MAX_NEGATIVE_TARGET = 0.3
"""A cell beside one with a higher target is not a negative."""
_STEP_COUNT = 60
_BATCH_SIZE = 128
_DROPOUT = 0.3
_PRIOR_LOGIT = -4


class Screen:
    """Scores images of one size on the CPU. Their features wait in `file`, so memory does not grow."""

    def __init__(self, detector: nn.Module, runtime: Runtime, file: IO[bytes]) -> None:
        self.backbone = copy_modules(next(part for part in detector.modules() if isinstance(part, Backbone)))
        if self.backbone.is_staged:
            self.backbone.pop_last_stage()
        self.runtime = runtime
        self.file = file
        self.image_count = 0
        self.grid = 0, 0
        width = sum(self.backbone.channels[-2:])
        self.moments = torch.zeros(2, width)
        """The sums, over the images, of each feature's mean and mean square."""
        self.weight = torch.zeros(width, requires_grad=True)
        self.bias = torch.tensor(float(_PRIOR_LOGIT), requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.weight, self.bias], 3e-3, weight_decay=0.1)
        self.generator = torch.Generator().manual_seed(0)
        self.cells: list[tuple[Tensor, Tensor, Tensor]] = []
        """For each searched image: (N, D) features, (N,) targets and (N,) weights as negatives."""

    @torch.no_grad()
    def add_images(self, images: Sequence[Pixels]) -> None:
        """Store the features of `images`, whose indices follow those of the earlier ones."""
        with self.runtime.autocast():
            maps = self.backbone(self.runtime.stack_images(images))[-2:]
        fine, coarse = (functional.layer_norm(part.float().movedim(1, -1), part.shape[1:2]) for part in maps)
        cells = torch.cat([functional.max_pool2d(fine.movedim(-1, 1), 2).movedim(1, -1), coarse], -1)
        cells = (_LEVELS_PER_UNIT * cells).round_().clamp_(-127, 127)
        self.moments += torch.stack([cells, cells.square()]).mean((2, 3)).sum(1)
        self.file.write(cells.to(torch.int8).numpy().tobytes())
        self.image_count += len(images)
        self.grid = cells.shape[1], cells.shape[2]

    def add_detections(self, image_index: int, centres_px: Floats, targets: Floats) -> None:
        """Record (N,) `targets`, from 0 to 1, at (N, 2) `centres_px` of an image. Elsewhere they are 0."""
        heat = np.zeros(self.grid, np.float32)
        columns, rows = (
            (centres_px // self.backbone.strides[-1]).astype(int).clip(0, np.flip(self.grid) - 1).T
        )
        np.maximum.at(heat, (rows, columns), targets)
        cell_targets = torch.from_numpy(heat)
        is_negative = functional.max_pool2d(cell_targets[None], 3, 1, 1).flatten() < _MAX_NEGATIVE_TARGET
        cell_targets = cell_targets.flatten()
        features = self._read_features(image_index, 1)[0]
        is_random = torch.rand(len(features), generator=self.generator) < _RANDOM_CELL_COUNT / len(features)
        logits = self._compute_logits(features).detach()
        is_hard = logits > logits.quantile(max(0, 1 - _HARD_CELL_COUNT / len(logits)))
        is_kept = is_random | is_hard | (cell_targets > 0.01)
        self.cells.append((features[is_kept], cell_targets[is_kept], is_negative[is_kept].float()))

    @torch.enable_grad()
    def train(self) -> None:
        """Update the probe. Half of its samples are detections, and a quarter its own false positives."""
        features, targets, negatives = map(torch.cat, zip(*self.cells, strict=True))
        false_positives = negatives * self._compute_logits(features).detach().sigmoid()
        parts = functional.normalize(torch.stack([targets, targets, negatives, false_positives]), p=1)
        rows = torch.multinomial(parts.sum(0), _STEP_COUNT * _BATCH_SIZE, True, generator=self.generator)
        mean, deviation = self._get_statistics()
        for batch in rows.split(_BATCH_SIZE):
            inputs = (features[batch] - mean) / deviation
            inputs *= (torch.rand(inputs.shape, generator=self.generator) >= _DROPOUT) / (1 - _DROPOUT)
            self.optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(
                inputs @ self.weight + self.bias, targets[batch]
            ).backward()
            self.optimizer.step()

    @torch.no_grad()
    def score_images(self) -> Floats:
        """Return each image's mean of its two highest logits; before `train`, how unusual its cells are."""
        mean, deviation = self._get_statistics()
        scores = []
        for indices in batched(range(self.image_count), _IMAGES_PER_CHUNK, strict=False):
            features = self._read_features(indices[0], len(indices))
            is_trained = self.weight.any()
            values = (
                self._compute_logits(features) if is_trained else ((features - mean) / deviation).norm(dim=2)
            )
            scores.append(values.topk(2).values.mean(1))
        return torch.cat(scores).double().numpy()

    def _get_statistics(self) -> tuple[Tensor, Tensor]:
        mean, mean_square = self.moments / self.image_count
        return mean, (mean_square - mean**2).clamp(min=1).sqrt()

    def _compute_logits(self, features: Tensor) -> Tensor:
        mean, deviation = self._get_statistics()
        weight = self.weight / deviation
        return features.float() @ weight - mean @ weight + self.bias

    def _read_features(self, first_index: int, count: int) -> Tensor:
        """Return the (`count`, cells, D) features of consecutive images."""
        size = self.grid[0] * self.grid[1] * len(self.weight)
        self.file.seek(first_index * size)
        values = torch.frombuffer(bytearray(self.file.read(count * size)), dtype=torch.int8)
        return values.view(count, -1, len(self.weight))
