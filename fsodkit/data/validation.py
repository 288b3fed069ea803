"""Scoring a detector during training, on a fixed sample of the validation scenes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.store import Artifact
from fsodkit.data.reader import ImageReader
from fsodkit.data.scoring import compute_class_curves, sample_windows, select_by_class
from fsodkit.evaluation.matching import compute_all_point_ap
from fsodkit.evaluation.pairing import match_class_indices, remap_indices
from fsodkit.structures.prediction import Runner
from fsodkit.training.images import LabelledImage

_WINDOW_PX = 640
_OVERLAP_PX = 128
_MAX_SCENE_COUNT = 300


def has_validation_scenes(splits: Artifact) -> bool:
    """Return whether the held-out scenes of `splits` are validation scenes, as opposed to test scenes."""
    return bool(splits.manifest.settings.get("validation_fraction"))


@dataclass(frozen=True)
class SampleValidator:
    """A `Validator` that gives the AP50 of `runner` on windows of the validation scenes of `splits`.

    Args:
        card: The scale, bands and classes of the detector.
        budget_px: The area of the sample, in model pixels. It has at least one window for each class.
    """

    runner: Runner
    splits: Artifact
    card: ModelCard
    budget_px: float

    @cached_property
    def windows(self) -> list[LabelledImage]:
        """The sample, with labels that index the classes of `card`."""
        dataset = read_splits(self.splits.path).filter_subset("test")
        image_count = len(dataset.images)
        label_map = match_class_indices(dataset.classes, self.card.classes)
        instances = remap_indices(dataset.instances, np.arange(image_count), label_map)
        selected = select_by_class(
            instances.split_by_image(image_count), np.ones(image_count), _MAX_SCENE_COUNT
        )
        dataset = replace(dataset, instances=instances)
        dataset = dataset.filter_images(np.isin(np.arange(image_count), selected))
        # A reader of its own, because the sampler's thread is using the training reader.
        windows = ImageReader(self.card).split_dataset(dataset, _WINDOW_PX, _OVERLAP_PX)
        return sample_windows(windows, self.budget_px)

    def __call__(self) -> dict[str, float]:
        """Return `base_ap50` and `novel_ap50` as fractions, each only if the sample has such an object."""
        classes = self.card.classes
        aps: dict[str, list[float]] = {}
        for label, curve in compute_class_curves(self.runner, self.windows, len(classes)).items():
            name = "novel_ap50" if classes[label] in self.card.novel else "base_ap50"
            aps.setdefault(name, []).append(compute_all_point_ap(curve))
        return {name: float(np.mean(values)) for name, values in aps.items()}
