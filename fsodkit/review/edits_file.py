"""The GeoPackage of edits. It is the only state of a review, and each change is one transaction in it."""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints
from uuid import uuid4

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataSourceError

from fsodkit.artifacts.normalization import hash_normalized
from fsodkit.counting.plots import Plot
from fsodkit.errors import FsodkitError, InputError, format_list
from fsodkit.formats.fields import format_class_name
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.readers.layer_file import REVIEW_TABLE, read_layer
from fsodkit.formats.readers.vector import locate_features
from fsodkit.formats.vector_io import open_read_only
from fsodkit.formats.writers.vector import get_unique_names
from fsodkit.review import geopackage
from fsodkit.review.features import Change, Feature, FeatureKey, Role
from fsodkit.scenes.files import list_layer_files
from fsodkit.scenes.georeference import Georeference, reproject
from fsodkit.scenes.reader import Scene
from fsodkit.structures.dataset import Image

PLOTS_LAYER = "plots"

_FINGERPRINT_PATCH_PX = 32


class ConflictError(FsodkitError):
    """An edit contradicts one that another tab or program has saved."""


def is_edits_file(path: Path) -> bool:
    """Return whether `path` is a GeoPackage that `EditsFile` created."""
    if path.suffix.lower() != ".gpkg" or not path.is_file():
        return False
    try:
        with open_read_only(path) as source:
            return REVIEW_TABLE in pyogrio.list_layers(source)[:, 0]
    except DataSourceError:
        return False


