"""Partitioning a study area into plots, and drawing some with known probabilities."""

import hashlib
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from fsodkit.structures.boxes import Floats, Ints, compute_areas, compute_centres, compute_sizes
from fsodkit.structures.shapely_conversion import Geometries

_MIN_SIDE_OBJECTS = 2
_MAX_SIDE_OBJECTS = 40
"""The longest side of a plot, in object sizes: about what can be searched on one screen."""
_MAX_EMPTY_PLOTS = 100_000
_DETECTION_FRACTION = 0.55
_NEIGHBOUR_FRACTION = 0.3
_AREA_FRACTION = 0.15
"""The parts of the total probability that follow a plot's detections, those around it, and its area."""
_EMPTY_PLOT_PREFERENCE = 10


@dataclass(frozen=True)
class SamplingFrame:
    """M rectangular plots that partition the study area."""

    windows: Ints
    """(M, 4) `xmin, ymin, xmax, ymax`. A plot is the part of its window that lies in its region."""
    region_indices: Ints
    """(M,) the region of each plot."""
    detection_counts: Ints
    """(M,) of all classes."""
    probabilities: Floats
    """(M,) of being drawn first. All are positive, and they sum to 1."""

    @property
    def digest(self) -> str:
        """A hash of the plots and their detection counts."""
        return hashlib.sha256(self.windows.tobytes() + self.detection_counts.tobytes()).hexdigest()

    def draw_plots(self, plot_count: int, seed: int) -> Ints:
        """Return the indices of up to `plot_count` plots, in draw order. A larger count extends the list.

        Each draw is in proportion to `probabilities`, among the plots not yet drawn. The random numbers
        depend on the detections too: otherwise a model trained on one sample would get the same plots again.
        """
        rng = np.random.default_rng([seed, int(self.digest, 16)])
        arrival_times = rng.exponential(size=len(self.windows)) / self.probabilities
        return np.argsort(arrival_times)[:plot_count]


def build_frame(
    regions: Geometries, centres: Floats, region_indices: Ints, object_size: float, max_detections: int
) -> SamplingFrame:
    """Bisect `regions` until each plot is small enough to check, and assign the probabilities.

    Args:
        regions: (S,) disjoint polygons, in pixels. Empty ones get no plot.
        centres: (N, 2) of the detections.
        region_indices: (N,) the region of each detection.
        object_size: The side of a typical object, in pixels.
        max_detections: The most detections in a plot, unless they overlap.
    """
    shapely.prepare(regions)
    tree = KDTree(centres)
    min_side = max(_MIN_SIDE_OBJECTS * object_size, 1)
    max_side = max(_MAX_SIDE_OBJECTS * object_size, np.sqrt(shapely.area(regions).sum() / _MAX_EMPTY_PLOTS))
    bounds = np.nan_to_num(shapely.bounds(regions))
    windows = np.hstack([np.floor(bounds[:, :2]), np.ceil(bounds[:, 2:])])
    owners = np.arange(len(regions))
    window_indices = region_indices
    leaves = []
    while len(windows):
        counts = np.bincount(window_indices, minlength=len(windows))
        neighbour_counts = _count_neighbours(tree, windows)
        sides = compute_sizes(windows).max(1)
        is_crowded = np.maximum(counts, neighbour_counts) > max_detections
        is_inside = shapely.intersects(regions[owners], shapely.box(*windows.T))
        is_split = is_inside & (sides >= 2 * min_side) & (is_crowded | (sides > max_side))
        is_leaf = is_inside & ~is_split
        leaves.append((windows[is_leaf], owners[is_leaf], counts[is_leaf], neighbour_counts[is_leaf]))
        is_pending = is_split[window_indices]
        centres = centres[is_pending]
        window_indices = (np.cumsum(is_split) - 1)[window_indices[is_pending]]
        windows, window_indices = _bisect_windows(windows[is_split], centres, window_indices)
        owners = np.tile(owners[is_split], 2)
    windows, owners, counts, neighbour_counts = map(np.concatenate, zip(*leaves, strict=True))
    areas = shapely.area(clip_windows(windows, regions[owners]))
    neighbour_counts = neighbour_counts * areas / compute_areas(windows)
    keep = areas > 0
    sparse_areas = areas / (1 + _EMPTY_PLOT_PREFERENCE * counts)
    weights = _AREA_FRACTION * sparse_areas / sparse_areas.sum()
    if counts.any():
        # The square root is the standard deviation of a plot's error, if detections err independently.
        weights += _DETECTION_FRACTION * np.sqrt(counts) / np.sqrt(counts).sum()
        weights += _NEIGHBOUR_FRACTION * neighbour_counts / neighbour_counts.sum()
    return SamplingFrame(
        windows[keep].astype(np.int64), owners[keep], counts[keep], weights[keep] / weights[keep].sum()
    )


def clip_windows(windows: Ints | Floats, regions: Geometries) -> Geometries:
    """Return the part of each of the (M, 4) `windows` that lies in its own of the (M,) `regions`."""
    polygons = shapely.box(*windows.T)
    is_partial = ~shapely.covers(regions, polygons)
    polygons[is_partial] = shapely.intersection(regions[is_partial], polygons[is_partial])
    return polygons


def _count_neighbours(tree: KDTree, windows: Floats) -> Floats:
    """Return the detections that each window would hold at the density of its surroundings."""
    radii = compute_sizes(windows).max(1).clip(1)
    counts = tree.query_ball_point(compute_centres(windows), radii, p=np.inf, return_length=True)
    return counts * compute_areas(windows) / (2 * radii) ** 2


def _bisect_windows(windows: Floats, centres: Floats, window_indices: Ints) -> tuple[Floats, Ints]:
    """Return the first halves of `windows` and then the second, and the half of each of `centres`."""
    rows = np.arange(len(windows))
    axes = compute_sizes(windows).argmax(1)
    midpoints = (windows[rows, axes] + windows[rows, axes + 2]) // 2
    first = windows.copy()
    second = windows.copy()
    first[rows, axes + 2] = midpoints
    second[rows, axes] = midpoints
    is_second = centres[np.arange(len(centres)), axes[window_indices]] >= midpoints[window_indices]
    return np.vstack([first, second]), window_indices + len(windows) * is_second
