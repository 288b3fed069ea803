"""A `detections` artifact on the scenes of a review, and how it differs from the previous round's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Artifact
from fsodkit.errors import InputError, format_list
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.review.verdicts import SceneDetections
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_overlapping

MIN_SCORE = 0.01
"""The lowest threshold of the page. Detections below it are not loaded."""


@dataclass(frozen=True)
class Round:
    """The detections of one model."""

    artifact: Artifact
    classes: tuple[str, ...]
    scenes: Sequence[SceneDetections]
    """One for each image of the review."""

    @classmethod
    def from_artifact(cls, artifact: Artifact, images: Sequence[Image]) -> Self:
        """Read the detections of `artifact` that lie on `images`, which are matched by name and size."""
        dataset = read_detections(artifact.file(DETECTIONS_FILE))
        paths = [image.path for image in dataset.images]
        indices = np.array(ImageMatcher.from_images(images).match_all(paths, artifact.path))
        for row, (index, image) in enumerate(zip(indices.tolist(), dataset.images, strict=True)):
            if index >= 0 and (image.width, image.height) != (images[index].width, images[index].height):
                indices[row] = -1
        if (indices < 0).all():
            raise InputError(
                f"{artifact.id} holds the detections of {format_list(paths)}, not of these scenes. "
                "Run `fsodkit predict` on them, and give its result as --detections."
            )
        instances = replace(dataset.instances, image_indices=indices[dataset.instances.image_indices])
        instances = instances[(instances.image_indices >= 0) & (instances.scores >= MIN_SCORE)]
        scenes = list(map(SceneDetections, instances.split_by_image(len(images))))
        return cls(artifact, dataset.classes, scenes)

    @property
    def min_score(self) -> float:
        """The model's own threshold."""
        return max(MIN_SCORE, self.artifact.manifest.summary.get("min_score", 0.5))


def compare_rounds(current: Instances, previous: Instances) -> tuple[Instances, Instances]:
    """Return the detections that only `current` has, and those that only `previous` has."""
    return current[~find_overlapping(current, previous)], previous[~find_overlapping(previous, current)]
