"""Reading a dataset's images at a model's resolution, as training sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.inference.planning import compute_scale, plan_windows
from fsodkit.progress import track
from fsodkit.scenes.radiometry import Radiometry
from fsodkit.scenes.reader import Scene
from fsodkit.structures.boxes import Window
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.sample import Pixels
from fsodkit.training.images import ArraySource, LabelledImage, PixelSource

_CACHE_BYTES = 1_500_000_000
_WORKER_CACHE_BYTES = 400_000_000
_WINDOW_PX = 1344


class ImageReader:
    """Gives images at the resolution of `card`, and caches decoded windows while memory allows."""

    def __init__(self, card: ModelCard, cache_bytes: int = _CACHE_BYTES) -> None:
        self.card = card
        self.cache: LRUCache[_CachedSource, Pixels] = LRUCache(
            cache_bytes, getsizeof=lambda pixels: pixels.nbytes
        )
        self._radiometry: dict[str, Radiometry] = {}
        self._scene: Scene | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets no open scene, and a smaller, empty cache."""
        return ImageReader, (self.card, _WORKER_CACHE_BYTES), {"_radiometry": self._radiometry}

    def open_image(
        self, image: Image, instances: Instances, complete_area: Polygons | None = None
    ) -> LabelledImage:
        """Return `image`, its `instances` and its `complete_area` in model pixels. No pixel is read."""
        is_rescaled = self.card.resolution_m or self.card.detector.short_side
        scale = compute_scale(self.card, self._open_scene(image)) if is_rescaled else self.card.scale
        width, height = (max(1, round(scale * side)) for side in (image.width, image.height))
        source = _SceneSource(self, image, width / image.width, height / image.height)
        affine = np.array([[source.x_scale, 0, 0], [0, source.y_scale, 0]])
        area = complete_area and complete_area.transform(affine)
        return LabelledImage(source, (0, 0, width, height), instances.transform(affine), complete_area=area)

    def cache_image(self, image: LabelledImage) -> LabelledImage:
        """Return `image`, to be decoded whole and cached when any of it is first read."""
        source = _CachedSource(self, image.source, image.window)
        return replace(image, source=source, window=(0, 0, image.width, image.height))

    def split_image(
        self,
        image: Image,
        instances: Instances,
        window_px: int,
        overlap_px: int,
        complete_area: Polygons | None = None,
    ) -> list[LabelledImage]:
        """Return `image` as cached windows of at most `window_px` model pixels a side."""
        whole = self.open_image(image, instances, complete_area)
        boxes = whole.instances.boxes
        is_inside = (boxes >= 0).all() and (boxes[:, 2:] <= (whole.width, whole.height)).all()
        if max(whole.width, whole.height) <= window_px and is_inside and not complete_area:
            return [self.cache_image(whole)]  # a dataset may have tens of thousands of such tiles
        windows = plan_windows(whole.width, whole.height, 1, window_px, overlap_px)
        return [self.cache_image(whole.crop(tuple(window))) for window in windows.tolist()]

    def split_dataset(
        self,
        dataset: Dataset,
        window_px: int = _WINDOW_PX,
        overlap_px: int = _WINDOW_PX // 4,
        complete_areas: Mapping[str, Polygons] = frozendict(),
    ) -> list[LabelledImage]:
        """Return the windows of `split_image` for every image of `dataset`. `complete_areas` are by path."""
        pairs = list(zip(dataset.images, dataset.instances.split_by_image(len(dataset.images)), strict=True))
        return [
            window
            for image, instances in track(pairs, "Opening images")
            for window in self.split_image(
                image, instances, window_px, overlap_px, complete_areas.get(image.path)
            )
        ]

    def decode_window(self, image: Image, window_px: Window, size: tuple[int, int]) -> Pixels:
        """Return `window_px` of `image`, in scene pixels, resampled to `size`, which is width and height."""
        scene = self._open_scene(image)
        self._radiometry[image.path] = scene.radiometry
        return scene.read_pixels(window_px, size)[0]

    def _open_scene(self, image: Image) -> Scene:
        """The last scene stays open, so that GDAL need not decode its rows again."""
        if self._scene is None or self._scene.path != image.path:
            if self._scene:
                self._scene.close()
            radiometry = self._radiometry.get(image.path)
            self._scene = Scene(image.path, radiometry=radiometry, input_spec=self.card.input_spec)
        return self._scene


@dataclass(frozen=True)
class _SceneSource:
    """A scene at `x_scale` and `y_scale` model pixels per scene pixel."""

    reader: ImageReader
    image: Image
    x_scale: float
    y_scale: float

    def read(self, window: Window) -> Pixels:
        xmin, ymin, xmax, ymax = (
            np.divide(window, (self.x_scale, self.y_scale) * 2).round().astype(int).tolist()
        )
        xmin = min(xmin, self.image.width - 1)
        ymin = min(ymin, self.image.height - 1)
        window_px = (xmin, ymin, max(xmax, xmin + 1), max(ymax, ymin + 1))
        return self.reader.decode_window(
            self.image, window_px, (window[2] - window[0], window[3] - window[1])
        )


@dataclass(frozen=True)
class _CachedSource:
    """A window of another source. It is its own key in the reader's cache."""

    reader: ImageReader
    source: PixelSource
    window: Window

    def read(self, window: Window) -> Pixels:
        pixels = self.reader.cache.get(self)
        if pixels is None:
            pixels = self.source.read(self.window)
            self.reader.cache[self] = pixels
        return ArraySource(pixels).read(window)
