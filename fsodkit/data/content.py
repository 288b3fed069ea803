"""Finding scenes that share pixels: copies of a whole image, and overlapping crops."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fsodkit.data.signatures import Signature
from fsodkit.structures.dataset import Image

_HASH_TABLE_COUNT = 48
_HASH_BITS = 20
_MAX_BUCKET_DISTANCE = 32
"""Entries of a hash bucket are paired with at most this many others, which keeps the cost linear."""
_MIN_CORRELATION = 0.9
_MAX_RESIDUAL = 0.2
"""The largest difference between thumbnails of one image, as a fraction of their value range."""
_MIN_TEXTURED_FRACTION = 0.75
_MAX_PLAIN_RESIDUAL = 0.06
_MAX_SHIFT_PX = 2**15
_MIN_MATCH_COUNT = 4
_MIN_MATCH_FRACTION = 0.1


def find_copy_pairs(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of images that are equal up to encoding, size, flips and 90° rotations.

    A constant image has no content, and is a copy of nothing.
    """
    first_index: dict[bytes, int] = {}
    for index, signature in enumerate(signatures):
        if np.ptp(signature.thumbnail) > 1e-5 * np.abs(signature.thumbnail).max():
            key = signature.thumbnail.tobytes()
            if first_index.setdefault(key, index) != index:
                yield first_index[key], index
    indices = list(first_index.values())
    if len(indices) < 2:
        return
    size = len(_compute_detail(signatures[0].thumbnail))
    planes = np.random.default_rng(0).standard_normal(
        (size, size, _HASH_TABLE_COUNT * _HASH_BITS), np.float32
    )
    oriented_planes = np.stack(_list_orientations(planes), 2).reshape(size * size, -1)
    hashes = np.empty((len(indices), 8, _HASH_TABLE_COUNT), np.int64)
    for start in range(0, len(indices), 1024):
        details = [
            _compute_detail(signatures[index].thumbnail).ravel() for index in indices[start : start + 1024]
        ]
        bits = (np.array(details) @ oriented_planes > 0).reshape(-1, 8, _HASH_TABLE_COUNT, _HASH_BITS)
        hashes[start : start + 1024] = bits @ (1 << np.arange(_HASH_BITS))
    # The minimum over the orientations is the same for every orientation of an image.
    candidates = np.hstack([_pair_equal_keys(table) for table in hashes.min(1).T])
    for first, second in np.array(indices)[np.unique(candidates, axis=1).T].tolist():
        if _is_copy(signatures[first], signatures[second]):
            yield first, second


def find_crop_pairs(images: Sequence[Image], signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of images whose keypoints agree under one translation, throughout their overlap."""
    for first, second, x, y, count in _find_translations(signatures):
        sizes = {(images[index].width, images[index].height) for index in (first, second)}
        if (x, y) == (0, 0) and len(sizes) == 1:
            continue  # A copy, or else a shared overlay or backdrop with other objects.
        shared_count = min(
            _count_inside(signatures[first].keypoints, images[second], x, y),
            _count_inside(signatures[second].keypoints, images[first], -x, -y),
        )
        if count >= _MIN_MATCH_FRACTION * shared_count:
            yield first, second


def _find_translations(signatures: Sequence[Signature]) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield two image indices, the second's x and y origin in the first, and the number of matches."""
    keypoints = np.concatenate([signature.keypoints for signature in signatures])
    image_indices = np.repeat(
        np.arange(len(signatures), dtype=np.int32), [len(signature.keypoints) for signature in signatures]
    )
    order = np.argsort(keypoints["descriptor"], kind="stable")
    keypoints = keypoints[order]
    image_indices = image_indices[order]
    descriptors = keypoints["descriptor"].copy()
    bucket_ends = np.searchsorted(descriptors, descriptors, "right")
    rows_by_image = np.split(np.argsort(image_indices, kind="stable"), np.cumsum(np.bincount(image_indices)))
    for first, rows in enumerate(rows_by_image):  # One image at a time, to bound the memory of the matches.
        following = rows[:, None] + np.arange(1, _MAX_BUCKET_DISTANCE + 1)
        is_match = following < bucket_ends[rows, None]
        sources = keypoints[np.repeat(rows, is_match.sum(1))]
        targets = following[is_match]
        x, y = (sources[axis].astype(int) - keypoints[axis][targets] + _MAX_SHIFT_PX for axis in "xy")
        shape = len(signatures), 2 * _MAX_SHIFT_PX, 2 * _MAX_SHIFT_PX
        votes, counts = np.unique(
            np.ravel_multi_index((image_indices[targets], x, y), shape), return_counts=True
        )
        for index in np.flatnonzero(counts >= _MIN_MATCH_COUNT):
            second, column, row = map(int, np.unravel_index(votes[index], shape))
            if second != first:
                yield first, second, column - _MAX_SHIFT_PX, row - _MAX_SHIFT_PX, int(counts[index])


def _count_inside(keypoints: NDArray[np.void], image: Image, x: int, y: int) -> int:
    """Count the keypoints that lie in `image` when its origin is at pixel `x`, `y`."""
    columns = keypoints["x"].astype(int) - x
    rows = keypoints["y"].astype(int) - y
    return int(((columns >= 0) & (columns < image.width) & (rows >= 0) & (rows < image.height)).sum())


def _pair_equal_keys(keys: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return (2, N) indices of equal keys, the lower index first."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    starts = np.arange(len(keys))
    pairs = []
    for distance in range(1, _MAX_BUCKET_DISTANCE + 1):
        starts = starts[starts + distance < len(keys)]
        starts = starts[sorted_keys[starts] == sorted_keys[starts + distance]]
        pairs.append(np.stack([order[starts], order[starts + distance]]))
    return np.hstack(pairs)


def _list_orientations(values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    return [np.rot90(flipped, k) for flipped in (values, values[::-1]) for k in range(4)]


def _compute_detail(thumbnail: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the Laplacian, which removes the smooth shading that unrelated images have in common."""
    neighbours = thumbnail[:-2, 1:-1] + thumbnail[2:, 1:-1] + thumbnail[1:-1, :-2] + thumbnail[1:-1, 2:]
    return 4 * thumbnail[1:-1, 1:-1] - neighbours


def _is_copy(first: Signature, second: Signature) -> bool:
    detail = _compute_detail(first.thumbnail).astype(float)
    value_range = np.ptp(first.thumbnail)
    is_textured = (np.abs(detail) > 0.002 * value_range).mean() >= _MIN_TEXTURED_FRACTION
    for thumbnail in _list_orientations(second.thumbnail):
        other = _compute_detail(thumbnail).astype(float)
        if np.vdot(detail, other) <= _MIN_CORRELATION * np.linalg.norm(detail) * np.linalg.norm(other):
            continue
        if is_textured:  # Brightness and contrast may differ.
            adjusted = (thumbnail - thumbnail.mean()) * first.thumbnail.std() / thumbnail.std()
            residual = np.abs(first.thumbnail - first.thumbnail.mean() - adjusted).max()
            if residual <= _MAX_RESIDUAL * value_range:
                return True
        elif np.abs(first.thumbnail - thumbnail).max() <= _MAX_PLAIN_RESIDUAL * value_range:
            return True
    return False
