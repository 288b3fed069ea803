"""The distance within which two points match, in the pixels of each image."""

import numpy as np

from fsodkit.errors import InputError
from fsodkit.settings.base import parse_length
from fsodkit.structures.boxes import Floats, compute_sizes
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
lazy from fsodkit.scenes.reader import Scene

_POINT_TO_POINT_DISTANCE_PX = 10


def resolve_max_distance(
    requested: str | None, detections: Instances, ground_truth: Dataset
) -> tuple[str | None, Floats | None]:
    """Return the distance as text, such as `6m` or `10px`, and its (image count,) values in pixels.

    Unless it is `requested`, both are None if every object has a size. Otherwise the distance is half the
    detections' median size, or 10 px if they are points too.
    """
    objects = ground_truth.instances
    if requested is None:
        if compute_sizes(objects.boxes[~objects.ignore]).all():
            return None, None
        sides = compute_sizes(detections.boxes).mean(1)
        default_px = np.median(sides[sides > 0]) / 2 if sides.any() else _POINT_TO_POINT_DISTANCE_PX
        requested = f"{round(default_px, 1):g}px"
    value, is_metres = parse_length(requested)
    distances = np.full(len(ground_truth.images), value)
    if is_metres:
        for index in np.unique(objects.image_indices):
            distances[index] /= _read_resolution(ground_truth.images[index])
    return requested, distances


def _read_resolution(image: Image) -> float:
    with Scene(image.path) as scene:
        if scene.georeference is None:
            raise InputError(
                f"{image.path} has no georeference, so --max-distance cannot be in metres. Give it in pixels."
            )
        return scene.georeference.resolution_m