def _compute_fingerprint(image: Image) -> str:
    """Hash three patches on the diagonal. Unlike the file's hash, it is quick and ignores overviews."""
    digest = hashlib.sha256()
    size = np.array([image.width, image.height])
    with Scene(image.path) as scene:
        for corner in (size // 4, size // 2, size * 3 // 4):
            window = [*corner, *np.minimum(corner + _FINGERPRINT_PATCH_PX, size)]
            digest.update(scene.read(window).values.tobytes())
    return digest.hexdigest()[:16]


class EditsFile:
    """The features and the review state in the GeoPackage `path`, which is created if it does not exist.

    Features are stored in map coordinates with their scene's name, and are cached here in pixels. On a scene
    with no georeference they are stored as QGIS draws them: in pixels, with negative y.
    It is not thread-safe.
    """

    def __init__(self, path: Path, images: Sequence[Image]) -> None:
        self.path = path
        self.images = images
        self.image_names = get_unique_names(images)
        self.state: dict[str, Any] = {}
        """JSON values by key, such as the current detections and the score threshold."""
        self.revision = 0
        """Increases with every change."""
        self.get_georeference = cache(self._read_georeference)
        self._features: defaultdict[int, dict[FeatureKey, Feature]] = defaultdict(dict)
        self._crs: dict[str, str | None] = {}
        self._signature: object = None
        if not path.exists():
            self._create()
        elif not is_edits_file(path):
            raise InputError(
                f"{path} exists and is not an edits file of `fsodkit review`. Give --edits a new .gpkg name; "
                "to start from this file's labels, give it as --examples."
            )
        self._check_scenes()
        self.reload()
        self._check_fingerprints()

    def list_features(self, image_index: int | None = None) -> list[Feature]:
        """Return the features on one scene; by default, each feature once."""
        if image_index is not None:
            return list(self._features[image_index].values())
        unique = {key: feature for features in self._features.values() for key, feature in features.items()}
        return list(unique.values())

    def get_feature(self, image_index: int, key: FeatureKey) -> Feature:
        if key not in self._features[image_index]:
            raise ConflictError("That object was changed in another tab or program. Check it and try again.")
        return self._features[image_index][key]

    def is_stale(self) -> bool:
        """Return whether another program has changed the file since it was last read or written."""
        return self._signature != self._read_signature()

    def reload(self) -> None:
        """Read the file as the commands do, so that a feature lies on every neighbouring scene too."""
        signature = self._read_signature()
        paths = [image.path for image in self.images]
        indices = {path: index for index, path in enumerate(paths)}
        features: defaultdict[int, dict[FeatureKey, Feature]] = defaultdict(dict)
        self._crs[PLOTS_LAYER] = read_layer(self.path, PLOTS_LAYER).crs
        for role in Role:
            layer = read_layer(self.path, role)
            self._crs[role] = layer.crs
            for path, rows, geometries in locate_features(layer, self.path, paths):
                for row, geometry in zip(rows, geometries, strict=True):
                    label = format_class_name(layer.fields["label"][row])
                    feature = Feature(role, indices[path], geometry, label, int(layer.fids[row]))
                    features[feature.image_index][feature.key] = feature
        with geopackage.open_database(self.path) as database:
            entries = database.execute(f"SELECT key, value FROM {REVIEW_TABLE}")
            self.state = {key: json.loads(value) for key, value in entries}
        self._features = features
        self._signature = signature
        self.revision += 1

    def apply(self, change: Change, **state: Any) -> Change:
        """Save `change` and the `state` entries atomically. Return `change` with the new feature ids."""
        with self.open_transaction(**state) as database:
            saved = self.write_change(database, change)
        for feature in saved.removed:
            for features in self._features.values():
                features.pop(feature.key, None)
        for feature in saved.added:
            self._features[feature.image_index][feature.key] = feature
        return saved

    def save_state(self, **state: Any) -> None:
        self.apply(Change(), **state)

    @contextmanager
    def open_transaction(self, **state: Any) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction, which also saves the `state` entries."""
        was_stale = self.is_stale()
        with geopackage.open_database(self.path) as database:
            database.execute("BEGIN IMMEDIATE")
            yield database
            entries = [(key, json.dumps(value)) for key, value in state.items()]
            database.executemany(f"INSERT OR REPLACE INTO {REVIEW_TABLE} VALUES (?, ?)", entries)
            geopackage.reset_extents(database)
        self.state |= state
        self.revision += 1
        if not was_stale:
            self._signature = self._read_signature()

    def write_change(self, database: sqlite3.Connection, change: Change) -> Change:
        """Execute `change` in an open transaction, without updating the cache."""
        for feature in change.removed:
            if not database.execute(f"DELETE FROM {feature.role} WHERE fid = ?", [feature.fid]).rowcount:
                raise ConflictError("That object was changed in another tab or program.")
        added = []
        for feature in change.added:
            fields = {
                "fid": feature.fid,
                "label": feature.label or None,
                "image": self.image_names[feature.image_index],
            }
            geometry = self.convert_to_map(feature.geometry, feature.image_index, feature.role)
            fid = geopackage.insert_feature(database, feature.role, geometry, fields)
            added.append(replace(feature, fid=fid))
        return Change(added, change.removed)

    def write_snapshot(self, directory: Path, layers: Sequence[str]) -> Path:
        """Copy the file, with only `layers` filled, to a content-addressed name in `directory`.

        A stage reads the copy, so that editing can continue and unrelated edits do not invalidate its result.
        """
        directory.mkdir(parents=True, exist_ok=True)
        staged = directory / f".{uuid4().hex}.gpkg"
        with geopackage.open_database(self.path) as database, closing(sqlite3.connect(staged)) as copy:
            database.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        with geopackage.open_database(staged) as copy:
            geopackage.clear_other_layers(copy, layers)
        snapshot = directory / f"edits-{hash_normalized(staged)[:16]}.gpkg"
        if snapshot.exists():
            staged.unlink()
            return snapshot
        return staged.replace(snapshot)

    def _create(self) -> None:
        if self.path.suffix.lower() != ".gpkg":
            raise InputError(f"{self.path}: edits are saved as a GeoPackage. Use the suffix .gpkg.")
        georeferences = filter(None, map(self.get_georeference, range(len(self.images))))
        crs = next((georeference.crs for georeference in georeferences), "")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staged = self.path.with_name(f".{uuid4().hex}.gpkg")
        staged.touch()  # for an OSError if the directory is not writable
        staged.unlink()
        for role in Role:
            geopackage.create_layer(staged, role.value, crs, {"label": object, "image": object})
        plot_fields = {name: object if kind is str else kind for name, kind in get_type_hints(Plot).items()}
        geopackage.create_layer(staged, PLOTS_LAYER, crs, plot_fields)
        with geopackage.open_database(staged) as database:
            # It is not registered in gpkg_contents, so it is no part of the file's content hash.
            database.execute(f"CREATE TABLE {REVIEW_TABLE} (key TEXT PRIMARY KEY, value TEXT)")
        staged.rename(self.path)

    def _check_scenes(self) -> None:
        """Raise `InputError` if the file has features, and all of them are on other scenes."""
        query = " UNION ".join(f"SELECT image FROM {role} WHERE image != ''" for role in Role)
        with geopackage.open_database(self.path) as database:
            names = [name for (name,) in database.execute(query)]
        matcher = ImageMatcher([image.path for image in self.images])
        if names and max(matcher.match_all(names, self.path)) < 0:
            raise InputError(
                f"{self.path} holds the edits of {format_list(names)}, not of these scenes. "
                "Open those scenes, or give --edits a new .gpkg name."
            )

    def _check_fingerprints(self) -> None:
        """Raise `InputError` for a scene with the name of an earlier run's first scene, but other pixels."""
        fingerprints = self.state.get("fingerprints", {})
        indices = ImageMatcher([image.path for image in self.images]).match_all(list(fingerprints), self.path)
        for (name, fingerprint), index in zip(fingerprints.items(), indices, strict=True):
            if index >= 0 and fingerprint != _compute_fingerprint(self.images[index]):
                raise InputError(
                    f"{self.path} holds the edits of another scene named {name}: the pixels of "
                    f"{self.images[index].path} differ. Give --edits a new .gpkg name; to keep the examples, "
                    "also give this file as --examples."
                )
        if 0 not in indices:
            self.save_state(
                fingerprints=fingerprints | {self.image_names[0]: _compute_fingerprint(self.images[0])}
            )

    def convert_to_map(self, geometry_px: shapely.Geometry, image_index: int, layer: str) -> shapely.Geometry:
        """Return a geometry on one scene in the coordinates of `layer`."""
        georeference = self.get_georeference(image_index)
        if georeference is None:
            return shapely.transform(geometry_px, lambda xy: xy * (1, -1))
        crs = self._crs[layer] if georeference.crs else None
        geometry = shapely.transform(
            geometry_px,
            lambda xy: reproject(georeference.to_map(xy), georeference.crs, crs or georeference.crs),
        )
        if not np.isfinite(geometry.bounds).all():
            raise InputError(
                f"{self.image_names[image_index]}: its coordinates cannot be converted to those of "
                f"{self.path.name}. Review this scene alone."
            )
        return geometry

    def _read_georeference(self, image_index: int) -> Georeference | None:
        with Scene(self.images[image_index].path) as scene:
            return scene.position

    def _read_signature(self) -> Mapping[Path, tuple[int, int, int]]:
        stats = {file: file.stat() for file in list_layer_files(self.path)}
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
