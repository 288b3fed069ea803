"""Tells apart overlapping scenes: parts of one mosaic, copies of one image, and different acquisitions."""

from collections.abc import Iterator, Mapping
from itertools import count, product
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.io import DatasetReader
from rasterio.windows import Window

from fsodkit.scenes.georeference import Georeference, reproject
from fsodkit.scenes.opening import open_raster, report_read_errors

_MIN_OVERLAP = 0.5
"""Scenes that share at most this fraction of the smaller one are neighbours, whatever their pixels."""
_SAME_EXTENT_OVERLAP = 0.9
_CONTAINED_OVERLAP = 0.98
_PATCH_SIZE = 64
_PATCH_GRID = np.stack(np.meshgrid(np.arange(_PATCH_SIZE), np.arange(_PATCH_SIZE)), -1) + 0.5
"""(size, size, 2) pixel centres, as x and y."""
_MAX_PATCHES_PER_AXIS = 4
_BLOCK_SIZE = 8
_MAX_BLOCK_DIFFERENCE = 0.08
"""As a fraction of the value range. It allows for lossy compression and resampling."""


class SceneOverlap(NamedTuple):
    """Two scenes that share more than half of the smaller one's valid area."""

    smaller: str
    larger: str
    smaller_fraction: float
    """The shared fraction of the valid area of `smaller`."""
    larger_fraction: float
    same_pixels: bool


def group_by_acquisition(georeferences: Mapping[str, Georeference]) -> dict[str, int]:
    """Return a group index for each scene path, such that two dates of one area are in different groups.

    Scenes are separated if they have nearly the same extent, or mostly overlap and differ in their pixels.
    Each scene joins the first group that can take it.
    """
    conflicts: dict[str, list[str]] = {path: [] for path in georeferences}
    for overlap in _find_overlaps(georeferences):
        if not overlap.same_pixels or overlap.larger_fraction > _SAME_EXTENT_OVERLAP:
            conflicts[overlap.smaller].append(overlap.larger)
            conflicts[overlap.larger].append(overlap.smaller)
    groups: dict[str, int] = {}
    for path, others in conflicts.items():
        taken = {groups.get(other) for other in others}
        groups[path] = next(group for group in count() if group not in taken)
    return groups


def find_copies(georeferences: Mapping[str, Georeference]) -> dict[str, str]:
    """Map each scene path that is a copy, or a crop to over half the area, of another scene to that scene."""
    return {
        overlap.smaller: overlap.larger
        for overlap in _find_overlaps(georeferences, _CONTAINED_OVERLAP)
        if overlap.same_pixels and overlap.larger_fraction > _MIN_OVERLAP
    }


def _find_overlaps(
    georeferences: Mapping[str, Georeference], min_overlap: float = _MIN_OVERLAP
) -> Iterator[SceneOverlap]:
    """Pixels are read only where footprints share more than `min_overlap` of the smaller one."""
    if len(georeferences) < 2:
        return
    crs = next(iter(georeferences.values())).crs
    footprints = {path: _compute_footprint(georeference, crs) for path, georeference in georeferences.items()}
    # Of two equal footprints, the scene with more pixels or else the shorter path counts as the larger.
    paths = sorted(
        footprints,
        key=lambda path: (
            float(f"{footprints[path].area:.4g}"),
            georeferences[path].centre_px,
            -len(path),
        ),
    )
    polygons = np.array([footprints[path] for path in paths])
    pairs = shapely.STRtree(polygons).query(polygons)
    for small, large in pairs[:, pairs[0] < pairs[1]].T:
        shared = shapely.intersection(polygons[small], polygons[large])
        if shared.area <= (min_overlap + 1e-6) * polygons[small].area:
            continue
        pair = paths[small], paths[large]
        corners = shapely.get_coordinates(shared)
        valid_fractions, same_pixels = _compare_pixels(pair, georeferences, corners, crs)
        *scene_areas, shared_area = shared.area * valid_fractions
        valid_areas = shapely.area(polygons[[small, large]]) - shared.area + scene_areas
        if shared_area > _MIN_OVERLAP * valid_areas.min():
            smaller_fraction, larger_fraction = shared_area / valid_areas
            if min_overlap == _MIN_OVERLAP or smaller_fraction > min_overlap:
                yield SceneOverlap(*pair, smaller_fraction, larger_fraction, same_pixels)


