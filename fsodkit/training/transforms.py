"""Data augmentation: random affine crops, colour jitter and strong distortion."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.boxes import Floats, compute_centres, compute_sizes
from fsodkit.structures.channels import merge_channels, split_channels
from fsodkit.structures.sample import FILL_VALUE, Pixels, Sample
from fsodkit.training.images import MIN_VISIBLE, LabelledImage
from fsodkit.training.samplers import ObjectSampler

_INTERPOLATION_MARGIN_PX = 2


def draw_matrix(settings: TrainingSettings, rng: Generator) -> Floats:
    """Return a random (2, 2) matrix from image to sample: a flip, a rotation and a scale."""
    scale = np.exp(rng.uniform(*np.log(settings.zoom)))
    angle = np.pi / 2 * rng.integers(4) * settings.is_overhead
    if rng.random() < settings.rotate:
        angle += rng.uniform(-np.pi / 4, np.pi / 4)
    cos, sin = np.round([np.cos(angle), np.sin(angle)], 12)
    return scale * np.array([[cos, -sin], [sin, cos]]) * np.array([rng.choice([-1, 1]), 1])


def warp_image(image: LabelledImage, centre: Floats, matrix: Floats, width: int, height: int) -> Sample:
    """Return `width` × `height` px of `image` under the (2,
    2) `matrix`, with the point `centre` in the middle."""
    inverse = np.linalg.inv(matrix)
    middle = np.array([width, height]) / 2
    radius = np.abs(inverse) @ middle + _INTERPOLATION_MARGIN_PX
    size = np.array([image.width, image.height])
    top_left = np.floor(centre - radius).clip(0, size - 1).astype(int)
    bottom_right = np.ceil(centre + radius).clip(top_left + 1, size).astype(int)
    sources = split_channels(image.read((*top_left.tolist(), *bottom_right.tolist())))
    coefficients = np.column_stack([inverse, centre - top_left - inverse @ middle]).ravel().tolist()
    warped = [
        source.transform(
            (width, height),
            Image.Transform.AFFINE,
            coefficients,
            Image.Resampling.BILINEAR,
            fillcolor=(FILL_VALUE,) * len(source.getbands()),
        )
        for source in sources
    ]
    instances = image.instances.transform(np.column_stack([matrix, middle - matrix @ centre]))
    return Sample(
        merge_channels(warped), instances.clip((0, 0, width, height), MIN_VISIBLE), image.partially_labelled
    )


def jitter_colours(pixels: Pixels, strength: float, rng: Generator) -> Pixels:
    """Return `pixels` with random brightness, contrast, saturation and colour cast, applied as one matrix.

    An extra band gets the same brightness and contrast, and its own gain.
    """
    if not strength:
        return pixels
    brightness, contrast, saturation = np.exp(strength * rng.uniform(-1, 1, 3) * (1, 1, 2))
    gains = brightness * np.exp(strength / 3 * rng.uniform(-1, 1, (3, 1)))
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    matrix = gains * np.hstack([contrast * mixing, np.full((3, 1), (1 - contrast) * FILL_VALUE)])
    display, *extra_bands = split_channels(pixels)
    jittered = [display.convert("RGB", tuple(matrix.ravel().tolist()))]
    for band in extra_bands:
        gain = brightness * np.exp(strength / 3 * rng.uniform(-1, 1))
        levels = gain * (FILL_VALUE + contrast * (np.arange(256) - FILL_VALUE))
        jittered.append(band.point(levels.round().clip(0, 255).astype(int).tolist()))
    return merge_channels(jittered)


def crop_randomly(
    image: LabelledImage, box: Floats | None, settings: TrainingSettings, crop_size: int, rng: Generator
) -> Sample:
    """Return an augmented square of `crop_size` px that usually holds `box`; with no box, from anywhere."""
    matrix = draw_matrix(settings, rng)
    size = np.array([image.width, image.height])
    radius = crop_size / 2 / np.hypot(*matrix[0])
    if box is not None and rng.random() < settings.focus:
        max_shift = np.abs(radius - compute_sizes(box) / 2)
        centre = compute_centres(box) + rng.uniform(-max_shift, max_shift)
    else:
        centre = rng.uniform(0, size)
    centre = centre.clip(np.minimum(radius, size - radius), np.maximum(radius, size - radius))
    sample = warp_image(image, centre, matrix, crop_size, crop_size)
    return replace(sample, image=jitter_colours(sample.image, settings.recolour, rng))


def crop_random_object(
    objects: ObjectSampler, settings: TrainingSettings, crop_size: int, rng: Generator
) -> Sample:
    """Return `crop_randomly` of an object drawn from `objects`."""
    return crop_randomly(*objects.draw(rng), settings, crop_size, rng)


def warp_whole_image(image: LabelledImage, settings: TrainingSettings, rng: Generator) -> Sample:
    """Return all of `image`, randomly flipped, rotated and scaled."""
    matrix = draw_matrix(settings, rng)
    size = np.array([image.width, image.height])
    width, height = np.ceil(np.abs(matrix) @ size).astype(int).tolist()
    return warp_image(image, size / 2, matrix, width, height)


def apply_strong_augmentation(pixels: Pixels, rng: Generator) -> Pixels:
    """Return `pixels` with colour jitter, blur and three erased patches."""
    jittered = split_channels(jitter_colours(pixels, 0.4, rng))
    blur = ImageFilter.GaussianBlur(rng.uniform(0, 2))
    pixels = merge_channels([part.filter(blur) for part in jittered])
    for _ in range(3):
        height, width = (pixels.shape[:2] * rng.uniform(0.05, 0.25, 2)).astype(int)
        y, x = rng.integers(0, (pixels.shape[0] - height + 1, pixels.shape[1] - width + 1))
        pixels[y : y + height, x : x + width] = FILL_VALUE
    return pixels
