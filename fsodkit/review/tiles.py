"""Map tiles of the scenes, rendered on demand."""

import io
import logging
import math
import threading
from collections.abc import Sequence

import numpy as np
import PIL.Image
from cachetools import LRUCache

from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from fsodkit.structures.dataset import Image

log = logging.getLogger(__name__)

TILE_SIZE_PX = 512
_MAX_DIRECT_READ_PX = 64_000_000
"""A larger scene with no overviews of its own gets one in memory."""
_MAX_OVERVIEW_SIZE_PX = 4096
_STRIP_HEIGHT_PX = 512
_MAX_OPEN_SCENES = 4


class SceneTiles:
    """The tiles of one scene. Any thread may call `render`."""

    def __init__(self, image: Image, input_spec: InputSpec) -> None:
        self._scene = Scene(image.path, input_spec=input_spec)
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._overview: PIL.Image.Image | None = None
        self.overview_factor = 2 ** math.ceil(
            math.log2(max(image.width, image.height) / _MAX_OVERVIEW_SIZE_PX)
        )
        self.overview_progress = 1.0
        """The fraction of the in-memory overview that is built."""
        fill_values = self._scene.render_radiometry.fill_values  # with these, `Scene` reads no overviews
        has_overviews = bool(self._scene.raster.overviews(1)) and not fill_values
        if image.width * image.height > _MAX_DIRECT_READ_PX and not has_overviews:
            self._overview = PIL.Image.new("RGB", self._compute_size(self.overview_factor), "#2a313b")
            self.overview_progress = 0
            threading.Thread(target=self._build_overview, daemon=True).start()

    def render(self, factor: int, column: int, row: int) -> bytes:
        """Return a PNG tile of the scene reduced `factor` times, a power of 2. It is transparent outside."""
        width, height = self._compute_size(factor)
        x = column * TILE_SIZE_PX
        y = row * TILE_SIZE_PX
        if not (0 <= x < width and 0 <= y < height):
            raise InputError(f"Tile {column}, {row} at reduction {factor} is outside the scene.")
        size = (min(TILE_SIZE_PX, width - x), min(TILE_SIZE_PX, height - y))
        window = np.array([x, y, x + size[0], y + size[1]]) * factor
        window[2:] = np.minimum(window[2:], (self._scene.width, self._scene.height))
        with self._lock:
            if self._overview and factor >= self.overview_factor:
                box = tuple((window / self.overview_factor).tolist())
                content = self._overview.resize(size, PIL.Image.Resampling.BOX, box)
            else:
                content = PIL.Image.fromarray(self._scene.picture(window, size)[0])
        if size != (TILE_SIZE_PX, TILE_SIZE_PX):
            content = content.convert("RGBA").crop((0, 0, TILE_SIZE_PX, TILE_SIZE_PX))
        stream = io.BytesIO()
        content.save(stream, "PNG", compress_level=0)  # compression costs more than the loopback transfer
        return stream.getvalue()

    def cancel_overview(self) -> None:
        self._is_cancelled = True

    def _compute_size(self, factor: int) -> tuple[int, int]:
        return math.ceil(self._scene.width / factor), math.ceil(self._scene.height / factor)

    def _build_overview(self) -> None:
        assert self._overview
        factor = self.overview_factor
        source = self._scene
        try:
            with Scene(source.path, radiometry=source.radiometry, input_spec=source.input_spec) as scene:
                for y in range(0, scene.height, _STRIP_HEIGHT_PX):
                    if self._is_cancelled:
                        return
                    end = min(y + _STRIP_HEIGHT_PX, scene.height)
                    size = (self._overview.width, math.ceil((end - y) / factor))
                    strip = PIL.Image.fromarray(scene.picture((0, y, scene.width, end), size)[0])
                    with self._lock:
                        self._overview.paste(strip, (0, y // factor))
                    self.overview_progress = end / scene.height
        except InputError as error:
            log.warning("%s", error)
            self.overview_progress = 1


class _SceneCache(LRUCache[int, SceneTiles]):
    def popitem(self) -> tuple[int, SceneTiles]:
        index, tiles = super().popitem()
        tiles.cancel_overview()
        return index, tiles


class TileSource:
    """Opens `images` by index, and keeps the most recently used ones open."""

    def __init__(self, images: Sequence[Image], input_spec: InputSpec) -> None:
        self._images = images
        self._input_spec = input_spec
        self._scenes = _SceneCache(_MAX_OPEN_SCENES)
        self._lock = threading.Lock()

    def open_scene(self, image_index: int) -> SceneTiles:
        with self._lock:
            if image_index not in self._scenes:
                self._scenes[image_index] = SceneTiles(self._images[image_index], self._input_spec)
            return self._scenes[image_index]

    def close(self) -> None:
        """Stop building overviews."""
        with self._lock:
            for tiles in self._scenes.values():
                tiles.cancel_overview()
