"""The samples of fine-tuning: ST-FSOD's balanced sampling (section III-B), with copy-paste and repeats."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.sample import Sample
from fsodkit.training.copy_paste import overlay_object, paste_objects
from fsodkit.training.crop_groups import CropGroup, CropGroups
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.sample_loading import PicklableSampler
from fsodkit.training.samplers import BalancedSampler, RepeatSampler
from fsodkit.training.transforms import crop_random_object
lazy from fsodkit.detector.model import Detector

_MAX_PASTE_COUNT = 8
_MINED_FRACTION = 0.7
"""Of the novel objects that are drawn, once some have been mined."""


class FinetuneSampler(PicklableSampler):
    """Alternates between novel objects and base data or, without `balanced_sampling`, draws from all shots.

    Where the base classes have their own branch, base data is only contrast, and is one sample in four.

    Args:
        crop_sizes: The sides that a sample may have, in pixels.
        images: The training set with its labels and pseudo-labels.
        searched: Those of `images` that have been mined.
    """

    def __init__(
        self,
        detector: Detector,
        settings: FinetuneSettings,
        crop_sizes: Sequence[int],
        shots: Sequence[Shot],
        images: Sequence[LabelledImage],
        searched: Sequence[LabelledImage],
    ) -> None:
        self.settings = settings
        self.base_settings = settings.model_copy(update={"rotate": 0})
        self.period = 4 if detector.base_branch else 2
        if settings.balanced_sampling:
            shots = [shot for shot in shots if shot.label in detector.novel_classes]
        mined = BalancedSampler.from_classes(searched, detector.novel_classes, 1)
        self.base = BalancedSampler.from_classes(
            images, range(detector.base_class_count), settings.class_balance
        )
        self.backgrounds = [images[index] for index in np.unique(self.base.image_indices).tolist()]
        samplers = [BalancedSampler.from_shots(shots), mined]
        if (
            settings.balanced_sampling and not detector.base_branch
        ):  # as contrast, an object need not be whole
            samplers.append(self.base)
        self.crop_groups = CropGroups(samplers, crop_sizes)

    def __call__(self, indices: range, rng: Generator) -> list[Sample]:
        group = self.crop_groups.draw(rng)
        return [self._draw_sample(index, group, rng) for index in indices]

    def _draw_sample(self, index: int, group: CropGroup, rng: Generator) -> Sample:
        settings = self.settings
        shots, mined, *trained_base = group.samplers
        base = trained_base[0] if trained_base else self.base
        use_mined = mined and rng.random() < _MINED_FRACTION
        objects = mined if use_mined else shots
        novel = RepeatSampler(objects, settings.repeat)
        if base and settings.balanced_sampling and index % self.period == 1:
            return crop_random_object(base, self.base_settings, group.crop_size, rng)
        if base and rng.random() < settings.collage:
            background = crop_random_object(base, self.base_settings, group.crop_size, rng)
            if settings.overlay and rng.random() < settings.overlay:
                background = overlay_object(background, objects, self.backgrounds, settings, rng)
            return paste_objects(background, novel, self.backgrounds, settings, rng, _MAX_PASTE_COUNT)
        return crop_random_object(novel, settings, group.crop_size, rng)
