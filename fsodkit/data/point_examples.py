"""Boxes for the examples and rejects of `find` that are points, which are read as boxes of zero size."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import WarningCounter
from fsodkit.progress import track
from fsodkit.scenes.reader import Scene
from fsodkit.settings.base import parse_length
from fsodkit.settings.find import FindSettings
from fsodkit.structures.boxes import OUTWARD, Flags, Floats, compute_areas, compute_centres, compute_sizes
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
lazy from fsodkit.detector.point_extents import PointPrompts, estimate_boxes
lazy from fsodkit.detector.segmenter import ImageSource, Segmenter
lazy from fsodkit.runtime.device import Runtime

log = logging.getLogger(__name__)

MIN_SIZE_PX = 2
_MAX_OPEN_SCENES = 32
_MASK_MARGIN_FRACTION = 0.075
"""On each side. People draw boxes more loosely than a mask, which also misses thin parts."""
_MIN_MEDIAN_QUALITY = 0.1
"""Below it, as in a closed canopy, squares of a class's median size fit its objects better than its masks."""
_UNCERTAIN_SIZE_MESSAGE = (
    "The objects at the points of %s have no clear outline, so their size of %.0f px is uncertain. "
    "Give --object-size, or draw a few of them as boxes."
)


def find_points(instances: Instances) -> Flags:
    """Return the (N,) mask of the `instances` that are points."""
    return ~compute_sizes(instances.boxes).any(1)


def expand_example_points(
    dataset: Dataset, settings: FindSettings, warning_counter: WarningCounter
) -> Dataset:
    """Return `dataset` with a box for each point: of `settings.object_size`, or else from the segmenter."""
    instances = dataset.instances
    is_point = find_points(instances)
    if not is_point.any():
        if settings.object_size:
            log.warning("--object-size has no effect, since no example is a point.")
        return dataset
    points = instances[is_point]
    if settings.object_size:
        boxes = _create_squares(points, _convert_object_size(settings.object_size, points, dataset.images))
        return replace(dataset, instances=_replace_boxes(instances, is_point, boxes, dataset.images))

    boxes = _segment_points(dataset, settings, warning_counter)
    return replace(dataset, instances=_replace_boxes(instances, is_point, boxes[is_point], dataset.images))


def _segment_points(dataset: Dataset, settings: FindSettings, warning_counter: WarningCounter) -> Floats:
    """Return the (N, 4) boxes of `dataset`, with the segmenter's for its points."""

    @lru_cache(_MAX_OPEN_SCENES)
    def open_scene(index: int) -> Scene:
        return Scene(dataset.images[index].path, settings.scan.bands, alpha=settings.scan.alpha or "auto")

    images = ImageSource(
        np.array([(image.width, image.height) for image in dataset.images]),
        lambda index, window, size: open_scene(index).picture(window, size)[0],
    )
    segmenter = Segmenter(
        Runtime.select(settings.finetune.device, settings.scan.precision), settings.segmenter
    )
    instances = dataset.instances
    is_point = find_points(instances)
    pixel_sizes = _read_relative_pixel_sizes(instances, dataset.images)
    boxes = instances.boxes.copy()
    for label in track(np.unique(instances.labels[is_point]), "Measuring the point examples"):
        name = dataset.classes[label]
        rows = is_point & (instances.labels == label)
        drawn_rows = ~is_point & ~instances.ignore & (instances.labels == label)
        drawn_sizes = np.sqrt(compute_areas(boxes[drawn_rows])) * pixel_sizes[drawn_rows]
        points = instances[rows]
        prompts = PointPrompts(compute_centres(points.boxes), points.image_indices, pixel_sizes[rows])
        estimated, qualities = estimate_boxes(segmenter, images, prompts, drawn_sizes)
        estimated += OUTWARD * np.tile(compute_sizes(estimated), 2) * _MASK_MARGIN_FRACTION
        is_failed = np.isnan(estimated[:, 0])
        if is_failed.all() and not drawn_rows.any():
            raise InputError(
                f"The segmenter found no object at the points of class {name!r}. Give the objects' size as "
                "--object-size, such as 20 (pixels) or 4.5m, or draw a box around one of them."
            )
        sizes = np.r_[np.sqrt(compute_areas(estimated)) * prompts.pixel_sizes, drawn_sizes]
        median_px = np.nanmedian(sizes) / prompts.pixel_sizes
        if np.median(qualities) < _MIN_MEDIAN_QUALITY:
            is_failed[:] = True
            if drawn_rows.any():
                median_px = np.median(drawn_sizes) / prompts.pixel_sizes
            else:
                log.warning(_UNCERTAIN_SIZE_MESSAGE, name, np.median(median_px))
        else:
            log.info("The points of %s mark objects of about %.0f px", name, np.median(median_px))
        boxes[rows] = np.where(is_failed[:, None], _create_squares(points, median_px), estimated)
        reason = "point examples with no usable mask, given their class's median size"
        warning_counter.add(reason, int(is_failed.sum()))
    return boxes


