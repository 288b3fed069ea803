"""Cutting scenes into a directory of tiles: one thread reads while others encode."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio

from fsodkit.errors import InputError
from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.opening import create_gdal_env
from fsodkit.scenes.pixels import RasterBlock
from fsodkit.scenes.radiometry import Radiometry
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.tile_writer import TileWriter
from fsodkit.settings.tile import TileSettings
from fsodkit.structures.dataset import Image


def compute_tile_offsets(length: int, size: int, overlap: int) -> list[int]:
    """Every stride along one side, with the last tile moved back to end at the edge."""
    last = max(length - size, 0)
    return [*range(0, last, size - overlap), last]


# A file in square blocks can be read in narrow panels for free. One in whole rows (striped TIFF, PNG, JPEG)
# is decoded again for each panel, so its panels are as wide as memory allows.
_BLOCKED_PANEL_BYTES = 32 << 20
_STRIPED_PANEL_BYTES = 384 << 20


def read_tile_blocks(scene: Scene, size: int, overlap: int) -> Iterator[tuple[int, int, RasterBlock]]:
    """The offset `x`, `y` and the values of every window of the grid, a panel of columns at a time."""
    width, height = min(size, scene.width), min(size, scene.height)
    dtype = np.dtype("complex64" if scene.dtype == "complex_int16" else scene.dtype)
    striped = scene.raster.block_shapes[0][1] >= scene.width
    budget = _STRIPED_PANEL_BYTES if striped else _BLOCKED_PANEL_BYTES
    columns = max(1, budget // (height * (size - overlap) * scene.raster.count * dtype.itemsize))
    xs = compute_tile_offsets(scene.width, size, overlap)
    for first in range(0, len(xs), columns):
        panel = xs[first : first + columns]
        left, right = panel[0], panel[-1] + width
        values = np.empty((scene.raster.count, height, right - left), dtype)
        mask = np.empty(values.shape[1:], bool) if scene.masked else None
        bottom = 0
        for y in compute_tile_offsets(scene.height, size, overlap):
            # Rows shared with the band above are kept: going back would restart a PNG's decoder.
            shared = bottom - y
            for plane in (*values, *([] if mask is None else [mask])):
                plane[:shared] = plane[height - shared :]
            new = scene.read((left, bottom, right, y + height), out=values[:, shared:])
            if mask is not None:
                mask[shared:] = new.mask
            bottom = y + height
            for x in panel:
                span = slice(x - left, x - left + width)
                tile_mask = None if mask is None else mask[:, span].copy()
                yield x, y, RasterBlock(values[..., span].copy(), new.bands, tile_mask)


MAX_TILES = 2_000_000

_MAX_THREADS = 8  # beyond this the one reading thread is the limit
_QUEUED_BYTES = 128 << 20
_CACHE_BYTES = 48 << 20  # each row is read once, so only blocks that straddle two bands are worth keeping


class TileResult(NamedTuple):
    """One window of the grid, with its scene's radiometry and georeference."""

    tile: Image
    written: bool
    """False for a window that is all nodata."""
    radiometry: Radiometry | None
    georeference: Georeference | None


def count_windows(images: Sequence[Image], settings: TileSettings) -> int:
    """Return the number of windows. Raises `InputError` above `MAX_TILES`."""
    grid = settings.size, settings.overlap
    count = sum(
        len(compute_tile_offsets(i.width, *grid)) * len(compute_tile_offsets(i.height, *grid)) for i in images
    )
    if count > MAX_TILES:
        raise InputError(
            f"{images[0].path}{' and the other scenes' if images[1:] else ''}: --size {settings.size} with "
            f"--overlap {settings.overlap} gives {count:,} tiles, past the limit of {MAX_TILES:,}. "
            "Use a larger size, a smaller overlap or fewer scenes."
        )
    return count


def write_tiles(
    images: Sequence[Image], directory: Path, settings: TileSettings, input_spec: InputSpec
) -> Generator[TileResult]:
    """Write each scene's tiles into `directory`, yielding every window once it is done."""
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    pending: deque[Future[TileResult]] = deque()
    with (
        create_gdal_env(),
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
        ThreadPoolExecutor(thread_count) as pool,
    ):
        for image in images:
            with Scene(image.path, input_spec=input_spec) as scene:
                if (scene.width, scene.height) != (image.width, image.height):
                    raise InputError(
                        f"{image.path}: is {scene.width} × {scene.height} px, but its labels are for "
                        f"{image.width} × {image.height}. Use the image that was labelled."
                    )
                writer = TileWriter(scene, settings.format)
                for x, y, block in read_tile_blocks(scene, settings.size, settings.overlap):
                    name = f"{image.id}_{x}_{y}"
                    path = str(directory / f"{name}.{settings.format}")
                    _, height, width = block.values.shape
                    tile = Image(name, path, width, height, image.subset, image.id, x, y)
                    pending.append(pool.submit(_write_tile, writer, block, tile))
                    while len(pending) > min(4 * thread_count, _QUEUED_BYTES // block.values.nbytes):
                        yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _write_tile(writer: TileWriter, block: RasterBlock, tile: Image) -> TileResult:
    written = writer.write(block, tile.x, tile.y, Path(tile.path))
    return TileResult(tile, written, writer.radiometry, writer.georeference)
