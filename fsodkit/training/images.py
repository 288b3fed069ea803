"""Labelled images as training sees them: in model pixels, with no knowledge of files or maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from fsodkit.structures.boxes import Floats, Window, compute_areas
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.sample import Pixels

MIN_VISIBLE = 0.4
"""An object cropped to less than this fraction of its box cannot be recognized, and is ignored."""
_MIN_COMPLETE_AREA_PX = 1


class PixelSource(Protocol):
    """Pixels that are decoded on demand."""

    def read(self, window: Window) -> Pixels:
        """Return the (H, W, C) pixels of `window`."""


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Pixels that are in memory."""

    pixels: Pixels

    def read(self, window: Window) -> Pixels:
        xmin, ymin, xmax, ymax = window
        return self.pixels[ymin:ymax, xmin:xmax]


@dataclass(frozen=True)
class LabelledImage:
    """A window of a pixel source, with the labels that the stage may see."""

    source: PixelSource
    window: Window
    """In the pixels of `source`."""
    instances: Instances
    """In the pixels of the window."""
    partially_labelled: bool = False
    """Novel objects may be present unlabelled."""
    complete_area: Polygons | None = None
    """One row, in the pixels of the window: where every object is labelled. None if there is no such area."""

    @classmethod
    def from_array(cls, pixels: Pixels, instances: Instances) -> Self:
        """Return the whole (H, W, C) array `pixels` with `instances`."""
        return cls(ArraySource(pixels), (0, 0, pixels.shape[1], pixels.shape[0]), instances)

    @property
    def width(self) -> int:
        return self.window[2] - self.window[0]

    @property
    def height(self) -> int:
        return self.window[3] - self.window[1]

    def read(self, window: Window | None = None) -> Pixels:
        """Return the (H, W, C) pixels of `window` in this image; by default, all of them."""
        return self.source.read(self._to_source(window) if window else self.window)

    def has_novel_object(self, base_class_count: int) -> bool:
        """Return whether any object has a label after the first `base_class_count`."""
        is_object = self.instances.origin != Origin.NEGATIVE
        return bool((is_object & (self.instances.labels >= base_class_count)).any())

    def mark_partially_labelled(self, base_class_count: int) -> Self:
        """Return the image, marked if it holds a novel object, since objects of a class occur in groups."""
        return replace(self, partially_labelled=self.has_novel_object(base_class_count))

    def crop(self, window: Window) -> Self:
        """Return `window` of this image, with its part of the instances. No pixel is read."""
        xmin, ymin, xmax, ymax = window
        bounds = (0, 0, xmax - xmin, ymax - ymin)
        instances = self.instances.translate(-xmin, -ymin).clip(bounds, MIN_VISIBLE)
        translation = np.array([[1, 0, -xmin], [0, 1, -ymin]], float)
        area = self.complete_area and self.complete_area.transform(translation).clip(bounds)
        if area and area.compute_total_area() < _MIN_COMPLETE_AREA_PX:
            area = None
        return replace(self, window=self._to_source(window), instances=instances, complete_area=area)

    def crop_around(self, box: Floats, margin_px: int) -> Self:
        """Return the crop that holds the (4,) `box` and `margin_px` around it."""
        bounds = np.r_[np.floor(box[:2] - margin_px), np.ceil(box[2:] + margin_px)]
        xmin, ymin, xmax, ymax = bounds.clip(0, [self.width, self.height] * 2).astype(int).tolist()
        return self.crop((xmin, ymin, xmax, ymax))

    def _to_source(self, window: Window) -> Window:
        x, y = self.window[:2]
        return window[0] + x, window[1] + y, window[2] + x, window[3] + y


@dataclass(frozen=True)
class Shot:
    """One of the K objects of a class, in its surroundings."""

    image: LabelledImage
    id: int
    """The object's id among the instances of `image`."""

    @property
    def row(self) -> int:
        return int(np.flatnonzero(self.image.instances.ids == self.id)[0])

    @property
    def label(self) -> int:
        return int(self.image.instances.labels[self.row])

    @property
    def box(self) -> Floats:
        return self.image.instances.boxes[self.row]

    def crop(self, margin_px: int) -> Self:
        """Return the shot with only `margin_px` of its surroundings."""
        return replace(self, image=self.image.crop_around(self.box, margin_px))


def compute_class_medians(shots: Sequence[Shot], values: Floats | None = None) -> Floats:
    """Return, for each class among N `shots`, the median of (N,) `values`; by default, of their sizes."""
    if values is None:
        values = np.sqrt(compute_areas(np.array([shot.box for shot in shots])))
    labels = np.array([shot.label for shot in shots])
    return np.array([np.median(values[labels == label]) for label in np.unique(labels)])
