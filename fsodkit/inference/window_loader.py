"""Reading the windows of scenes ahead of the detector."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import repeat
from typing import NamedTuple

import numpy as np
from rasterio.env import get_gdal_config, set_gdal_config

from fsodkit.inference.planning import ScanPlan
from fsodkit.scenes.reader import Scene
from fsodkit.structures.boxes import Flags, Ints
from fsodkit.structures.sample import Pixels

_MAX_CACHE_BYTES = 1 << 30


class ScanJob(NamedTuple):
    """A scene to scan. It is opened when its first window is due, on the thread that reads."""

    open_scene: Callable[[], AbstractContextManager[Scene]]
    plan: ScanPlan


class LoadedWindow(NamedTuple):
    """A window at the model's resolution."""

    window_px: Ints
    """(4,) in scene pixels."""
    image: Pixels
    valid: Flags
    """(H, W) where `image` is not nodata."""


def read_windows(jobs: Sequence[ScanJob], indices: range) -> Generator[LoadedWindow]:
    """Yield the windows with these `indices`, which count through all the `jobs`."""
    offset = 0
    for open_scene, plan in jobs:
        windows = plan.windows_px[max(indices.start - offset, 0) : max(indices.stop - offset, 0)]
        offset += len(plan.windows_px)
        if not len(windows):
            continue
        with open_scene() as scene, _reserve_row_cache(scene, int(windows[0, 3] - windows[0, 1])):
            for window in windows:
                width, height = (
                    max(round(side * plan.scale), 1) for side in (window[2:] - window[:2]).tolist()
                )
                yield LoadedWindow(window, *scene.read_pixels(window, (width, height)))


def prefetch_windows(windows: Generator[LoadedWindow], depth: int) -> Generator[LoadedWindow]:
    """Yield `windows`, which are read on another thread, at most `depth` ahead."""
    with ThreadPoolExecutor(1) as executor:
        try:
            for window in executor.map(lambda source: next(source, None), repeat(windows), buffersize=depth):
                if window is None:
                    break
                yield window
        finally:
            executor.submit(windows.close)


@contextmanager
def _reserve_row_cache(scene: Scene, row_count: int) -> Iterator[None]:
    """Let GDAL's cache hold `row_count` rows of a file that is stored in whole rows (striped TIFF,
    PNG, JPEG).

    With less, each window would decode the scene's full width again, and a PNG from its top.
    """
    previous_bytes = get_gdal_config("GDAL_CACHEMAX")
    required_bytes = int(1.2 * row_count * scene.width * scene.raster.count * np.dtype(scene.dtype).itemsize)
    if scene.is_stored_in_rows and "GDAL_CACHEMAX" not in os.environ:
        set_gdal_config("GDAL_CACHEMAX", max(previous_bytes, min(required_bytes, _MAX_CACHE_BYTES)))
    try:
        yield
    finally:
        set_gdal_config("GDAL_CACHEMAX", previous_bytes)
