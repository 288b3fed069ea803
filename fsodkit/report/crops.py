"""Square crops of one object each, encoded for embedding in a report."""

import base64
import io
from collections.abc import Callable, Mapping
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy import shapely

from fsodkit.structures.boxes import Flags, Floats, Ints, Window, convert_to_xywh
from fsodkit.structures.shapes import list_rings

type WindowReader = Callable[[Window, tuple[int, int]], NDArray[np.uint8]]
"""Returns the (height, width, 3) pixels of a window, resampled to the given `(width, height)`."""

CROP_SIZE_PX = 176
_CONTEXT_FACTOR = 1.9
_MIN_WINDOW_PX = 48


class Crop(TypedDict):
    """One gallery entry, as stored in `galleries.json`."""

    jpeg: str
    """Base64-encoded."""
    boxes: dict[str, list[float]]
    """`x, y, width, height` in percent of the crop size, by role: `truth` or `found` (the detection)."""
    paths: NotRequired[dict[str, str]]
    """SVG paths in the same units and by the same roles, which are drawn instead of `boxes`."""
    name: str
    """The class name."""
    note: str
    """The caption."""
    place: str
    """The source location."""


class Gallery(TypedDict):
    """A sample of crops, as stored in `galleries.json`."""

    total: int
    """The number of instances that the crops were sampled from."""
    chips: list[Crop]
    """In round-robin order of class, so that any prefix is also balanced."""


def read_context_crop(
    read_window: WindowReader, image_size: tuple[int, int], boxes_px: Floats, crop_size_px: int
) -> tuple[NDArray[np.uint8], Floats, float]:
    """Read a square crop around the (N, 4) `boxes_px` in an image whose `(width, height)` is `image_size`.

    Returns:
        The (crop_size_px, crop_size_px, 3) pixels, padded with black; the (2,) position of their top-left
        corner in the image; and the scale, in crop pixels per image pixel.
    """
    corners = boxes_px.reshape(-1, 2)
    min_xy = corners.min(0)
    max_xy = corners.max(0)
    image_extent = np.array(image_size)
    context_px = max(_CONTEXT_FACTOR * (max_xy - min_xy).max(), _MIN_WINDOW_PX)
    window_size_px = int(min(context_px, image_extent.max()))
    window_extent = image_extent.clip(max=window_size_px)
    scale = crop_size_px / window_size_px
    start = ((min_xy + max_xy - window_extent) / 2).clip(0, image_extent - window_extent).astype(int)
    window = (*start.tolist(), *(start + window_extent).tolist())
    width, height = (window_extent * scale).round().astype(int).clip(1).tolist()
    pad_x = (crop_size_px - width) // 2
    pad_y = (crop_size_px - height) // 2
    pixels = np.zeros((crop_size_px, crop_size_px, 3), np.uint8)
    pixels[pad_y : pad_y + height, pad_x : pad_x + width] = read_window(window, (width, height))
    return pixels, start - np.array([pad_x, pad_y]) / scale, scale


def build_crop(
    read_window: WindowReader,
    image_size: tuple[int, int],
    boxes_px: Mapping[str, Floats],
    class_name: str,
    caption: str,
    location: str,
    shapes_px: Mapping[str, shapely.Geometry] | None = None,
) -> Crop:
    """Return the gallery entry for `boxes_px`, a (4,) box for each role. Only their window is read.

    `image_size` is the `(width, height)` of the image that `read_window` reads.
    `shapes_px`, a polygon or a point for each role, are drawn instead of the boxes.
    """
    boxes = np.array(list(boxes_px.values()))
    pixels, origin, scale = read_context_crop(read_window, image_size, boxes, CROP_SIZE_PX)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=78, optimize=True)
    crop_boxes = (convert_to_xywh(boxes) - np.r_[origin, 0, 0]) * scale
    percent_boxes = (100 * crop_boxes / CROP_SIZE_PX).round(1).tolist()
    crop = Crop(
        jpeg=base64.b64encode(buffer.getvalue()).decode(),
        boxes=dict(zip(boxes_px, percent_boxes, strict=True)),
        name=class_name,
        note=caption,
        place=location,
    )
    if shapes_px:
        crop["paths"] = {
            role: _format_path(
                shapely.transform(shape, lambda xy: (xy - origin) * scale * 100 / CROP_SIZE_PX)
            )
            for role, shape in shapes_px.items()
        }
    return crop


def _format_path(shape: shapely.Geometry) -> str:
    """Return the SVG path of `shape`, which is in percent of the crop size."""
    rings = list_rings(shapely.simplify(shape, 0.2), point_radius=2)
    return "".join(f"M{' '.join(f'{x:.1f},{y:.1f}' for x, y in ring)}Z" for ring in rings)


def select_round_robin(labels: Ints, is_priority_class: Flags, max_count: int) -> Ints:
    """Return up to `max_count` indices in the (N,) `labels`: the first of each class, then the second, etc.

    In each round, the classes in the (class count,) mask `is_priority_class` come first.
    """
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    rounds = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    return order[np.lexsort((order, ~is_priority_class[sorted_labels], rounds))][:max_count]
