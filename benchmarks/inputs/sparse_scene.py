"""A large scene with few objects: labelled images, laid among squares of DOTA that have no label."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import rasterio
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from benchmarks.inputs.imagery import CRS, GRID
from fsodkit.formats.labels import read_labels
from fsodkit.formats.writers.tables import write_csv
from fsodkit.inference.planning import plan_windows
from fsodkit.structures.boxes import compute_areas, compute_ioa
from fsodkit.structures.dataset import Image as ImageRecord
from fsodkit.structures.instances import Instances

_CELL_PX = 1000
_MAX_CELLS_PER_SCENE = 4
_MAX_BLACK_FRACTION = 0.01
_MAX_OCCUPIED_FRACTION = 0.1
"""Of the scene's tiles of 800 px."""


def _iterate_backgrounds(dota: Path, rng: Generator) -> Iterator[NDArray[np.uint8]]:
    """Yield squares that no label touches and that have no black border, a few from each scene."""
    dataset = read_labels([dota]).dataset
    labels = dataset.instances.split_by_image(len(dataset.images))
    for index in rng.permutation(len(labels)):
        image = dataset.images[index]
        corners = np.mgrid[: image.width // _CELL_PX, : image.height // _CELL_PX].reshape(2, -1).T * _CELL_PX
        cells = np.hstack([corners, corners + _CELL_PX])
        cells = cells[~compute_ioa(cells[:, None], labels[index].boxes).any(1)]
        if len(cells):
            with Image.open(image.path) as source:
                for cell in rng.permutation(cells)[:_MAX_CELLS_PER_SCENE].tolist():
                    pixels = np.array(source.crop(cell).convert("RGB"))
                    if (pixels.max(2) < 5).mean() <= _MAX_BLACK_FRACTION:
                        yield pixels


def compute_occupied_fraction(boxes: NDArray[np.float64], size_px: int) -> float:
    """Return the fraction of a square scene's tiles, of 800 px that overlap by 200, that `boxes` touch."""
    return float(compute_ioa(plan_windows(size_px, size_px, 1, 800, 200)[:, None], boxes).any(1).mean())


def write_sparse_scene(directory: Path, dota: Path, source: Path, size_px: int, object_px: float) -> None:
    """Write `scene.tif` and `labels.csv`, with images of the dataset `source` in under a tenth of the tiles.

    Unless `object_px` is 0, those images are resized so that their median object has that size.
    """
    objects = read_labels([source]).dataset
    rng = np.random.default_rng(0)
    scale = object_px / np.median(np.sqrt(compute_areas(objects.instances.boxes))) if object_px else 1
    labels = objects.instances.split_by_image(len(objects.images))
    cell_count = -(-size_px // _CELL_PX)
    patches = {}
    instances = Instances.from_boxes()
    cells = rng.permutation(np.mgrid[: size_px // _CELL_PX, : size_px // _CELL_PX].reshape(2, -1).T).tolist()
    for (row, column), index in zip(cells, rng.permutation(len(labels)), strict=False):
        part = labels[index][(scale * labels[index].boxes <= _CELL_PX).all(1)]
        boxes = scale * part.boxes + _CELL_PX * np.array([column, row] * 2)
        added = Instances.concatenate([instances, Instances.from_boxes(boxes, labels=part.labels)])
        if patches and compute_occupied_fraction(added.boxes, size_px) >= _MAX_OCCUPIED_FRACTION:
            break
        instances = added
        with Image.open(objects.images[index].path) as image:
            resized = image.convert("RGB").resize([round(scale * side) for side in image.size])
        patches[row, column] = np.array(resized)[:_CELL_PX, :_CELL_PX]

    path = directory / "scene.tif"
    backgrounds = cycle(_iterate_backgrounds(dota, rng))
    options = {"tiled": True, "compress": "deflate", "zlevel": 1, "predictor": 2, "bigtiff": "if_safer"}
    with rasterio.open(path, "w", "GTiff", size_px, size_px, 3, CRS, GRID, "uint8", **options) as raster:
        for row in range(cell_count):
            strip = np.hstack([next(backgrounds) for _ in range(cell_count)])
            for column in range(cell_count):
                if (patch := patches.get((row, column))) is not None:
                    strip[: len(patch), column * _CELL_PX :][:, : patch.shape[1]] = patch
            top = row * _CELL_PX
            strip = strip[: size_px - top, :size_px]
            raster.write(strip.transpose(2, 0, 1), window=((top, top + len(strip)), (0, size_px)))
    record = ImageRecord("scene", path.name, size_px, size_px)
    write_csv(directory / "labels.csv", replace(objects, images=(record,), instances=instances))
