"""The one container for objects: annotations, training targets, proposals, pseudo-labels and detections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import torch

from fsodkit.structures.boxes import compute_areas, compute_sizes, intersect_boxes, transform_boxes
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.transfer import copy_to_device


class Origin(IntEnum):
    """Where a row of `Instances` came from."""

    ANNOTATION = 0
    DETECTION = 1
    PSEUDO_LABEL = 2
    NEGATIVE = 3
    """A box that is known to hold no object, and is worth training on."""
    EXAMPLE = 4
    """In a list of detections, a box that the user gave to `find`."""
    CANDIDATE = 5
    """An `ignore` box that may be an unlabelled object."""


class ShapeSource(IntEnum):
    """Where a detection's polygon came from."""

    BOX = 0
    DETECTOR = 1
    SEGMENTER = 2
    EXAMPLE = 3


_DTYPES: dict[str, type] = {
    "boxes": np.float64,
    "labels": np.int64,
    "scores": np.float64,
    "ids": np.int64,
    "image_indices": np.int64,
    "ignore": np.bool_,
    "difficult": np.bool_,
    "areas": np.float64,
    "origin": np.uint8,
    "shape_sources": np.uint8,
}
_DEFAULTS = {
    "labels": 0,
    "scores": 1,
    "image_indices": 0,
    "ignore": False,
    "difficult": False,
    "origin": 0,
    "shape_sources": 0,
}


