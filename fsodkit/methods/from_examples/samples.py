"""One round's training samples. Each passes through the frozen backbone once, and trains the head often."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.dense.projection import CELL_PX
from fsodkit.methods.from_examples.heatmaps import DenseTargets, render_targets
from fsodkit.runtime.device import Runtime
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.boxes import Floats, compute_centres
from fsodkit.structures.instances import Origin
from fsodkit.structures.sample import Sample
from fsodkit.training.copy_paste import paste_objects
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.transforms import crop_random_object, crop_randomly

_EXAMPLE_FRACTION = 0.25
_FOCUS_FRACTION = 0.75
_PASTED_PSEUDO_LABEL_FRACTION = 0.3
_MAX_PASTED_COUNT = 4
_MOSAIC_SIDE = 3
"""Samples pass through the backbone side by side, since its padding would dominate one so small."""


@dataclass(frozen=True, kw_only=True)
class EmbeddedSample(Sample):
    """A sample as the head sees it."""

    features: Tensor
    """(H / 8, W / 8, D)."""
    targets: DenseTargets


class SampleSource:
    """Draws one round's samples from `shots` and from the windows `images`, with their current labels."""

    def __init__(
        self,
        shots: Sequence[Shot],
        images: Sequence[LabelledImage],
        settings: FinetuneSettings,
        crop_size: int,
    ) -> None:
        self.images = images
        self.settings = settings
        self.crop_size = crop_size
        self.shots = BalancedSampler.from_shots(shots)
        self.examples = self._select(Origin.ANNOTATION, 1) or self.shots
        self.pseudo_labels = self._select(Origin.PSEUDO_LABEL, 1)
        self.focuses = [
            sampler
            for sampler in (self.pseudo_labels, self._select(Origin.CANDIDATE), self._select(Origin.NEGATIVE))
            if sampler
        ]

    def _select(self, origin: Origin, class_balance: float = 0) -> BalancedSampler:
        parts = (image.instances for image in self.images)
        rows = [
            np.flatnonzero((p.origin == origin) & (~p.ignore | (origin == Origin.CANDIDATE))) for p in parts
        ]
        return BalancedSampler(self.images, rows, class_balance)

    def _draw_location(self, rng: Generator) -> tuple[LabelledImage, Floats | None]:
        """Return a window and a detection or reject in it, or else any window."""
        if self.focuses and rng.random() < _FOCUS_FRACTION:
            return self.focuses[rng.integers(len(self.focuses))].draw(rng)
        return self.images[int(rng.integers(len(self.images)))], None

    def draw_augmented(self, rng: Generator) -> Sample:
        """Return an example where it lies, or another location, onto which examples may be pasted."""
        settings = self.settings
        if rng.random() < _EXAMPLE_FRACTION:
            return crop_random_object(self.examples, settings, self.crop_size, rng)
        sample = crop_randomly(*self._draw_location(rng), settings, self.crop_size, rng)
        if self.focuses and rng.random() >= settings.collage:
            return sample
        use_pseudo_labels = self.pseudo_labels and rng.random() < _PASTED_PSEUDO_LABEL_FRACTION
        pasted = self.pseudo_labels if use_pseudo_labels else self.shots
        return paste_objects(sample, pasted, self.images, settings, rng, _MAX_PASTED_COUNT)

    def draw_unaugmented(
        self, features: Sequence[Tensor], class_count: int, rng: Generator
    ) -> EmbeddedSample:
        """Return a crop of one of the windows' (D, H / 8, W / 8) `features`, as prediction sees them."""
        use_example = self.examples is not self.shots and rng.random() < _EXAMPLE_FRACTION
        image, box = self.examples.draw(rng) if use_example else self._draw_location(rng)
        cells = features[next(index for index, other in enumerate(self.images) if other is image)]
        side = self.crop_size // CELL_PX
        size = np.array([image.width, image.height])
        centre = rng.uniform(0, size) if box is None else compute_centres(box)
        corner = centre / CELL_PX - side * rng.uniform(0.2, 0.8, 2)
        x, y = corner.clip(0, (size // CELL_PX - side).clip(0)).astype(int).tolist()
        cells = cells[:, y : y + side, x : x + side]
        cells = torch.nn.functional.pad(cells, (0, side - cells.shape[2], 0, side - cells.shape[1]))
        instances = image.crop(tuple(CELL_PX * n for n in (x, y, x + side, y + side))).instances
        targets = render_targets(instances, self.crop_size, class_count)
        no_pixels = np.empty((0, 0, 3), np.uint8)
        return EmbeddedSample(
            no_pixels, instances, features=cells.movedim(0, -1).contiguous(), targets=targets
        )


def embed_samples(
    samples: Sequence[Sample], detector: DenseDetector, runtime: Runtime
) -> list[EmbeddedSample]:
    """Return the square `samples`, which are of one size, with their features and targets."""
    embedded = []
    for group in batched(samples, _MOSAIC_SIDE**2, strict=False):
        tiles = [group[index % len(group)].image for index in range(_MOSAIC_SIDE**2)]
        mosaic = np.vstack([np.hstack(row) for row in batched(tiles, _MOSAIC_SIDE, strict=True)])
        with runtime.autocast():
            cells = detector.projection(detector.extract_vectors(runtime.stack_images([mosaic])))[0]
        side = cells.shape[1] // _MOSAIC_SIDE
        parts = [part for row in cells.movedim(0, -1).split(side) for part in row.split(side, 1)]
        for sample, features in zip(group, parts, strict=False):
            targets = render_targets(sample.instances, len(sample.image), detector.class_count)
            embedded.append(
                EmbeddedSample(sample.image, sample.instances, features=features, targets=targets)
            )
    return embedded
