"""Finding scenes that overlap, from their georeferences or from the pixel offsets in their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.transform import Affine
lazy from scipy.ndimage import map_coordinates

from fsodkit.data.signatures import THUMBNAIL_SIZE, Signature
from fsodkit.formats.image_matching import get_stem
from fsodkit.scenes.georeference import WGS84, Georeference, reproject
from fsodkit.scenes.reader import Scene
from fsodkit.structures.dataset import Dataset, Image

_INSET_PX = 0.25
"""Footprints are shrunk by this much, so that abutting scenes do not intersect."""
_UNIT_RING = shapely.get_coordinates(shapely.segmentize(shapely.box(0, 0, 1, 1), 1 / 8))
_TWO_OFFSETS = re.compile(r"(.*?)[_-]+[xy]?(\d{1,6})[_-]+[xy]?(\d{1,6})")
_FOUR_OFFSETS = re.compile(r"(.*?)" + r"[_-]+(\d{1,6})" * 4)
_MIN_COMPARED_CELLS = 64
_MIN_STRIDE_FRACTION = 1 / 8
"""Numbers in names that advance by less than this fraction of the image size are indices, not offsets."""


def find_footprint_pairs(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of georeferenced scenes whose footprints overlap, in any CRS."""
    rings_by_crs: defaultdict[str, dict[int, NDArray[np.float64]]] = defaultdict(dict)
    for index, signature in enumerate(signatures):
        if (georeference := signature.georeference) and not _is_pixel_grid(georeference):
            size = np.multiply(georeference.centre_px, 2) - 2 * _INSET_PX
            rings_by_crs[georeference.crs][index] = georeference.to_map(_UNIT_RING * size + _INSET_PX)
    for rings in rings_by_crs.values():
        yield from _find_intersections({index: _build_polygon(ring) for index, ring in rings.items()})
    rings_by_crs.pop("", None)
    if len(rings_by_crs) > 1:
        crs_of = {index: crs for crs, rings in rings_by_crs.items() for index in rings}
        footprints = {index: _project_ring(rings_by_crs[crs][index], crs) for index, crs in crs_of.items()}
        yield from (pair for pair in _find_intersections(footprints) if crs_of[pair[0]] != crs_of[pair[1]])


def compute_overlap_correlation(first: Signature, second: Signature) -> float | None:
    """Return the correlation of two georeferenced thumbnails, averaged over the cells of `second`.

    It is None if they have too few cells in common, or if either is constant or unknown there.
    """
    assert first.georeference and second.georeference
    rows, columns = np.indices(first.thumbnail.shape).reshape(2, -1)
    centres_px = (np.c_[columns, rows] + 0.5) / THUMBNAIL_SIZE * 2 * first.georeference.centre_px
    centres = reproject(
        first.georeference.to_map(centres_px), first.georeference.crs, second.georeference.crs
    )
    if not np.isfinite(centres).all():
        return None
    positions = second.georeference.to_pixels(centres) * THUMBNAIL_SIZE / 2 / second.georeference.centre_px
    is_inside = ((positions >= 0) & (positions < THUMBNAIL_SIZE)).all(1)
    positions = positions[is_inside]
    _, cells, counts = np.unique(positions.astype(int), axis=0, return_inverse=True, return_counts=True)
    if len(counts) < _MIN_COMPARED_CELLS:
        return None
    resampled = map_coordinates(second.thumbnail, positions.T[::-1] - 0.5, order=1, mode="nearest")
    means = [
        np.bincount(cells, values) / counts for values in (first.thumbnail.ravel()[is_inside], resampled)
    ]
    return float(np.corrcoef(means[0], means[1])[0, 1]) if (np.ptp(means, axis=1) > 0).all() else None


