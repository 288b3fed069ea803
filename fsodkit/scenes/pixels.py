"""Blocks of stored values, rendered images, and resampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsodkit.structures.boxes import Window
from fsodkit.structures.channels import merge_channels, split_channels

MaskedImage = tuple[NDArray[np.uint8], NDArray[np.bool_]]
"""(H, W, C) pixels, and (H, W) where they are valid."""


class RasterBlock(NamedTuple):
    """Stored values: (bands, H, W), which bands those are, and the file's own (H, W) mask if it has one."""

    values: NDArray[Any]
    bands: tuple[int, ...]
    mask: NDArray[np.bool_] | None

    def get_band(self, number: int) -> NDArray[Any]:
        return self.values[self.bands.index(number)]


_CHUNK_PX = 1 << 22


def read_resampled(
    read_image: Callable[[Window], MaskedImage], window: Window, size: tuple[int, int]
) -> MaskedImage:
    """Return `read_image(window)`, antialiased to `size`.

    A large window is averaged down by a whole factor a few rows at a time, so memory follows `size`.
    GDAL's own resampling would take near-infrared that is tagged alpha for a mask.
    """
    x0, y0, x1, y1 = window
    width, height = x1 - x0, y1 - y0
    factor = max(1, min(width // size[0], height // size[1]) // 2)
    rows = factor * max(1, _CHUNK_PX // (width * factor))
    reduced = (-(-width // factor), -(-height // factor))
    canvases: list[Image.Image] = []
    valid = Image.new("1", reduced)
    for y in range(y0, y1, rows):
        pixels, mask = read_image((x0, y, x1, min(y + rows, y1)))
        parts = [part.reduce(factor) for part in split_channels(pixels)]
        canvases = canvases or [Image.new(part.mode, reduced) for part in parts]
        for canvas, part in zip(canvases, parts, strict=True):
            canvas.paste(part, (0, (y - y0) // factor))
        valid.paste(Image.fromarray(mask).resize(parts[0].size), (0, (y - y0) // factor))
    box = (0, 0, width / factor, height / factor)
    resized = [canvas.resize(size, Image.Resampling.BILINEAR, box) for canvas in canvases]
    return merge_channels(resized), np.array(valid.resize(size, box=box))
