"""The samples of base training: crops around the labelled objects, and some of the images without any."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.sample import Sample
from fsodkit.training.crop_groups import CropGroup, CropGroups
from fsodkit.training.images import LabelledImage
from fsodkit.training.sample_loading import PicklableSampler
from fsodkit.training.transforms import crop_random_object, crop_randomly


@dataclass(frozen=True)
class BaseSampler(PicklableSampler):
    """Draws `empty_fraction` of its samples from `empty_images`, and the others from `crop_groups`."""

    settings: TrainingSettings
    crop_groups: CropGroups
    empty_images: Sequence[LabelledImage]
    empty_fraction: float

    def __call__(self, indices: range, rng: Generator) -> list[Sample]:
        group = self.crop_groups.draw(rng)
        return [self.draw_sample(group, rng) for _ in indices]

    def draw_sample(self, group: CropGroup, rng: Generator) -> Sample:
        """Return one sample with the crop size of `group`."""
        if rng.random() < self.empty_fraction:
            image = self.empty_images[int(rng.integers(len(self.empty_images)))]
            return crop_randomly(image, None, self.settings, group.crop_size, rng)
        return crop_random_object(group.samplers[0], self.settings, group.crop_size, rng)