def find_offset_pairs(images: Sequence[Image], signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of crops named like `SCENE_X_Y` that overlap, and of each crop and its scene."""
    offsets_by_scene: defaultdict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
    indices_by_name: defaultdict[str, list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        for name in {image.id, get_stem(image.path)}:
            indices_by_name[name].append(index)
        if parsed := _parse_offsets(image):
            offsets_by_scene[parsed[0]][index] = parsed[1:]
    for name, offsets in offsets_by_scene.items():
        values = np.unique(list(offsets.values()))
        min_stride = _MIN_STRIDE_FRACTION * min(min(images[i].width, images[i].height) for i in offsets)
        is_grid = values[0] == 0 and len(values) > 1 and np.median(np.diff(values)) >= min_stride
        crops = {index: xy for index, xy in offsets.items() if is_grid or signatures[index].is_tile}
        windows = {
            index: shapely.box(
                x, y, x + images[index].width - _INSET_PX, y + images[index].height - _INSET_PX
            )
            for index, (x, y) in crops.items()
        }
        for first, second in _find_intersections(windows):
            if not (signatures[first].georeference and signatures[second].georeference):
                yield first, second
        yield from ((scene, crop) for scene in indices_by_name.get(name, ()) for crop in crops)


def find_seam_objects(dataset: Dataset) -> NDArray[np.bool_]:
    """Return the (N,) mask of training objects that continue as a test object in an abutting scene."""
    instances = dataset.instances
    sizes = np.array([(image.width, image.height) for image in dataset.images])[instances.image_indices]
    is_at_edge = np.c_[instances.boxes[:, :2], sizes - instances.boxes[:, 2:]].min(axis=1) < _INSET_PX
    is_test = np.array([image.subset == "test" for image in dataset.images])[instances.image_indices]

    @cache
    def read_georeference(image_index: int) -> Georeference | None:
        with Scene(dataset.images[image_index].path) as scene:
            return scene.georeference

    footprints: defaultdict[tuple[str, int], dict[int, Any]] = defaultdict(dict)
    for row in np.flatnonzero(is_at_edge & ~instances.ignore).tolist():
        if georeference := read_georeference(instances.image_indices[row]):
            outset_box = instances.boxes[row] + np.multiply((-1, -1, 1, 1), _INSET_PX)
            ring = georeference.to_map(shapely.get_coordinates(shapely.box(*outset_box)))
            footprints[georeference.crs, instances.labels[row]][row] = _build_polygon(ring)
    mask = np.zeros(len(instances), bool)
    for first, second in chain.from_iterable(map(_find_intersections, footprints.values())):
        if is_test[first] != is_test[second]:
            mask[second if is_test[first] else first] = True
    return mask


def _parse_offsets(image: Image) -> tuple[str, int, int] | None:
    """Return the scene name and the x and y offsets in the file name of `image`."""
    name = get_stem(image.path)
    if match := _FOUR_OFFSETS.fullmatch(name):
        a, b, c, d = map(int, match.groups()[1:])
        size = image.width, image.height
        if size in ((c - a, d - b), (c, d)):  # xmin, ymin, and then xmax, ymax or the size
            return match[1], a, b
        if size == (d - c, b - a):  # ymin, ymax, xmin, xmax
            return match[1], c, a
    match = _TWO_OFFSETS.fullmatch(name)
    return (match[1], int(match[2]), int(match[3])) if match else None


def _is_pixel_grid(georeference: Georeference) -> bool:
    """Whether the transform only flips or scales, as some programs write for an image with no position."""
    model = georeference.model
    if georeference.crs or not isinstance(model, Affine):
        return False
    return abs(model.c) <= abs(model.a) / 2 and (model.a == 1 or abs(model.f) <= abs(model.e) / 2)


def _build_polygon(ring: NDArray[np.float64]) -> Any:
    return shapely.Polygon(ring if np.isfinite(ring).all() else None)


def _project_ring(ring: NDArray[np.float64], crs: str) -> Any:
    """Return the footprint in degrees. One that crosses the antimeridian is repeated on both sides."""
    degrees = reproject(ring, crs, WGS84).copy()
    if not np.isfinite(degrees).all() or np.abs(np.diff(degrees[:, 0])).max() < 180:
        return _build_polygon(degrees)
    degrees[:, 0] %= 360
    return shapely.MultiPolygon([shapely.Polygon(degrees - (shift, 0)) for shift in (0, 360)])


def _find_intersections(geometries: dict[int, Any]) -> Iterator[tuple[int, int]]:
    values = np.array(list(geometries.values()), object)
    pairs = np.array(list(geometries), int)[shapely.STRtree(values).query(values, "intersects")]
    return zip(*pairs[:, pairs[0] < pairs[1]].tolist(), strict=True)
