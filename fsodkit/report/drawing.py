"""Drawing boxes and shapes on images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from fsodkit.structures.shapely_conversion import Geometries
from fsodkit.structures.shapes import list_rings

COLOURS = (
    "#ffd60a", "#00e5ff", "#ff5fa2", "#7cff4f", "#ff8c1a", "#c79bff",
    "#ff5252", "#64ffda", "#82b1ff", "#f4ff81", "#ffab91", "#ea80fc",
)  # fmt: skip
"""Indexed by class. All are light, for contrast with imagery and with black text."""

BACKGROUND_COLOUR = "#1c1f24"
TEXT_COLOUR = "#d8dce2"

_MAX_CAPTIONS = 60  # more would obscure the image


def draw_boxes(
    rgb: NDArray[np.uint8],
    boxes_px: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
    *,
    captions: bool = True,
    shapes_px: Geometries | None = None,
) -> Image.Image:
    """Return a copy of the (H, W, 3) image `rgb` with each of the (N, 4) `boxes_px` in its class colour.

    Args:
        labels: (N,) indices in `classes`.
        scores: (N,) scores to append to the captions.
        captions: Whether to write the class names. They are omitted above 60 boxes.
        shapes_px: (N,) polygons or points, which are drawn instead of the boxes.
    """
    image = Image.fromarray(rgb).convert("RGB")
    draw = ImageDraw.Draw(image)
    boxes = np.reshape(boxes_px, (-1, 4)).tolist()
    class_indices = np.ravel(labels).tolist()
    line_width = max(1, round(max(image.size) / 400))
    if shapes_px is None:
        for (x0, y0, x1, y1), label in zip(boxes, class_indices, strict=True):
            corners = (x0, y0, max(x0, x1 - 1), max(y0, y1 - 1))
            draw.rectangle(corners, outline=get_class_colour(label), width=line_width)
    else:
        for shape, label in zip(shapes_px, class_indices, strict=True):
            for ring in list_rings(shape, point_radius=2 + line_width):
                draw.line(ring.ravel().tolist(), get_class_colour(label), line_width, joint="curve")
    if not captions or len(boxes) > _MAX_CAPTIONS:
        return image
    font = ImageFont.load_default(max(11, max(image.size) // 70))
    suffixes = [""] * len(boxes) if scores is None else [f" {score:.2f}" for score in np.ravel(scores)]
    for (x0, y0, *_), label, suffix in zip(boxes, class_indices, suffixes, strict=True):
        text = classes[label] + suffix
        _, _, width, height = draw.textbbox((2, 1), text, font)
        x = max(0, min(x0, image.width - width - 2))
        y = max(0, y0 - height - 1)
        draw.rectangle((x, y, x + width + 1, y + height), fill=get_class_colour(label))
        draw.text((x + 2, y), text, "black", font)
    return image


def get_class_colour(label: int) -> str:
    """Return the `#rrggbb` colour of the class index `label`."""
    return COLOURS[label % len(COLOURS)]
