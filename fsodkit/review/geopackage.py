"""Row-level access to a GeoPackage through SQLite. pyogrio can create a layer, but not update or delete."""

import sqlite3
import struct
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from fsodkit.errors import FsodkitError
from fsodkit.formats.vector_io import open_for_writing

_LOCK_TIMEOUT_S = 5
_HEADER = struct.Struct("<2sBBi")
"""Magic, version, flags and CRS id."""
_LITTLE_ENDIAN_FLAG = 1
_ENVELOPE_BYTES = (0, 32, 48, 48, 64)


def create_layer(path: Path, name: str, crs: str, fields: Mapping[str, type]) -> None:
    """Add an empty layer of any geometry type to `path`. `fields` maps names to NumPy dtypes."""
    with warnings.catch_warnings(), open_for_writing(path) as target:
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.raw.write(
            target,
            np.empty(0, object),
            [np.empty(0, dtype) for dtype in fields.values()],
            list(fields),
            layer=name,
            driver="GPKG",
            geometry_type="Unknown",
            crs=crs or None,
            dataset_options={"VERSION": "1.2"},  # older GDAL and QGIS warn about newer versions
            layer_options={"SPATIAL_INDEX": "NO"},
        )


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to the existing GeoPackage `path`, and commit on exit unless there is an exception.

    Connections are short-lived: closing any other descriptor of the file would release their POSIX locks.
    """
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_S, uri=True)) as database, database:
            _register_spatial_functions(database)
            yield database
    except sqlite3.Error as error:
        raise FsodkitError(
            f"{path} cannot be updated: {error}. Check that it exists and is writable, that the disk has "
            "free space, and that no other program is saving it."
        ) from error


def insert_feature(
    database: sqlite3.Connection, layer: str, geometry: shapely.Geometry, fields: Mapping[str, object]
) -> int:
    """Insert `geometry`, in the layer's CRS, and return its feature id. `fields` may include `fid`."""
    query = "SELECT column_name, srs_id FROM gpkg_geometry_columns WHERE table_name = ?"
    column, srs_id = database.execute(query, [layer]).fetchone()
    blob = _HEADER.pack(b"GP", 0, _LITTLE_ENDIAN_FLAG, srs_id) + shapely.to_wkb(geometry)
    values = {column: blob, **fields}
    names = ", ".join(map(_quote, values))
    statement = f"INSERT INTO {_quote(layer)} ({names}) VALUES ({', '.join('?' * len(values))})"
    fid = database.execute(statement, list(values.values())).lastrowid
    assert fid is not None
    return fid


def clear_other_layers(database: sqlite3.Connection, kept_layers: Collection[str]) -> None:
    """Delete the features of every layer that is not in `kept_layers`."""
    for (layer,) in database.execute("SELECT table_name FROM gpkg_geometry_columns").fetchall():
        if layer not in kept_layers:
            database.execute(f"DELETE FROM {_quote(layer)}")


def reset_extents(database: sqlite3.Connection) -> None:
    """Clear the layers' stored extents, which makes a GIS compute them."""
    database.execute("UPDATE gpkg_contents SET min_x = NULL, min_y = NULL, max_x = NULL, max_y = NULL")


def _quote(identifier: str) -> str:
    return '"{}"'.format(identifier.replace('"', '""'))


def _decode_geometry(blob: bytes) -> shapely.Geometry:
    flags = _HEADER.unpack_from(blob)[2]
    return shapely.from_wkb(blob[_HEADER.size + _ENVELOPE_BYTES[flags >> 1 & 7] :])


def _register_spatial_functions(database: sqlite3.Connection) -> None:
    """Define the functions that the triggers of a spatial index call, in case a GIS has added one."""
    database.create_function("ST_IsEmpty", 1, lambda blob: blob and _decode_geometry(blob).is_empty)
    for index, name in enumerate(("ST_MinX", "ST_MinY", "ST_MaxX", "ST_MaxY")):
        database.create_function(name, 1, lambda blob, index=index: _decode_geometry(blob).bounds[index])
