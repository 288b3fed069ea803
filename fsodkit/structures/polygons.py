"""The polygons of many instances as flat arrays, so that they are indexed and transformed without shapely."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsodkit.structures.boxes import Flags, Floats, Ints


@dataclass(frozen=True)
class Polygons:
    """Zero or more rings for each of N instances. Each exterior ring is followed by its holes."""

    vertices: Floats
    """(V, 2) x and y in pixels, ring after ring. A ring does not repeat its first vertex."""
    vertex_counts: Ints
    """(R,) vertices in each ring."""
    is_hole: Flags
    """(R,)."""
    ring_counts: Ints
    """(N,) rings of each instance; 0 for an instance that has only a box."""

    @classmethod
    def create_empty(cls, instance_count: int) -> Self:
        """Return `instance_count` rows without a ring."""
        no_rings = np.empty(0, np.int64)
        return cls(np.empty((0, 2)), no_rings, np.empty(0, bool), np.zeros(instance_count, np.int64))

    @classmethod
    def from_rings(cls, vertices: Floats) -> Self:
        """Return (N, V, 2) `vertices` as one exterior ring for each of N instances."""
        count, vertex_count, _ = vertices.shape
        return cls(
            vertices.reshape(-1, 2),
            np.full(count, vertex_count),
            np.zeros(count, bool),
            np.ones(count, np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, in order."""
        return cls(
            *(np.concatenate(arrays) for arrays in zip(*(vars(p).values() for p in parts), strict=True))
        )

    @classmethod
    def from_coco(cls, segmentations: Sequence[Sequence[Sequence[float]]]) -> Self:
        """Return the polygons of COCO `segmentations`: for each instance, rings of x, y, x, y..."""
        rings = [np.array(ring, np.float64).reshape(-1, 2) for rings in segmentations for ring in rings]
        if any(len(ring) < 3 for ring in rings):
            raise ValueError("a polygon has fewer than 3 vertices")
        return cls(
            vertices=np.concatenate([np.empty((0, 2)), *rings]),
            vertex_counts=np.array([len(ring) for ring in rings], np.int64),
            is_hole=np.zeros(len(rings), bool),
            ring_counts=np.array([len(rings) for rings in segmentations], np.int64),
        )

    def to_coco(self) -> list[list[list[float]]]:
        """Return each instance's COCO polygons, to two decimals, with no closing point and no holes."""
        segmentations: list[list[list[float]]] = [[] for _ in range(len(self))]
        coordinates = self.vertices.round(2).ravel().tolist()
        offsets = [0, *(2 * self.vertex_counts.cumsum()).tolist()]
        row_of_ring = np.repeat(np.arange(len(self)), self.ring_counts).tolist()
        for ring in np.flatnonzero(~self.is_hole).tolist():
            segmentations[row_of_ring[ring]].append(coordinates[offsets[ring] : offsets[ring + 1]])
        return segmentations

    def __len__(self) -> int:
        return len(self.ring_counts)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        selected = np.arange(len(self))[rows]
        rings = _expand_ranges(self.ring_counts, selected)
        vertices = self.vertices[_expand_ranges(self.vertex_counts, rings)]
        return type(self)(
            vertices, self.vertex_counts[rings], self.is_hole[rings], self.ring_counts[selected]
        )

    def split(self, boundaries: Sequence[int]) -> list[Self]:
        """Return the rows between each pair of consecutive `boundaries`, in linear time."""
        rings = np.r_[0, self.ring_counts.cumsum()]
        vertices = np.r_[0, self.vertex_counts.cumsum()][rings]
        return [
            type(self)(
                self.vertices[vertices[start] : vertices[end]],
                self.vertex_counts[rings[start] : rings[end]],
                self.is_hole[rings[start] : rings[end]],
                self.ring_counts[start:end],
            )
            for start, end in pairwise(boundaries)
        ]

    @property
    def present(self) -> Flags:
        """(N,) whether each instance has a polygon."""
        return self.ring_counts > 0

    def compute_bounds(self) -> Floats:
        """Return the (P, 4) bounding boxes of the P instances that are `present`."""
        first_rings = (self.ring_counts.cumsum() - self.ring_counts)[self.present]
        starts = (self.vertex_counts.cumsum() - self.vertex_counts)[first_rings]
        return np.hstack([bound.reduceat(self.vertices, starts) for bound in (np.minimum, np.maximum)])

    def compute_exterior_areas(self) -> Floats:
        """Return the (N,) square pixels inside each instance's exterior rings; 0 if it has none."""
        areas = np.abs(self._compute_signed_areas()) * ~self.is_hole
        row_of_ring = np.repeat(np.arange(len(self)), self.ring_counts)
        return np.bincount(row_of_ring, areas, len(self)).astype(np.float64)

    def compute_total_area(self) -> float:
        """Return the square pixels of all rows, without their holes."""
        return float(np.abs(self._compute_signed_areas()) @ np.where(self.is_hole, -1, 1))

    def contains(self, points: Floats) -> Flags:
        """Return whether each of the (P, 2) `points`, as x and y, lies in any row and outside its holes.

        As with pixels, a top or left edge is inside, and a bottom or right edge is outside.
        """
        order = np.argsort(points[:, 1])
        x, y = points[order].T
        ring, following = self._index_vertices()
        ring_signs = np.sign(self._compute_signed_areas()) * np.where(self.is_hole, -1, 1)
        starts = np.searchsorted(y, self.vertices[:, 1])
        winding_numbers = np.zeros(len(points))
        for vertex in np.flatnonzero(starts != starts[following]):
            x0, y0 = self.vertices[vertex]
            x1, y1 = self.vertices[following[vertex]]
            rows = slice(*sorted((starts[vertex], starts[following[vertex]])))
            is_left = x[rows] < x0 + (y[rows] - y0) * (x1 - x0) / (y1 - y0)
            winding_numbers[rows] += is_left * np.sign(y1 - y0) * ring_signs[ring[vertex]]
        is_inside = np.empty(len(points), bool)
        is_inside[order] = winding_numbers > 0
        return is_inside

    def mask_rows(self, keep: Flags) -> Self:
        """Return all N rows, with rings only where (N,) `keep` is true."""
        return replace(self[keep], ring_counts=self.ring_counts * keep)

    def transform(self, affine: Floats) -> Self:
        """Return the polygons after the (2, 3) `affine`."""
        return replace(self, vertices=self.vertices @ affine[:, :2].T + affine[:, 2])

    def clip(self, window: Sequence[float]) -> Self:
        """Return what lies in `window` (Sutherland-Hodgman). A ring that it cuts in two stays one ring."""
        clipped = self
        for side, limit in enumerate(window):
            clipped = clipped._clip_to_half_plane(side % 2, limit, 1 if side < 2 else -1)
        kept = clipped.vertex_counts >= 3
        instance_of_ring = np.repeat(np.arange(len(self)), self.ring_counts)
        return type(self)(
            clipped.vertices[np.repeat(kept, clipped.vertex_counts)],
            clipped.vertex_counts[kept],
            self.is_hole[kept],
            np.bincount(instance_of_ring[kept], minlength=len(self)),
        )

    def _compute_signed_areas(self) -> Floats:
        """Return the (R,) square pixels inside each ring, positive if it runs clockwise in the image."""
        ring, following = self._index_vertices()
        x, y = self.vertices.T
        return np.bincount(ring, x * y[following] - y * x[following], len(self.vertex_counts)) / 2

    def _index_vertices(self) -> tuple[Ints, Ints]:
        """Return the (V,) ring index of each vertex, and the (V,) index of the next vertex in that ring."""
        counts = self.vertex_counts
        ring = np.repeat(np.arange(len(counts)), counts)
        first = (counts.cumsum() - counts)[ring]
        return ring, first + (np.arange(len(ring)) - first + 1) % counts[ring]

    def _clip_to_half_plane(self, axis: int, limit: float, inward: int) -> Self:
        ring, following = self._index_vertices()
        depth = inward * (self.vertices[:, axis] - limit)
        crosses = depth * depth[following] < 0
        fraction = np.divide(depth, depth - depth[following], out=np.zeros(len(ring)), where=crosses)
        crossings = self.vertices + fraction[:, None] * (self.vertices[following] - self.vertices)
        emitted = np.column_stack([depth >= 0, crosses])
        return replace(
            self,
            vertices=np.stack([self.vertices, crossings], 1)[emitted],
            vertex_counts=np.bincount(ring[emitted.nonzero()[0]], minlength=len(self.vertex_counts)),
        )


def _expand_ranges(counts: Ints, selected: Ints) -> Ints:
    """Return the indices of the items in the `selected` groups, where group `i` holds `counts[i]` items."""
    lengths = counts[selected]
    source_starts = (counts.cumsum() - counts)[selected]
    return np.arange(lengths.sum()) + np.repeat(source_starts - (lengths.cumsum() - lengths), lengths)
