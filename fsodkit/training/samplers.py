"""Choosing the objects that training samples are cropped around."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.random import Generator

from fsodkit.structures.boxes import Floats, Ints, compute_sizes
from fsodkit.structures.instances import Instances, Origin
from fsodkit.training.images import LabelledImage, Shot

_MAX_GAP = 0.15
"""On each side of a repeated object, as a fraction of its width."""


class ObjectSampler(Protocol):
    """A source of random objects."""

    def draw(self, rng: Generator) -> tuple[LabelledImage, Floats]:
        """Return an image, and the (4,) box of an object in it."""


class BalancedSampler:
    """Draws objects so that no image or class dominates. It is false if it has none.

    Args:
        images: Where the objects are.
        rows: For each image, the rows of its instances to draw from.
        class_balance: 0 draws images evenly, and 1 draws classes evenly.
    """

    def __init__(self, images: Sequence[LabelledImage], rows: Sequence[Ints], class_balance: float) -> None:
        empty = np.empty(0, int)
        self.images = images
        self.image_indices = np.repeat(np.arange(len(images)), np.array([len(part) for part in rows], int))
        self.rows = np.concatenate([empty, *rows])
        labels = [image.instances.labels[part] for image, part in zip(images, rows, strict=True)]
        _, class_indices = np.unique(np.concatenate([empty, *labels]), return_inverse=True)
        weights = 1 / np.bincount(self.image_indices)[self.image_indices]
        weights /= np.bincount(class_indices, weights)[class_indices] ** class_balance
        self._set_weights(weights)
        boxes = [image.instances.boxes[part] for image, part in zip(images, rows, strict=True)]
        self.boxes = np.concatenate([np.empty((0, 4)), *boxes])
        """(N, 4) of the objects, in the order of `weights`."""

    def _set_weights(self, weights: Floats) -> None:
        self.weights = weights / weights.sum()
        """(N,) the probability of each object."""
        self.cumulative_weights = weights.cumsum() / weights.sum()

    def replace_weights(self, weights: Floats) -> Self:
        """Return a sampler of the same objects whose probabilities are proportional to the (N,) `weights`."""
        sampler = copy(self)
        sampler._set_weights(weights)
        return sampler

    @classmethod
    def from_classes(cls, images: Sequence[LabelledImage], classes: range, class_balance: float) -> Self:
        """Return a sampler of the objects whose label is in `classes`."""
        rows = []
        for instances in (image.instances for image in images):
            is_selected = (instances.labels >= classes.start) & (instances.labels < classes.stop)
            rows.append(
                np.flatnonzero(is_selected & ~instances.ignore & (instances.origin != Origin.NEGATIVE))
            )
        return cls(images, rows, class_balance)

    @classmethod
    def from_shots(cls, shots: Sequence[Shot], class_balance: float = 1) -> Self:
        """Return a sampler of `shots`."""
        return cls([shot.image for shot in shots], [np.array([shot.row]) for shot in shots], class_balance)

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, rng: Generator) -> tuple[LabelledImage, Floats]:
        index = min(int(self.cumulative_weights.searchsorted(rng.random())), len(self) - 1)
        image = self.images[int(self.image_indices[index])]
        return image, image.instances.boxes[self.rows[index]]


@dataclass(frozen=True)
class RepeatSampler:
    """Gives `fraction` of the objects of `sampler` as rows of two or three copies, long sides together.

    Courts, tanks and parked vehicles stand so, and a detector that has seen an object only alone predicts
    one box around a row of them.
    """

    sampler: ObjectSampler
    fraction: float

    def draw(self, rng: Generator) -> tuple[LabelledImage, Floats]:
        image, box = self.sampler.draw(rng)
        if not self.fraction or rng.random() >= self.fraction:
            return image, box
        size = compute_sizes(box)
        axis = int(np.argmin(size * rng.uniform(0.8, 1.25, 2)))
        count = int(rng.integers(2, 4))
        return repeat_object(image, box, axis, count, rng.uniform(0, _MAX_GAP) * size[axis])


def repeat_object(
    image: LabelledImage, box: Floats, axis: int, count: int, gap_px: float
) -> tuple[LabelledImage, Floats]:
    """Repeat the strip of `image` through `box`, with `gap_px` on each side, `count` times along `axis`.

    Returns:
        The longer image, and the (4,) box around the row of copies.
    """
    length = (image.width, image.height)[axis]
    strip_start = max(int(box[axis] - gap_px), 0)
    strip_end = min(int(np.ceil(box[2 + axis] + gap_px)), length)
    pixels = []
    instances = []
    offset = [0, 0]
    for start, end in [(0, strip_end), *[(strip_start, strip_end)] * (count - 2), (strip_start, length)]:
        part = image.crop((0, start, image.width, end) if axis else (start, 0, end, image.height))
        pixels.append(part.read())
        instances.append(part.instances.translate(*offset))
        offset[axis] += end - start
    row_box = box.copy()
    row_box[2 + axis] += (count - 1) * (strip_end - strip_start)
    longer = LabelledImage.from_array(np.concatenate(pixels, 1 - axis), Instances.concatenate(instances))
    return replace(longer, partially_labelled=image.partially_labelled), row_box