def expand_reject_points(rejects: Instances, examples: Dataset) -> Instances:
    """Return `rejects` with a square of the median size of `examples` for each point."""
    is_point = find_points(rejects)
    if not is_point.any():
        return rejects
    objects = examples.instances[~examples.instances.ignore]
    pixel_sizes = _read_relative_pixel_sizes(
        Instances.concatenate([objects, rejects[is_point]]), examples.images
    )
    median_size = np.median(np.sqrt(compute_areas(objects.boxes)) * pixel_sizes[: len(objects)])
    squares = _create_squares(rejects[is_point], median_size / pixel_sizes[len(objects) :])
    return _replace_boxes(rejects, is_point, squares, examples.images)


def _create_squares(points: Instances, sides_px: Floats) -> Floats:
    return points.boxes + OUTWARD * sides_px[:, None] / 2


def _replace_boxes(instances: Instances, rows: Flags, boxes: Floats, images: Sequence[Image]) -> Instances:
    """Return `instances` with `boxes`, clipped to their images, in the rows of the mask `rows`."""
    limits = np.array([(image.width, image.height) * 2 for image in images])[instances.image_indices[rows]]
    new_boxes = instances.boxes.copy()
    new_boxes[rows] = boxes.clip(0, limits)
    return replace(
        instances, boxes=new_boxes, areas=np.where(rows, compute_areas(new_boxes), instances.areas)
    )


def _read_resolutions(instances: Instances, images: Sequence[Image]) -> Floats:
    """Return the (N,) metres per pixel of each instance's scene; NaN if it is not georeferenced."""
    resolutions = np.full(len(images), np.nan)
    for index in np.unique(instances.image_indices):
        with Scene(images[index].path) as scene:
            if scene.georeference:
                resolutions[index] = scene.georeference.resolution_m
    return resolutions[instances.image_indices]


def _read_relative_pixel_sizes(instances: Instances, images: Sequence[Image]) -> Floats:
    """Return the (N,) pixel size of each instance's scene, relative to the median; 1 if it is unknown."""
    resolutions = _read_resolutions(instances, images)
    is_known = ~np.isnan(resolutions)
    median = np.median(resolutions[is_known]) if is_known.any() else 1
    return np.where(is_known, resolutions / median, 1)


def _convert_object_size(object_size: str, points: Instances, images: Sequence[Image]) -> Floats:
    """Return the (N,) `object_size` in the pixels of the scene of each of `points`."""
    value, is_metres = parse_length(object_size)
    sides_px = value / _read_resolutions(points, images) if is_metres else np.full(len(points), value)
    for index, side_px in dict(zip(points.image_indices.tolist(), sides_px.tolist(), strict=True)).items():
        image = images[index]
        if np.isnan(side_px):
            raise InputError(
                f"--object-size {object_size} is in metres, but {image.path} has no georeference. "
                "Give it in pixels."
            )
        max_px = max(image.width, image.height)
        if not MIN_SIZE_PX <= side_px <= max_px:
            raise InputError(
                f"--object-size {object_size} is {round(side_px, 2):g} px in {image.path}: "
                f"expected {MIN_SIZE_PX} to {max_px} px. A plain number is in pixels; write metres as 4.5m."
            )
    return sides_px
