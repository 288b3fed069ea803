"""Labelled imagery cropped from NWPU VHR-10. Each dataset directory holds `images/` and `labels.csv`."""

import csv
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from PIL import Image

from fsodkit.formats.labels import read_labels
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances

CRS = "EPSG:32631"
GRID = rasterio.Affine(0.5, 0, 490_000, 0, -0.5, 4_650_000)

_CELL_PX = 512
_PITCH_PX = 28


class Crop(NamedTuple):
    rgb: NDArray[np.uint8]
    box_px: NDArray[np.float64]
    label: NDArray[np.int64]


@cache
def _load_dataset(nwpu: Path) -> Dataset:
    return read_labels([nwpu]).dataset


def _iterate_crops(nwpu: Path, size_px: int) -> Iterator[Crop]:
    """Yield square crops indefinitely, each around one object, with the objects that are fully inside.

    The order is random, except that the first crop has two classes, for use as base and novel.
    """
    dataset = _load_dataset(nwpu)
    candidates = []
    for image, boxes in zip(
        dataset.images, dataset.instances.split_by_image(len(dataset.images)), strict=True
    ):
        if len(boxes) and min(image.width, image.height) >= size_px:
            centre = boxes.boxes[0].reshape(2, 2).mean(0).astype(int)
            corner = np.clip(centre - size_px // 2, 0, (image.width - size_px, image.height - size_px))
            box = boxes.boxes - np.tile(corner, 2)
            is_inside = ((box >= 0) & (box <= size_px)).all(1)
            if is_inside.any():
                candidates.append((image.path, corner.tolist(), box[is_inside], boxes.labels[is_inside]))
    candidates = [candidates[i] for i in np.random.default_rng(0).permutation(len(candidates))]
    first = next((i for i, candidate in enumerate(candidates) if len(set(candidate[3])) > 1), 0)
    for path, (x, y), box, label in cycle(candidates[first:] + candidates[:first]):
        with Image.open(path) as source:
            yield Crop(np.array(source.convert("RGB").crop((x, y, x + size_px, y + size_px))), box, label)


def _write_labels(directory: Path, nwpu: Path, rows: Iterable[tuple[str, NDArray, NDArray]]) -> None:
    """Write `labels.csv`. Each of `rows` is an image name, its (N, 4) boxes and its (N,) labels."""
    classes = _load_dataset(nwpu).classes
    with (directory / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image_path", "xmin", "ymin", "xmax", "ymax", "label"])
        for name, boxes, labels in rows:
            writer.writerows([name, *box, classes[label]] for box, label in zip(boxes, labels, strict=True))


def write_mosaic(directory: Path, nwpu: Path, width: int, height: int, scene_type: str = "tiled") -> None:
    """Write a georeferenced scene of `width` × `height` px.

    `scene_type` is `tiled` or `striped` (both DEFLATE), `png`, or `16-bit` (four bands).
    """
    (directory / "images").mkdir()
    path = directory / "images" / ("scene.png" if scene_type == "png" else "scene.tif")
    tiff = path.with_suffix(".tif")
    is_16_bit = scene_type == "16-bit"
    blocks = {"tiled": True, "blockxsize": _CELL_PX, "blockysize": _CELL_PX}
    options = {
        "tiled": blocks | {"compress": "deflate", "predictor": 2},
        "striped": {"compress": "deflate", "predictor": 2},
        "png": {},
        "16-bit": blocks | {"compress": "zstd", "zstd_level": 1, "predictor": 2},
    }[scene_type] | {"bigtiff": "if_safer", "num_threads": "all_cpus"}
    count, dtype = (4, "uint16") if is_16_bit else (3, "uint8")
    noise = np.random.default_rng(0).integers(0, 8, (4, _CELL_PX, width), np.uint16) if is_16_bit else None
    crops = _iterate_crops(nwpu, _CELL_PX)
    rows = []
    with rasterio.open(tiff, "w", "GTiff", width, height, count, CRS, GRID, dtype, **options) as raster:
        for y in range(0, height, _CELL_PX):
            strip = np.empty((3, _CELL_PX, width + _CELL_PX), np.uint8)
            for x, crop in zip(range(0, width, _CELL_PX), crops, strict=False):
                strip[..., x : x + _CELL_PX] = crop.rgb.transpose(2, 0, 1)
                box = crop.box_px + np.tile((x, y), 2)
                inside = (box[:, 2:] <= (width, height)).all(1)
                rows.append((path.name, box[inside], crop.label[inside]))
            values = (
                strip[[0, 1, 2, 1], :, :width] * np.uint16(8) + noise if is_16_bit else strip[..., :width]
            )
            raster.write(values[:, : height - y], window=((y, min(y + _CELL_PX, height)), (0, width)))
    if path != tiff:
        rasterio.shutil.copy(tiff, path, driver="PNG", zlevel=1)
        tiff.unlink()
    _write_labels(directory, nwpu, rows)


def write_images(directory: Path, nwpu: Path, count: int, size_px: int) -> None:
    """Write `count` JPEG images of `size_px` × `size_px`."""
    (directory / "images").mkdir()
    rows = []
    for index, crop in enumerate(islice(_iterate_crops(nwpu, size_px), count)):
        Image.fromarray(crop.rgb).save(directory / "images" / f"{index:04}.jpg", quality=92)
        rows.append((f"{index:04}.jpg", crop.box_px, crop.label))
    _write_labels(directory, nwpu, rows)


def write_dense_tile(directory: Path, nwpu: Path, objects: int) -> None:
    """Write one tile with a grid of `objects` objects: storage tanks, and a vehicle at every tenth index."""
    dataset = _load_dataset(nwpu)
    grid_size = int(np.ceil(np.sqrt(objects)))
    tank, vehicle = map(dataset.classes.index, ("storage tank", "vehicle"))
    label = np.where(np.arange(objects) % 10, tank, vehicle)
    corner = np.column_stack(np.divmod(np.arange(objects), grid_size)) * _PITCH_PX
    crops = {
        class_index: _crop_first_object(dataset, dataset.instances[dataset.instances.labels == class_index])
        for class_index in (tank, vehicle)
    }
    tile = Image.new("RGB", (grid_size * _PITCH_PX,) * 2, "grey")
    for class_index, position in zip(label, corner.tolist(), strict=True):
        tile.paste(crops[class_index], tuple(position))
    (directory / "images").mkdir()
    tile.save(directory / "images" / "tile.png")
    _write_labels(directory, nwpu, [("tile.png", np.hstack([corner + 1, corner + _PITCH_PX - 1]), label)])


def _crop_first_object(dataset: Dataset, boxes: Instances) -> Image.Image:
    with Image.open(dataset.images[boxes.image_indices[0]].path) as source:
        return source.crop(tuple(boxes.boxes[0].tolist())).resize((_PITCH_PX, _PITCH_PX))


def write_samples(directory: Path, nwpu: Path, count: int, size_px: int) -> None:
    """Write `samples.npz`: `count` training samples as arrays, for a training loop without file I/O."""
    rgb, boxes, labels = zip(*islice(_iterate_crops(nwpu, size_px), count), strict=True)
    sample_indices = np.repeat(np.arange(count), list(map(len, labels)))
    np.savez(
        directory / "samples.npz",
        pixels=rgb,
        box_px=np.vstack(boxes),
        label=np.hstack(labels),
        sample_indices=sample_indices,
    )
