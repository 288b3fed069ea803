"""A model's `scenes.npz`: the content signatures of the scenes that it and its ancestors trained on.

It holds no path, so it identifies those scenes after they have been moved or deleted.
"""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from rasterio.crs import CRS
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.store import Artifact
from fsodkit.data.signatures import KEYPOINT, THUMBNAIL_SIZE, Signature, read_signatures
from fsodkit.errors import InputError
from fsodkit.progress import track
from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.opening import create_gdal_env, open_raster
from fsodkit.structures.dataset import Image

SCENES_FILE = "scenes.npz"
UNREAD_SIGNATURE = Signature(
    None, False, np.full((THUMBNAIL_SIZE,) * 2, np.nan, np.float32), np.empty(0, KEYPOINT)
)
"""Of a scene whose pixels were not read. It matches no other."""

_MAX_DECODED_PX = 8192**2
"""Of a larger scene, which training need not read whole, only the georeference is recorded."""
_MAX_KEYPOINT_AREA_PX = 1e9
_MAX_KEYPOINT_SCENE_COUNT = 2000
"""Keypoints need a full-resolution decode and about 5 kB a scene, so larger datasets get none."""
_MAX_THREADS = 4


@dataclass(frozen=True)
class SceneRecord:
    """What identifies one scene."""

    file_hash: str
    """`hash_fingerprint` of its file; empty if that is unknown."""
    width: int
    height: int
    signature: Signature
    is_training: bool = True
    """False if only `ttl` has seen it."""


@dataclass(frozen=True)
class SceneRecords:
    """The scenes of a model's whole lineage."""

    scenes: tuple[SceneRecord, ...] = ()
    is_complete: bool = True
    """False if an ancestor has no record, and its data could not be found."""


def hash_fingerprint(fingerprint: str | None) -> str:
    """Return a fixed-length key for a manifest's `fingerprint` of a source; empty for None."""
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:32] if fingerprint else ""


def compute_signatures(images: Sequence[Image]) -> list[Signature]:
    """Return the signature of each of `images`, or `UNREAD_SIGNATURE` if it cannot be read."""
    areas = [area for image in images if (area := image.width * image.height) <= _MAX_DECODED_PX]
    with_keypoints = len(areas) <= _MAX_KEYPOINT_SCENE_COUNT and sum(areas) <= _MAX_KEYPOINT_AREA_PX
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        signatures = pool.map(partial(_read_signature, with_keypoints), images, buffersize=2 * _MAX_THREADS)
        return list(track(signatures, "Reading scene signatures", len(images)))


def _read_signature(with_keypoints: bool, image: Image) -> Signature:
    with suppress(InputError):
        if image.width * image.height <= _MAX_DECODED_PX:
            return read_signatures([image], with_keypoints)[0]
        with create_gdal_env(), open_raster(image.path) as raster:
            return replace(UNREAD_SIGNATURE, georeference=Georeference.from_raster(raster))
    return UNREAD_SIGNATURE


def write_scene_records(model_directory: Path, records: SceneRecords) -> None:
    """Write `records` into a model that is being built. Thumbnails are quantized to 8 bits."""
    scenes = records.scenes
    signatures = [scene.signature for scene in scenes]
    thumbnails = np.array([s.thumbnail for s in signatures], np.float32).reshape(-1, THUMBNAIL_SIZE**2)
    minima = thumbnails.min(1, keepdims=True)
    steps = np.ptp(thumbnails, 1, keepdims=True) / 255
    levels = np.divide(thumbnails - minima, steps, out=np.zeros_like(thumbnails), where=steps > 0)
    crs_indices: dict[str, int] = {}
    scene_crs_indices = [
        crs_indices.setdefault(s.georeference.crs if s.georeference else "", len(crs_indices))
        for s in signatures
    ]
    np.savez_compressed(
        model_directory / SCENES_FILE,
        allow_pickle=False,
        is_complete=records.is_complete,
        file_hashes=np.array([scene.file_hash for scene in scenes], str),
        sizes=np.array([(scene.width, scene.height) for scene in scenes], np.int64),
        is_training=np.array([scene.is_training for scene in scenes], bool),
        thumbnail_levels=levels.round().astype(np.uint8),
        thumbnail_minima=minima,
        thumbnail_steps=steps,
        keypoints=np.concatenate([UNREAD_SIGNATURE.keypoints, *(s.keypoints for s in signatures)]),
        keypoint_counts=np.array([len(s.keypoints) for s in signatures], np.int64),
        crs_names=np.array(list(crs_indices), str),
        crs_indices=np.array(scene_crs_indices, np.int64),
        transforms=np.array([_fit_transform(scene) for scene in scenes], np.float64),
    )


def _fit_transform(scene: SceneRecord) -> np.ndarray:
    """Return the (6,) affine coefficients through three corners of `scene`; NaN if it has no position."""
    georeference = scene.signature.georeference
    if georeference is None:
        return np.full(6, np.nan)
    if isinstance(georeference.model, Affine):
        return np.array(georeference.model[:6])
    origin, right, bottom = georeference.to_map([(0, 0), (scene.width, 0), (0, scene.height)])
    return np.column_stack([(right - origin) / scene.width, (bottom - origin) / scene.height, origin]).ravel()


def read_scene_records(model: Artifact) -> SceneRecords:
    """Return the records of `model`, which has a `SCENES_FILE`."""
    path = model.file(SCENES_FILE)
    with report_corruption(path, "record of scenes"), np.load(path, allow_pickle=False) as saved:
        thumbnails = saved["thumbnail_minima"] + saved["thumbnail_levels"] * saved["thumbnail_steps"]
        thumbnails = thumbnails.astype(np.float32).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        keypoints = np.split(saved["keypoints"].astype(KEYPOINT), saved["keypoint_counts"].cumsum())[:-1]
        # Parsed as WKT, because GDAL would take other text for the path or URL of a definition.
        crs_names = [name and CRS.from_wkt(name).to_wkt() for name in saved["crs_names"].tolist()]
        columns = (saved[name].tolist() for name in ("file_hashes", "sizes", "is_training", "crs_indices"))
        scenes = []
        for file_hash, (width, height), is_training, crs_index, transform, thumbnail, points in zip(
            *columns, saved["transforms"], thumbnails, keypoints, strict=True
        ):
            georeference = None
            if np.isfinite(transform).all():
                georeference = Georeference(crs_names[crs_index], Affine(*transform), (width / 2, height / 2))
            signature = Signature(georeference, False, thumbnail, points)
            scenes.append(SceneRecord(file_hash, width, height, signature, is_training))
        return SceneRecords(tuple(scenes), bool(saved["is_complete"]))