@dataclass(frozen=True)
class Instances[Array = NDArray[Any]]:
    """N objects as columns, which are all NumPy arrays or all tensors. Build one with `from_boxes`.

    Indexing with a mask, an index array or a slice selects rows.
    """

    boxes: Array
    """(N, 4) `xmin, ymin, xmax, ymax` in pixels."""
    labels: Array
    """(N,) class indices."""
    scores: Array
    """(N,) confidence from 0 to 1; 1 for an annotation."""
    ids: Array
    """(N,) stable ids, from 1. The pieces of one object in several tiles share its id."""
    image_indices: Array
    """(N,) indices into the images of the dataset or the batch."""
    ignore: Array
    """(N,) regions that are neither object nor background, such as COCO crowds and truncated boxes."""
    difficult: Array
    """(N,) objects that are trained on, but are neither true positives nor false negatives in VOC scoring."""
    areas: Array
    """(N,) square pixels: of the polygon where there is one, else of the box."""
    origin: Array
    """(N,) values of `Origin`."""
    shape_sources: Array
    """(N,) values of `ShapeSource`."""
    polygons: Polygons | None = None
    """None if no row has more than a box. They stay on the host."""
    oriented_boxes: Array | None = None
    """(N, 5) in an exported graph, which cannot hold `polygons`; NaN for a row that has only its box."""

    @staticmethod
    def from_boxes(
        boxes: ArrayLike = (), polygons: Polygons | None = None, **columns: ArrayLike
    ) -> Instances:
        """Return NumPy instances from (N, 4) `boxes` and any other `columns`. A scalar fills its column."""
        array = np.asarray(boxes, np.float64).reshape(-1, 4)
        values = _DEFAULTS | {"ids": np.arange(1, len(array) + 1), "areas": compute_areas(array)} | columns
        filled: dict[str, Any] = {
            name: np.full(len(array), value, _DTYPES[name]) for name, value in values.items()
        }
        return Instances(array, polygons=polygons, **filled)

    @staticmethod
    def from_tensors(boxes: torch.Tensor, **columns: torch.Tensor) -> Instances[torch.Tensor]:
        """Return detections from (N, 4) `boxes` and other (N,) `columns`. Columns not given are constant."""
        zeros = boxes.new_zeros(1, dtype=torch.long).expand(boxes.shape[0])
        flags = boxes.new_zeros(1, dtype=torch.bool).expand(boxes.shape[0])
        origin = boxes.new_full((1,), Origin.DETECTION, dtype=torch.uint8).expand(boxes.shape[0])
        constant = dict.fromkeys(("labels", "ids", "image_indices"), zeros)
        constant |= {"ignore": flags, "difficult": flags, "origin": origin}
        constant["shape_sources"] = flags.byte()
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        return Instances(boxes, polygons=None, areas=areas, **constant | columns)

    @staticmethod
    def concatenate[Column = NDArray[Any]](parts: Sequence[Instances[Column]]) -> Instances[Column]:
        """Return the rows of all `parts`, in order. No parts give empty NumPy instances."""
        nonempty: list[Instances[Any]] = list(parts)
        if not nonempty:
            nonempty.append(Instances.from_boxes())
        join: Any = np.concatenate if isinstance(nonempty[0].boxes, np.ndarray) else torch.cat
        columns = {name: join([getattr(part, name) for part in nonempty]) for name in _DTYPES}
        if any(part.oriented_boxes is not None for part in nonempty):
            columns["oriented_boxes"] = torch.cat([_pad_oriented_boxes(part) for part in nonempty])
        if all(part.polygons is None for part in parts):
            return Instances(**columns)
        polygons = [part.polygons or Polygons.create_empty(len(part)) for part in parts]
        return Instances(**columns, polygons=Polygons.concatenate(polygons))

    def __len__(self: Instances[Any]) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Any) -> Self:
        columns = {name: getattr(self, name)[rows] for name in _DTYPES}
        if self.oriented_boxes is not None:
            columns["oriented_boxes"] = self.oriented_boxes[rows]  # type: ignore[index]
        if self.polygons is None:
            return replace(self, **columns)
        host_rows = rows.cpu().numpy() if hasattr(rows, "cpu") else rows
        return replace(self, polygons=self.polygons[host_rows], **columns)

    def to(self: Instances, device: torch.device) -> Instances[torch.Tensor]:
        """Return NumPy instances as tensors on `device`, with floats as float32."""

        def convert(name: str, column: Any) -> torch.Tensor:
            tensor = torch.as_tensor(column, dtype=torch.float32 if _DTYPES[name] is np.float64 else None)
            return copy_to_device(tensor, device)

        return self._map_columns(convert)

    def to_numpy(self: Instances[torch.Tensor]) -> Instances:
        """Return tensor instances as NumPy arrays. It waits for the device."""
        return self._map_columns(lambda name, column: column.cpu().numpy().astype(_DTYPES[name]))

    def _map_columns(self, convert: Callable[[str, Any], Any]) -> Instances[Any]:
        return replace(self, **{name: convert(name, getattr(self, name)) for name in _DTYPES})

    def count_by_class(self: Instances, classes: Sequence[str]) -> dict[str, int]:
        """Return the row count of each of `classes`, which `labels` index."""
        return dict(zip(classes, np.bincount(self.labels, minlength=len(classes)).tolist(), strict=True))

    def split_by_image(self: Instances, image_count: int) -> list[Instances]:
        """Return the rows of each of `image_count` images, in their order."""
        ordered = self[np.argsort(self.image_indices, kind="stable")]
        starts = np.searchsorted(ordered.image_indices, np.arange(image_count + 1)).tolist()
        if ordered.polygons is None:
            return [ordered[start:end] for start, end in pairwise(starts)]
        plain = replace(ordered, polygons=None)
        parts = zip(pairwise(starts), ordered.polygons.split(starts), strict=True)
        return [replace(plain[start:end], polygons=polygons) for (start, end), polygons in parts]

    def transform(self: Instances, affine: ArrayLike) -> Instances:
        """Return the instances after the (2, 3) `affine`, which maps x and y in pixels.

        Boxes are exact under scaling, flips and right angles. At any other angle, a box becomes the bounds of
        its transformed polygon, or an estimate if it has none.
        """
        matrix = np.asarray(affine, np.float64)
        area_ratio = abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
        boxes = transform_boxes(self.boxes, matrix)
        polygons = self.polygons and self.polygons.transform(matrix)
        if polygons and np.count_nonzero(matrix[:, :2]) > 2:
            boxes[polygons.present] = polygons.compute_bounds()
        return replace(self, boxes=boxes, polygons=polygons, areas=self.areas * area_ratio)

    def translate(self: Instances, x: float, y: float) -> Instances:
        """Return the instances moved by `x` and `y` pixels."""
        return self.transform([[1, 0, x], [0, 1, y]])

    def clip(self: Instances, window: Sequence[float], min_visible: float = 0) -> Instances:
        """Return the parts inside `window`, which is `xmin, ymin, xmax, ymax`, without the rows outside it.

        A box that is cut shrinks to the visible part of its polygon.
        An object with less than the fraction `min_visible` of its box inside becomes an `ignore` region.
        """
        boxes = self.boxes.clip([*window[:2]] * 2, [*window[2:]] * 2)
        polygons = self.polygons and self.polygons.clip(window)
        if polygons:
            bounds = boxes.copy()
            bounds[polygons.present] = polygons.compute_bounds()
            is_cut = (boxes != self.boxes).any(1)
            boxes[is_cut] = intersect_boxes(boxes, bounds)[is_cut]
        clipped = replace(self, boxes=boxes, polygons=polygons)
        sizes = compute_sizes(clipped.boxes)
        visible_areas = sizes.prod(1)
        full_areas = compute_sizes(self.boxes).prod(1)
        truncated = (visible_areas < min_visible * full_areas) & (self.origin != Origin.NEGATIVE)
        areas = self.areas * visible_areas / full_areas.clip(1e-12)
        visible = sizes.min(1) > 0
        if self.polygons and clipped.polygons:
            visible &= clipped.polygons.present == self.polygons.present
        return replace(clipped, ignore=self.ignore | truncated, areas=areas)[visible]


def _pad_oriented_boxes(instances: Instances[torch.Tensor]) -> torch.Tensor:
    if instances.oriented_boxes is None:
        return instances.boxes.new_full((instances.boxes.shape[0], 5), torch.nan)
    return instances.oriented_boxes
