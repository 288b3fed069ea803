"""Scene signatures for duplicate and overlap detection: the georeference, a thumbnail and keypoints."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.opening import create_gdal_env, open_raster, report_read_errors
from fsodkit.scenes.tile_metadata import TileMetadata
from fsodkit.structures.dataset import Image

THUMBNAIL_SIZE = 32
KEYPOINT = np.dtype([("descriptor", np.uint32), ("x", np.int16), ("y", np.int16)])

_MAX_FULL_READ_PX = 4096 * 4096
_MIN_REDUCED_SIDE_PX = 256
_MAX_THREADS = 4
_MAX_LETTERBOX_DEVIATION = 0.1  # of the largest deviation along a line; above the noise of JPEG
_MIN_KEYPOINT_BUDGET = 512
_KEYPOINT_SUBSAMPLING = 8
_HASH_MULTIPLIER = np.uint32(2654435761)
# (2, 32) y and x offsets of a 7 × 7 grid, and each one's partner. A descriptor bit compares the two.
_SAMPLE_OFFSETS = np.array(np.divmod(np.arange(32) * 20 % 49, 7)) * 2 - 6
_PARTNER_OFFSETS = np.array(np.divmod((np.arange(32) * 20 + 23) % 49, 7)) * 2 - 6


@dataclass(frozen=True)
class Signature:
    """The features by which one scene is compared with others."""

    georeference: Georeference | None
    is_tile: bool
    """Whether `fsodkit tile` wrote the file."""
    thumbnail: NDArray[np.float32]
    """(32, 32) mean intensities, in the file's value range."""
    keypoints: NDArray[np.void]
    """(N,) of dtype `KEYPOINT`, in pixels. Empty unless the scene was read at full resolution."""


def read_signatures(images: Sequence[Image], with_keypoints: bool) -> list[Signature]:
    """Return each image's signature. Every file is decoded once."""
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        batches = pool.map(partial(_read_batch, with_keypoints), batched(images, 16, strict=False))
        return [signature for batch in batches for signature in batch]


def _read_batch(with_keypoints: bool, images: Sequence[Image]) -> list[Signature]:
    signatures = []
    with create_gdal_env():
        for image in images:
            with open_raster(image.path) as raster, report_read_errors(image.path):
                signatures.append(_read_signature(raster, with_keypoints))
    return signatures


def _read_signature(raster: DatasetReader, with_keypoints: bool) -> Signature:
    with_keypoints &= raster.width * raster.height <= _MAX_FULL_READ_PX
    pixels = _read_pixels(raster, full_resolution=with_keypoints)
    intensity = pixels.sum(0, dtype=np.float32)
    content = PIL.Image.fromarray(_trim_letterbox(intensity))
    thumbnail = content.resize((THUMBNAIL_SIZE,) * 2, PIL.Image.Resampling.BILINEAR)
    return Signature(
        Georeference.from_raster(raster),
        TileMetadata.from_raster(raster) is not None,
        np.asarray(thumbnail) / len(pixels),
        _detect_keypoints(intensity) if with_keypoints else np.empty(0, KEYPOINT),
    )


def _trim_letterbox(intensity: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (H, W) `intensity` without equal, flat bars on one pair of opposite edges."""
    margins = []
    for lines in (intensity, intensity.T):
        deviations = lines[:, :: max(1, lines.shape[1] // 64)].std(axis=1)
        has_content = deviations > _MAX_LETTERBOX_DEVIATION * deviations.max()
        margins.append((int(has_content.argmax()), int(has_content[::-1].argmax())))
    (top, bottom), (left, right) = margins
    height, width = intensity.shape
    if left == right == 0 and abs(top - bottom) <= 0.02 * height:
        return intensity[top : height - bottom]
    if top == bottom == 0 and abs(left - right) <= 0.02 * width:
        return intensity[:, left : width - right]
    return intensity


def _read_pixels(raster: DatasetReader, full_resolution: bool) -> NDArray[Any]:
    """Return (bands, height, width) finite values of up to three bands."""
    bands = raster.indexes[: 3 if raster.count >= 3 else 1]
    factor = int(np.ceil(np.sqrt(raster.width * raster.height / _MAX_FULL_READ_PX)))
    if not full_resolution and raster.driver == "JPEG":  # libjpeg averages while it decodes
        factor = max(factor, min(raster.shape) // _MIN_REDUCED_SIDE_PX)
    shape = [-(-side // factor) for side in raster.shape]
    pixels: NDArray[Any] = raster.read(bands, out_shape=(len(bands), *shape))
    if pixels.dtype.kind in "fc":
        values = np.abs(pixels) if pixels.dtype.kind == "c" else pixels
        return np.where(np.abs(values) < 1e12, values, 0)  # NaN and fill values such as -3.4e38
    return pixels


def _detect_keypoints(intensity: NDArray[np.float32]) -> NDArray[np.void]:
    """Return blob centres with binary descriptors. Both depend only on the surrounding 16 × 16 pixels."""
    if min(intensity.shape) < 16 or max(intensity.shape) > np.iinfo(np.int16).max:
        return np.empty(0, KEYPOINT)
    box4 = _reduce_windows(intensity, np.add, (1, 2))
    box8 = _reduce_windows(box4, np.add, (4,))
    response = np.abs(4 * box4[2:-2, 2:-2] - box8)
    is_peak = response[4:-4, 4:-4] == _reduce_windows(response, np.maximum, (1, 2, 4, 1))
    y, x = np.divmod(np.flatnonzero(is_peak & (response[4:-4, 4:-4] > 0)), is_peak.shape[1])
    centres = (y + 6) * box4.shape[1] + x + 6
    samples, partners = (
        box4.ravel()[centres[:, None] + offsets[0] * box4.shape[1] + offsets[1]]
        for offsets in (_SAMPLE_OFFSETS, _PARTNER_OFFSETS)
    )
    keypoints = np.empty(len(x), KEYPOINT)
    keypoints["descriptor"] = np.packbits(samples > partners, axis=1).view(np.uint32)[:, 0] * _HASH_MULTIPLIER
    keypoints["x"] = x + 8
    keypoints["y"] = y + 8
    # Equal samples mean flat graphics, which repeat between unrelated scenes.
    keypoints = keypoints[(samples == partners).sum(1) <= 2]
    # Keeping the lowest hashes selects the same points in every scene that contains them.
    budget = max(_MIN_KEYPOINT_BUDGET, len(keypoints) // _KEYPOINT_SUBSAMPLING)
    return keypoints[np.argsort(keypoints["descriptor"], kind="stable")[:budget]]


def _reduce_windows(
    values: NDArray[np.float32], operation: np.ufunc, steps: Sequence[int]
) -> NDArray[np.float32]:
    """Apply `operation` over sliding square windows of side `1 + sum(steps)`, without padding."""
    for step in steps:
        values = operation(values[step:], values[:-step])
        values = operation(values[:, step:], values[:, :-step])
    return values
