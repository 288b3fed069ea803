"""Pixels of any channel count as PIL images, which hold at most three colour channels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fsodkit.structures.sample import Pixels


def split_channels(pixels: Pixels) -> list[Image.Image]:
    """Return the (H, W, C) `pixels` as an RGB image, followed by a grey image for each extra channel."""
    extra_channels = [pixels[..., index] for index in range(3, pixels.shape[2])]
    return [Image.fromarray(part) for part in (pixels[..., :3], *extra_channels)]


def merge_channels(images: Sequence[Image.Image]) -> Pixels:
    """Return the writable (H, W, C) array of the `images` that `split_channels` gives."""
    return np.array(images[0]) if len(images) == 1 else np.dstack([np.asarray(image) for image in images])
