"""A contact sheet of labelled tiles, rendered as model input, to reveal a wrong CRS or band order."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsodkit.report.drawing import BACKGROUND_COLOUR, TEXT_COLOUR, draw_boxes, get_class_colour
from fsodkit.scenes.reader import Scene
from fsodkit.structures.dataset import Dataset

_CELL_PX = 384
_GAP_PX = 8
_LINE_HEIGHT_PX = 20
_MAX_COLUMN_COUNT = 4
_MAX_TILE_COUNT = 12
_IGNORE_COLOUR = "#a0a0a0"


def write_contact_sheet(path: Path, tiles: Dataset, candidates: Sequence[int]) -> None:
    """Write an image of up to 12 evenly spaced `candidates` (indices in `tiles`), labelled tiles first."""
    is_labelled = np.isin(candidates, tiles.instances.image_indices)
    selected: list[int] = []
    for pool in (np.compress(is_labelled, candidates), np.compress(~is_labelled, candidates)):
        count = min(len(pool), _MAX_TILE_COUNT - len(selected))
        selected += pool[np.linspace(0, len(pool) - 1, count).astype(int)].tolist()

    instances = tiles.instances[np.isin(tiles.instances.image_indices, selected)]
    labels = np.unique(instances.labels[~instances.ignore]).tolist()
    legend = [(tiles.classes[label], get_class_colour(label)) for label in labels]
    if instances.ignore.any():
        legend.append(("ignore region", _IGNORE_COLOUR))

    column_count = min(len(selected), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(selected) / _MAX_COLUMN_COUNT)
    stride_x = _CELL_PX + _GAP_PX
    stride_y = _CELL_PX + _LINE_HEIGHT_PX + _GAP_PX
    legend_column_count = 2 * column_count
    legend_top = _GAP_PX + row_count * stride_y
    height = legend_top + math.ceil(len(legend) / legend_column_count) * _LINE_HEIGHT_PX
    sheet = Image.new("RGB", (_GAP_PX + column_count * stride_x, height), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(13)
    for cell_index, tile_index in enumerate(selected):
        row, column = divmod(cell_index, column_count)
        x = _GAP_PX + column * stride_x
        y = _GAP_PX + row * stride_y
        cell = _render_cell(tiles, tile_index)
        sheet.paste(cell, (x, y))
        draw.text((x, y + cell.height + 2), tiles.images[tile_index].id[-48:], TEXT_COLOUR, font)
    for entry_index, (name, colour) in enumerate(legend):
        row, column = divmod(entry_index, legend_column_count)
        x = _GAP_PX + column * stride_x // 2
        y = legend_top + row * _LINE_HEIGHT_PX
        draw.rectangle((x, y + 2, x + 11, y + 13), fill=colour)
        draw.text((x + 18, y), name[:26], TEXT_COLOUR, font)
    sheet.save(path, quality=90, subsampling=0)


def _render_cell(tiles: Dataset, index: int) -> Image.Image:
    tile = tiles.images[index]
    instances = tiles.instances[tiles.instances.image_indices == index]
    scale = _CELL_PX / max(tile.width, tile.height)
    size = max(1, round(tile.width * scale)), max(1, round(tile.height * scale))
    with Scene(tile.path) as scene:
        rgb, _ = scene.picture((0, 0, tile.width, tile.height), size)
    objects = instances[~instances.ignore]
    cell = draw_boxes(rgb, objects.boxes * scale, objects.labels, tiles.classes, captions=False)
    for box in instances.boxes[instances.ignore] * scale:
        ImageDraw.Draw(cell, "RGBA").rectangle(box.tolist(), _IGNORE_COLOUR + "60", _IGNORE_COLOUR)
    return cell
