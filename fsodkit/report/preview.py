"""A preview image of each class's top detections, and of those on either side of the score threshold."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFont

from fsodkit.report.crops import read_context_crop, select_round_robin
from fsodkit.report.drawing import BACKGROUND_COLOUR, TEXT_COLOUR, draw_boxes
from fsodkit.scenes.reader import Scene
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapes import build_geometries

_CELL_PX = 144
_GAP_PX = 6
_LINE_HEIGHT_PX = 22
_COLUMN_COUNT = 8


def write_preview(
    path: Path, detections: Dataset, min_score: float, geometry: Geometry = "box", **scene_options: Any
) -> None:
    """Write three rows of crops to `path`: the top scores, and the scores just above and below `min_score`.

    Each object is drawn as `geometry`. `scene_options` are the keyword arguments of `Scene`.
    """
    ranked = detections.instances[np.argsort(-detections.instances.scores, kind="stable")]
    kept = ranked[ranked.scores >= min_score]
    rows = {
        "Highest scores": kept,
        f"Lowest scores at or above the threshold of {min_score:.2f}": kept[::-1],
        "Highest scores below the threshold": ranked[ranked.scores < min_score],
    }
    stride_x = _CELL_PX + _GAP_PX
    stride_y = _CELL_PX + 2 * _LINE_HEIGHT_PX + _GAP_PX
    size = (_GAP_PX + _COLUMN_COUNT * stride_x, _GAP_PX + len(rows) * stride_y)
    sheet = Image.new("RGB", size, BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(sheet)
    title_font = ImageFont.load_default(15)
    caption_font = ImageFont.load_default(12)
    all_classes = np.ones(len(detections.classes), bool)
    with ExitStack() as stack:

        @cache
        def open_scene(image_index: int) -> Scene:
            return stack.enter_context(Scene(detections.images[image_index].path, **scene_options))

        for row, (title, instances) in enumerate(rows.items()):
            title_y = _GAP_PX + row * stride_y
            y = title_y + _LINE_HEIGHT_PX
            draw.text(
                (_GAP_PX, title_y), title if len(instances) else f"{title}: none", TEXT_COLOUR, title_font
            )
            for column, index in enumerate(select_round_robin(instances.labels, all_classes, _COLUMN_COUNT)):
                x = _GAP_PX + column * stride_x
                scene = open_scene(instances.image_indices[index])
                sheet.paste(_render_cell(scene, instances[index : index + 1], geometry), (x, y))
                caption = f"{instances.scores[index]:.2f} {detections.classes[instances.labels[index]]}"
                draw.text((x, y + _CELL_PX + 2), caption[:22], TEXT_COLOUR, caption_font)
    sheet.save(path)


def _render_cell(scene: Scene, detection: Instances, geometry: Geometry) -> Image.Image:
    pixels, origin, scale = read_context_crop(
        lambda window, size: scene.picture(window, size)[0],
        (scene.width, scene.height),
        detection.boxes,
        _CELL_PX,
    )
    boxes = (detection.boxes - np.tile(origin, 2)) * scale
    shapes = shapely.transform(build_geometries(detection, geometry), lambda xy: (xy - origin) * scale)
    return draw_boxes(
        pixels, boxes, detection.labels, (), captions=False, shapes_px=None if geometry == "box" else shapes
    )