def _compute_footprint(georeference: Georeference, crs: str) -> shapely.Polygon:
    """Empty if the scene is out of range in `crs`."""
    corners_px = np.multiply(georeference.centre_px, [(0, 0), (2, 0), (2, 2), (0, 2)])
    corners = reproject(georeference.to_map(corners_px), georeference.crs, crs)
    footprint = shapely.Polygon(corners) if np.isfinite(corners).all() else shapely.Polygon()
    return footprint if footprint.is_valid else shapely.Polygon()


def _compare_pixels(
    paths: tuple[str, str], georeferences: Mapping[str, Georeference], corners: NDArray[np.float64], crs: str
) -> tuple[NDArray[np.float64], bool]:
    """Sample both scenes within the (N, 2) `corners` in `crs`.

    Returns the fractions of the samples that are valid in the first, the second and both scenes, and
    whether their values agree.
    """
    pair = [georeferences[path] for path in paths]
    corners_px = [each.to_pixels(reproject(corners, crs, each.crs)) for each in pair]
    coarser = int(np.argmin([shapely.Polygon(ring).area for ring in corners_px]))
    origins = _list_patch_origins(corners_px[coarser])
    # A patch is small enough to be affine in both scenes, so only three of its points are reprojected.
    anchors = pair[coarser].to_map(origins[:, None] + [(0, 0), (1, 0), (0, 1)])
    samples = []
    for path, georeference in zip(paths, pair, strict=True):
        anchors_px = georeference.to_pixels(reproject(anchors, pair[coarser].crs, georeference.crs))
        with open_raster(path) as raster, report_read_errors(path):
            patch_samples = [
                _sample_patch(raster, anchor[0] + _PATCH_GRID @ (anchor[1:] - anchor[0]))
                for anchor in anchors_px.reshape(-1, 3, 2)
            ]
        samples.append(np.array(patch_samples))
    patches = origins[:, None, None] + _PATCH_GRID
    is_valid = [np.isfinite(values).all(-1) for values in samples]
    both_valid = is_valid[0] & is_valid[1]
    inside = shapely.contains_xy(shapely.Polygon(corners_px[coarser]), patches[..., 0], patches[..., 1])
    valid_counts = np.array([(mask & inside).sum() for mask in (*is_valid, both_valid)])
    return valid_counts / max(inside.sum(), 1), _have_same_values(samples[0], samples[1], both_valid)


def _list_patch_origins(corners_px: NDArray[np.float64]) -> NDArray[np.float64]:
    """(P, 2) top-left corners of patches spread evenly over the bounds of `corners_px`."""
    axes = []
    for start, stop in zip(corners_px.min(0).round(), corners_px.max(0).round(), strict=True):
        patch_count = int(np.clip(np.ceil((stop - start) / _PATCH_SIZE), 1, _MAX_PATCHES_PER_AXIS))
        centres = start + (np.arange(patch_count) + 0.5) * (stop - start) / patch_count
        axes.append(np.floor(centres - _PATCH_SIZE / 2))
    return np.array([(x, y) for y, x in product(axes[1], axes[0])])


def _sample_patch(raster: DatasetReader, points_px: NDArray[np.float64]) -> NDArray[np.float64]:
    """The nearest values of up to three bands at (size, size, 2) points; NaN where there is no data."""
    bands = raster.indexes[:3]
    values = np.full((*points_px.shape[:2], len(bands)), np.nan)
    x, y = np.moveaxis(points_px, -1, 0)
    inside = (x >= 0) & (x < raster.width) & (y >= 0) & (y < raster.height)
    if inside.any():
        pixels = np.array([x[inside], y[inside]], int)
        origin = pixels.min(1)
        size = pixels.max(1) + 1 - origin
        read_size = np.minimum(size, 4 * _PATCH_SIZE)
        out_shape = (len(bands), *read_size[::-1])
        window = raster.read(bands, window=Window(*origin, *size), out_shape=out_shape, masked=True)
        columns, rows = (pixels - origin[:, None]) * read_size[:, None] // size[:, None]
        values[inside] = window.astype(float).filled(np.nan)[:, rows, columns].T
    return values


def _have_same_values(
    first: NDArray[np.float64], second: NDArray[np.float64], both_valid: NDArray[np.bool_]
) -> bool:
    """Whether two (P, size, size, bands) samples agree in the mean of every block."""
    if first.shape != second.shape or not both_valid.any():
        return False
    block_count = _PATCH_SIZE // _BLOCK_SIZE
    differences = np.where(both_valid[..., None], first - second, 0)
    blocks = differences.reshape(len(first), block_count, _BLOCK_SIZE, block_count, _BLOCK_SIZE, -1)
    value_range = np.ptp(first[both_valid])
    return bool(np.abs(blocks.mean((2, 4))).max() <= _MAX_BLOCK_DIFFERENCE * value_range)
