"""Copy-paste augmentation: objects cropped with a margin and blended onto other imagery.

A few shots are then seen against many backgrounds, and those backgrounds are known to hold no novel object.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.boxes import (
    Floats,
    Ints,
    compute_areas,
    compute_centres,
    compute_ioa,
    compute_sizes,
    transform_sizes,
)
from fsodkit.structures.channels import merge_channels, split_channels
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from fsodkit.training.images import MIN_VISIBLE, LabelledImage
from fsodkit.training.samplers import BalancedSampler, ObjectSampler
from fsodkit.training.transforms import draw_matrix, jitter_colours, warp_image

_POSITION_ATTEMPTS = 8
_BACKGROUND_FRACTION = 0.2
"""Some patches are plain background, so that a pasted edge is no evidence of an object."""


class _Patch(NamedTuple):
    """An object and its margin, before any pixel is read."""

    image: LabelledImage
    centre: Floats
    """(2,) in `image`."""
    matrix: Floats
    """(2, 2) from `image` to the sample."""
    size: Ints
    """(2,) width and height in the sample, with `margin_px` on each side."""
    margin_px: float


def paste_objects(
    sample: Sample,
    objects: ObjectSampler,
    backgrounds: Sequence[LabelledImage],
    settings: TrainingSettings,
    rng: Generator,
    max_count: int = 5,
) -> Sample:
    """Return `sample` with up to `max_count` patches, of `objects` or `backgrounds`, that cover no label."""
    canvases = split_channels(sample.image)
    canvas_size = canvases[0].size
    instances = [sample.instances]
    occupied = sample.instances.boxes[~sample.instances.ignore]
    for _ in range(max_count):
        patch = _draw_patch(objects, settings, rng)
        if (patch.size > canvas_size).any():
            continue
        corners = rng.integers(0, canvas_size - patch.size + 1, (_POSITION_ATTEMPTS, 2))
        overlaps = (corners[:, None] < occupied[:, 2:]) & (corners[:, None] + patch.size > occupied[:, :2])
        free_corners = corners[~overlaps.all(2).any(1)]
        if not len(free_corners):
            continue
        corner = free_corners[0]
        instances.append(_blend_patch(canvases, patch, corner, backgrounds, settings, rng))
        occupied = np.vstack([occupied, np.r_[corner, corner + patch.size]])
    return Sample(merge_channels(canvases), Instances.concatenate(instances), sample.partially_labelled)


def overlay_object(
    sample: Sample,
    objects: BalancedSampler,
    backgrounds: Sequence[LabelledImage],
    settings: TrainingSettings,
    rng: Generator,
) -> Sample:
    """Return the square `sample` with one patch, reduced to fit, and without the labels that it hides.

    The object is drawn in proportion to its size, because `paste_objects` seldom finds a free position for
    one that is half as wide as the sample.
    """
    canvases = split_channels(sample.image)
    side_px = canvases[0].width
    by_size = objects.replace_weights(objects.weights * np.sqrt(compute_areas(objects.boxes)))
    patch = _draw_patch(by_size, settings, rng, side_px)
    corner = rng.integers(0, side_px - patch.size + 1)
    pasted = _blend_patch(canvases, patch, corner, backgrounds, settings, rng)
    patch_box = np.r_[corner, corner + patch.size].astype(float)
    is_hidden = compute_ioa(sample.instances.boxes, patch_box) > 1 - MIN_VISIBLE
    instances = Instances.concatenate([sample.instances[~is_hidden], pasted])
    return Sample(merge_channels(canvases), instances, sample.partially_labelled)


def _draw_patch(
    objects: ObjectSampler, settings: TrainingSettings, rng: Generator, max_side_px: float = math.inf
) -> _Patch:
    image, box = objects.draw(rng)
    matrix = draw_matrix(settings, rng)
    centre, object_size = _measure_object(image.instances, box, matrix)
    margin_px = max(4, rng.uniform(0.1, 0.3) * object_size.min())
    size = object_size + 2 * margin_px
    scale = min(1, (max_side_px - 1) / size.max())
    return _Patch(image, centre, scale * matrix, np.ceil(scale * size).astype(int), scale * margin_px)


def _blend_patch(
    canvases: Sequence[Image.Image],
    patch: _Patch,
    corner: Ints,
    backgrounds: Sequence[LabelledImage],
    settings: TrainingSettings,
    rng: Generator,
) -> Instances:
    """Paste `patch`, or as much of `backgrounds`, at the (2,) `corner` of `canvases`; return its labels."""
    image, centre = patch.image, patch.centre
    if rng.random() < _BACKGROUND_FRACTION:
        image = backgrounds[int(rng.integers(len(backgrounds)))]
        centre = rng.uniform(0, (image.width, image.height))
    x, y = corner.tolist()
    width, height = patch.size.tolist()
    warped = warp_image(image, centre, patch.matrix, width, height)
    parts = split_channels(jitter_colours(warped.image, settings.recolour, rng))
    mask = _build_feather_mask(width, height, 0.8 * patch.margin_px)
    for canvas, part in zip(canvases, parts, strict=True):
        canvas.paste(part, (x, y), mask)
    return warped.instances.translate(x, y)


def _measure_object(instances: Instances, box: Floats, matrix: Floats) -> tuple[Floats, Floats]:
    """Return the (2,) centre in the image, and the (2,) size, of the box that `box` becomes under `matrix`.

    They are exact if the one of `instances` that has this box also has a polygon.
    """
    if instances.polygons:
        matching = instances[(instances.boxes == box).all(1) & instances.polygons.present]
        if len(matching):
            bounds = matching.transform(np.column_stack([matrix, (0, 0)])).boxes[0]
            return np.linalg.solve(matrix, compute_centres(bounds)), compute_sizes(bounds)
    return compute_centres(box), transform_sizes(compute_sizes(box), matrix)


def _build_feather_mask(width: int, height: int, margin_px: float) -> Image.Image:
    """Return an alpha mask that rises from 0 at its border to 255 at `margin_px` inside."""
    x_distances, y_distances = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 0.5 for n in (width, height))
    opacity = np.minimum(np.minimum.outer(y_distances, x_distances) / margin_px, 1)
    return Image.fromarray((255 * opacity).astype(np.uint8))
