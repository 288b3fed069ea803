"""The shots and images that `finetune` hands to a method."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.data.reader import ImageReader
from fsodkit.structures.boxes import Ints
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.polygons import Polygons
from fsodkit.training.images import LabelledImage, Shot, compute_class_medians
from fsodkit.training.window_selection import select_windows

_TARGET_OBJECT_PX = 44
_MIN_OBJECT_PX = 20
_MAX_SCALE = 3
_SHARED_SCALE_OBJECT_PX = (16, 256)
"""The median sizes of an added class that can be learned at the scale of the existing classes."""
_MAX_UNLABELLED_IMAGES = 100
_SAMPLED_WINDOW_PX = 448
_SAMPLED_OVERLAP_PX = 32


@dataclass(frozen=True)
class FewShotData:
    """The `FinetuneData` of a workspace's artifacts.
    Its datasets hold no novel label but those of the shots."""

    reader: ImageReader
    scenes: Dataset
    """The whole training scenes, from which shots are cropped."""
    images: Dataset
    """The scenes, or their tiles."""
    shot_ids: Ints
    rejects: Instances
    """Boxes in `images` that the user marked as false positives."""
    complete_areas: Mapping[str, Polygons] = frozendict()
    """By scene path, one row in its pixels: where the user marked every object."""

    def crop_shots(self, margin_px: int) -> list[Shot]:
        """Return each shot whole, from its scene, with `margin_px` model pixels of its surroundings."""
        instances = self.scenes.instances
        selected = instances[np.isin(instances.ids, self.shot_ids)]
        selected = selected[
            np.argsort(selected.boxes[:, 1], kind="stable")
        ]  # a PNG is slow to read backwards
        shots = []
        for index in np.unique(selected.image_indices).tolist():
            scene = self.scenes.images[index]
            image = self.reader.open_image(
                scene, instances[instances.image_indices == index], self.complete_areas.get(scene.path)
            )
            for shot_id in selected.ids[selected.image_indices == index].tolist():
                shots.append(
                    Shot(self.reader.cache_image(Shot(image, shot_id).crop(margin_px).image), shot_id)
                )
        return shots

    def load_windows(self) -> list[LabelledImage]:
        """Return every training image, in windows."""
        return self.reader.split_dataset(self.images)

    def sample_windows(self, budget_px: float, rng: Generator) -> list[LabelledImage]:
        """Return small windows with about `budget_px` pixels, of the labelled images and of some others."""
        negatives = replace(self.rejects, origin=np.full_like(self.rejects.origin, Origin.NEGATIVE))
        instances = Instances.concatenate([self.images.instances, negatives])
        is_selected = np.array([image.path in self.complete_areas for image in self.images.images])
        is_selected[instances.image_indices] = True
        is_selected[rng.permutation(len(is_selected))[:_MAX_UNLABELLED_IMAGES]] = True
        selected = replace(self.images, instances=instances).filter_images(is_selected)
        windows = self.reader.split_dataset(
            selected, _SAMPLED_WINDOW_PX, _SAMPLED_OVERLAP_PX, self.complete_areas
        )
        return select_windows(windows, budget_px, rng)


def select_scale(shots: list[Shot]) -> float:
    """Return the scale that brings `shots` to the size at which the detector is most accurate for
    its time."""
    class_sizes = compute_class_medians(shots)
    middle_size = np.sqrt(class_sizes.min() * class_sizes.max())
    scale = max(_TARGET_OBJECT_PX / middle_size, _MIN_OBJECT_PX / class_sizes.min())
    return round(float(min(scale, _MAX_SCALE)), 4)


def fit_scale_to_shots(
    card: ModelCard, resolution_m: float | None, data: FewShotData, base_class_count: int
) -> ModelCard:
    """Return an existing model's `card` with the scale for the novel shots of `data`.

    That is its own scale if they are a workable size there, since prediction then needs no second pass.

    Args:
        resolution_m: Of the scenes of `data`; None if they are not georeferenced.
    """
    if card.detector.short_side:
        return card
    native_card = card.model_copy(update={"resolution_m": None, "scale": 1})
    shots = replace(data, reader=ImageReader(native_card)).crop_shots(0)
    shots = [shot for shot in shots if shot.label >= base_class_count]
    shared_resolution_m = resolution_m and (card.resolution_m or resolution_m)
    scale = card.scale * (resolution_m / shared_resolution_m if resolution_m and shared_resolution_m else 1)
    sizes = scale * compute_class_medians(shots)
    min_size, max_size = _SHARED_SCALE_OBJECT_PX
    if scale <= _MAX_SCALE and min_size <= sizes.min() and sizes.max() <= max_size:
        return card.model_copy(update={"resolution_m": shared_resolution_m})
    return card.model_copy(update={"resolution_m": resolution_m, "scale": select_scale(shots)})
