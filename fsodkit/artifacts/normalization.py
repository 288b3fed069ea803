"""Hashes of the files that a GIS rewrites on opening, computed without its caches, styles and journals."""

import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

lazy from rasterio.crs import CRS

from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.manifest import hash_json
from fsodkit.credentials import strip_credentials
from fsodkit.scenes.files import OUTPUT_LAYER_DESCRIPTION
lazy from fsodkit.formats.vector_io import open_read_only
lazy from fsodkit.scenes.opening import create_gdal_env

NORMALIZED_SUFFIXES = (".gpkg", ".aux.xml", ".vrt")
EMPTY_HASH = "empty"
"""The hash of an `.aux.xml` that holds only cached values, which is equivalent to no file."""

_APPLICATION_TABLES = ("layer_styles", "qgis_projects")
_TILE_METADATA_COLUMNS = {
    "gpkg_contents": "table_name",
    "gpkg_tile_matrix": "table_name",
    "gpkg_tile_matrix_set": "table_name",
    "gpkg_2d_gridded_coverage_ancillary": "tile_matrix_set_name",
    "gpkg_2d_gridded_tile_ancillary": "tpudt_name",
}
"""The tables that locate and scale a raster's tiles, each with the column that names the raster."""

_CACHE_ELEMENTS = ("Histograms", "SourceProperties")
_CACHE_METADATA_KEY = re.compile(
    "STATISTICS_.*|EXIF_.*|INTERLEAVE|COMPRESSION|SOURCE_COLOR_SPACE|JPEG_QUALITY"
    "|DataType|RepresentationType|PyramidResamplingType|LAYER_TYPE"
)
_CONTAINER_ELEMENTS = ("PAMDataset", "PAMRasterBand", "Subdataset", "Metadata")
_NUMERIC_ELEMENTS = ("GeoTransform", "NoDataValue", "Offset", "Scale")


def hash_normalized(path: Path) -> str:
    """Hash the pixels, georeference and features that `path`, with one of `NORMALIZED_SUFFIXES`, defines.

    A file that cannot be parsed is hashed as bytes; its reader reports the cause.
    """
    try:
        return _hash_geopackage(path) if path.suffix.lower() == ".gpkg" else _hash_gdal_xml(path)
    except sqlite3.Error, ElementTree.ParseError, ValueError:
        return hash_file(path)


def _hash_geopackage(path: Path) -> str:
    digest = hashlib.sha256()
    with (
        open_read_only(path) as source,
        closing(sqlite3.connect(f"{Path(source).as_uri()}?mode=ro", uri=True)) as database,
    ):
        for row in _iterate_content_rows(database):
            digest.update(repr(row).encode())
    return digest.hexdigest()


def _iterate_content_rows(database: sqlite3.Connection) -> Iterator[object]:
    """Yield the name, CRS, column names and rows of each input layer."""
    table_names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    for name, data_type, srs_id in _list_input_layers(database):
        yield name, data_type
        yield from database.execute("SELECT * FROM gpkg_spatial_ref_sys WHERE srs_id = ?", [srs_id])
        quoted_name = name.replace('"', '""')
        rows = database.execute(f'SELECT * FROM "{quoted_name}"')
        yield [column[0] for column in rows.description]
        yield from rows
        if data_type == "features":
            yield from database.execute(
                "SELECT srs_id FROM gpkg_geometry_columns WHERE table_name = ?", [name]
            )
            continue
        for table, column in _TILE_METADATA_COLUMNS.items():
            if table in table_names:
                yield from database.execute(f"SELECT * FROM {table} WHERE {column} = ?", [name])


def _list_input_layers(database: sqlite3.Connection) -> list[tuple[str, str, int]]:
    """The name, data type and CRS id of each layer that a reader may use."""
    query = "SELECT table_name, data_type, srs_id, description FROM gpkg_contents ORDER BY table_name"
    layers = [row for row in database.execute(query) if row[0] not in _APPLICATION_TABLES]
    user_layers = [row for row in layers if row[3] != OUTPUT_LAYER_DESCRIPTION]
    has_user_features = any(row[1] == "features" for row in user_layers)
    return [row[:3] for row in (user_layers if has_user_features else layers)]


def _hash_gdal_xml(path: Path) -> str:
    content = _normalize_element(ElementTree.parse(path).getroot())
    return hash_json(content) if content else EMPTY_HASH


def _normalize_element(element: ElementTree.Element) -> list[object] | None:
    """The tag, attributes, value and children of `element`; None if it holds only cached values."""
    if element.tag in _CACHE_ELEMENTS:
        return None
    if element.tag == "MDI" and _CACHE_METADATA_KEY.fullmatch(element.get("key", "")):
        return None
    children = list(filter(None, map(_normalize_element, element)))
    if element.tag in _CONTAINER_ELEMENTS and not children:
        return None
    return [element.tag, element.attrib, _normalize_text(element), children]


def _normalize_text(element: ElementTree.Element) -> object:
    """GDAL reformats numbers and CRS definitions when it rewrites a file."""
    text = (element.text or "").strip()
    if element.tag in _NUMERIC_ELEMENTS:
        with suppress(ValueError):
            return [float(number) for number in text.split(",")]
    if element.tag == "SRS":
        return _normalize_crs(text)
    return strip_credentials(text) if element.tag == "SourceFilename" else text


@cache
def _normalize_crs(definition: str) -> str:
    with create_gdal_env():
        is_epsg_code = definition.upper().startswith("EPSG:")
        return (CRS.from_string(definition) if is_epsg_code else CRS.from_wkt(definition)).to_wkt()
