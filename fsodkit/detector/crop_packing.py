"""Planning the segmenter's inputs: resampled crops around the prompts, packed into square canvases."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fsodkit.structures.boxes import OUTWARD, Floats, Ints, Window, compute_centres, compute_sizes

CANVAS_PX = 448
"""A multiple of the encoder's attention windows (224 px). Its global attention makes larger inputs slower."""
OBJECT_PX = 64
"""The longer side to which a typical object is resampled."""
CONTEXT_PX = 20
"""The margin around each resampled object."""
MAX_SCALE = 8
_MAX_OPEN_CANVASES = 8


@dataclass(frozen=True)
class Crop:
    """A window of an image that holds one or more prompts."""

    image_index: int
    window: Window
    """In the image's pixels."""
    size: tuple[int, int]
    """Width and height on the canvas."""
    prompt_indices: Ints

    @property
    def scale(self) -> Floats:
        """(2,) canvas pixels per image pixel, along x and y."""
        return np.array(self.size) / compute_sizes(np.array(self.window, float))


type Canvas = list[tuple[Crop, int, int]]
"""Crops, each with the x and y of its top-left corner."""


def plan_crops(boxes: Floats, image_indices: Ints, image_sizes: Ints) -> Iterator[Crop]:
    """Yield crops that hold each of the (N, 4) `boxes` once, in image order.

    Neighbours of similar size share a crop where that takes fewer pixels than a crop for each.

    Args:
        boxes: (N, 4) boxes in pixels, each overlapping its image.
        image_indices: (N,) indices into `image_sizes`.
        image_sizes: (M, 2) widths and heights in pixels.
    """
    order = np.argsort(image_indices, kind="stable")
    indices, starts = np.unique(image_indices[order], return_index=True)
    for image_index, rows in zip(indices.tolist(), np.split(order, starts[1:]), strict=False):
        sides = compute_sizes(boxes[rows]).max(1).clip(OBJECT_PX / MAX_SCALE)
        octaves = np.log2(sides / np.median(sides)).round()
        crops = []
        for octave in np.unique(octaves):
            members = octaves == octave
            scale = OBJECT_PX / np.median(sides[members])
            windows = np.ceil(boxes[rows[members]] * OUTWARD + CONTEXT_PX / scale) * OUTWARD
            windows = windows.clip(0, np.tile(image_sizes[image_index], 2))
            for window, prompt_indices in _group_windows(windows, rows[members], CANVAS_PX / scale)[1]:
                width, height = (compute_sizes(window) * scale).round().clip(1).astype(int).tolist()
                crops.append(Crop(image_index, tuple(window.astype(int)), (width, height), prompt_indices))
        yield from sorted(crops, key=lambda crop: -crop.size[1])


def _group_windows(windows: Floats, rows: Ints, max_side: float) -> tuple[float, list[tuple[Floats, Ints]]]:
    """Return the least total area over the recursive splits of `windows`, with each group's bounds."""
    bounds = (windows * OUTWARD).max(0) * OUTWARD
    size = compute_sizes(bounds)
    if len(rows) == 1:
        return size.prod(), [(bounds, rows)]
    fits = size.max() <= max_side
    axis = size.argmax()
    centres = compute_centres(windows)[:, axis]
    order = np.argsort(centres, kind="stable")
    split_index = len(rows) // 2
    if not fits:
        # Split at a multiple of the canvas size, so that dense scenes give full canvases.
        stride = max_side - compute_sizes(windows)[:, axis].max()
        limit = centres.min() + stride * max(1, np.ptp(centres) // stride // 2)
        split_index = min(int((centres <= limit).sum()), len(rows) - 1)
    areas, groups = zip(
        *(_group_windows(windows[part], rows[part], max_side) for part in np.split(order, [split_index])),
        strict=True,
    )
    if fits and size.prod() <= sum(areas):
        return size.prod(), [(bounds, rows)]
    return sum(areas), groups[0] + groups[1]


def pack_crops(crops: Iterator[Crop]) -> Iterator[Canvas]:
    """Yield canvases that hold each of `crops` once (guillotine packing, best area fit)."""
    canvases: list[tuple[Canvas, list[tuple[int, int, int, int]]]] = []
    for crop in crops:
        width, height = crop.size
        fits = [
            (space[2] * space[3], index, space)
            for index, (_, spaces) in enumerate(canvases)
            for space in spaces
            if space[2] >= width and space[3] >= height
        ]
        if not fits:
            if len(canvases) == _MAX_OPEN_CANVASES:
                yield canvases.pop(0)[0]
            space = (0, 0, CANVAS_PX, CANVAS_PX)
            fits = [(0, len(canvases), space)]
            canvases.append(([], [space]))
        _, index, space = min(fits)
        canvas, spaces = canvases[index]
        x, y, free_width, free_height = space
        canvas.append((crop, x, y))
        spaces.remove(space)
        if free_width - width > free_height - height:
            spaces.append((x + width, y, free_width - width, free_height))
            spaces.append((x, y + height, width, free_height - height))
        else:
            spaces.append((x + width, y, free_width - width, height))
            spaces.append((x, y + height, free_width, free_height - height))
    yield from (canvas for canvas, _ in canvases)
