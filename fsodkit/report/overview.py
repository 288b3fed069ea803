"""An image of where the detections are: each scene reduced, with a mark for each detection."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageColor, ImageDraw, ImageFont

from fsodkit.report.drawing import BACKGROUND_COLOUR, COLOURS, TEXT_COLOUR, get_class_colour
from fsodkit.scenes.files import is_url
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.thumbnail import read_thumbnail
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.boxes import Window, compute_centres, compute_sizes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapes import build_geometries, list_rings

_SIZE_PX = 1200
_MAX_SCENES = 12
_MAX_LEGEND_CLASSES = 6
_LINE_HEIGHT_PX = 24
_GAP_PX = 6
_MIN_BOX_PX = 8
_MAX_LARGE_DOTS = 5000
_MAX_REMOTE_PX = 1 << 24


def write_overview(
    path: Path,
    detections: Dataset,
    min_score: float,
    windows_px: Mapping[int, Window] | None = None,
    plots: Sequence[tuple[int, Window]] = (),
    geometry: Geometry = "box",
) -> None:
    """Draw the detections that score `min_score` or more, on the twelve scenes that have the most.

    Args:
        windows_px: The part to show of each scene, by image index. By default, all of every scene.
        plots: The image index and the window of each plot, which are numbered from 1.
        geometry: The shape to draw. A small object is a dot.
    """
    images = detections.images
    instances = detections.instances[detections.instances.scores >= min_score]
    windows_px = windows_px or {
        index: (0, 0, image.width, image.height) for index, image in enumerate(images)
    }
    counts = np.bincount(instances.image_indices, minlength=len(images))
    shown = sorted(sorted(windows_px, key=lambda index: -counts[index])[:_MAX_SCENES])
    column_count = math.ceil(math.sqrt(len(shown)))
    cell_px = (_SIZE_PX - _GAP_PX) // column_count - _GAP_PX
    panels = [
        _draw_scene(
            images[index].path,
            windows_px[index],
            cell_px,
            instances[instances.image_indices == index],
            {number: window for number, (scene, window) in enumerate(plots, 1) if scene == index},
            geometry,
        )
        for index in shown
    ]
    row_height = max(panel.height for panel in panels) + _LINE_HEIGHT_PX + _GAP_PX
    top = _LINE_HEIGHT_PX + 2 * _GAP_PX
    sheet = Image.new(
        "RGB", (_SIZE_PX, top + math.ceil(len(panels) / column_count) * row_height), BACKGROUND_COLOUR
    )
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for position, (index, panel) in enumerate(zip(shown, panels, strict=True)):
        row, column = divmod(position, column_count)
        x = _GAP_PX + column * (cell_px + _GAP_PX) + (cell_px - panel.width) // 2
        y = top + row * row_height
        sheet.paste(panel, (x, y))
        draw.text(
            (x, y + panel.height + 3),
            f"{images[index].id[-cell_px // 11 :]}: {counts[index]:,}",
            TEXT_COLOUR,
            font,
        )
    title = f"Detections scoring {min_score:.2g} or more" if min_score else "Detections"
    if len(shown) < len(windows_px):
        title += f", in {len(shown)} of {len(windows_px):,} scenes"
    class_counts = np.bincount(instances.labels, minlength=len(detections.classes))
    legend = [
        (f"{detections.classes[label][:20]}: {class_counts[label]:,}", get_class_colour(label))
        for label in np.argsort(-class_counts, kind="stable")[:_MAX_LEGEND_CLASSES].tolist()
    ]
    x = _GAP_PX
    for text, colour in [(title, TEXT_COLOUR), *legend]:
        text = " ".join(text.split())
        draw.text((x, _GAP_PX + 3), text, colour, font)
        x += round(draw.textlength(text, font)) + 4 * _GAP_PX
    sheet.save(path, quality=88, subsampling=0)


def _draw_scene(
    path: str,
    window_px: Window,
    max_size: int,
    instances: Instances,
    plots: Mapping[int, Window],
    geometry: Geometry,
) -> Image.Image:
    x0, y0, x1, y1 = window_px
    scale = max_size / max(x1 - x0, y1 - y0)
    size = max(1, round(scale * (x1 - x0))), max(1, round(scale * (y1 - y0)))
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    if not _needs_download(path, window_px):
        thumbnail = Image.fromarray(read_thumbnail(path, window_px)[0])
        pixels = np.array(thumbnail.resize(size, Image.Resampling.BILINEAR)) // 4 * 3
    boxes = (instances.boxes - (x0, y0, x0, y0)) * scale
    is_dot = (compute_sizes(boxes).max(1) < _MIN_BOX_PX) | (geometry == "point")
    colours = np.array([ImageColor.getrgb(colour) for colour in COLOURS])[instances.labels % len(COLOURS)]
    dot_px = 4 if len(boxes) < _MAX_LARGE_DOTS else 2
    for offset in np.ndindex(dot_px, dot_px):
        x, y = (
            (compute_centres(boxes[is_dot]) + offset - dot_px / 2).clip(0, np.subtract(size, 1)).astype(int).T
        )
        pixels[y, x] = colours[is_dot]
    panel = Image.fromarray(pixels)
    draw = ImageDraw.Draw(panel)
    outlined = instances[~is_dot]
    shapes = shapely.transform(build_geometries(outlined, geometry), lambda xy: (xy - (x0, y0)) * scale)
    for shape, label in zip(shapes, outlined.labels.tolist(), strict=True):
        for ring in list_rings(shape, dot_px):
            draw.line(ring.ravel().tolist(), get_class_colour(label), width=2)
    font = ImageFont.load_default(18)
    for number, window in plots.items():
        box = ((np.array(window) - (x0, y0, x0, y0)) * scale).tolist()
        draw.rectangle(box, outline="white", width=3)
        draw.text((box[0] + 3, box[1] + 1), str(number), "white", font, stroke_width=2, stroke_fill="black")
    return panel


def _needs_download(path: str, window_px: Window) -> bool:
    """Whether a thumbnail would transfer a large remote scene whole, for want of overviews."""
    x0, y0, x1, y1 = window_px
    if not is_url(path) or (x1 - x0) * (y1 - y0) <= _MAX_REMOTE_PX:
        return False
    with Scene(path) as scene:
        return not scene.raster.overviews(1)
