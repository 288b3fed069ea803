"""Reading a vector file's geometries and fields, without interpreting them."""

import json
import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import (
    check_file_size,
    format_quoted_list,
)
from fsodkit.formats.readers.kml import FOLDER_FIELD, KML_SUFFIXES
from fsodkit.formats.vector_io import open_read_only
from fsodkit.scenes.georeference import WGS84

log = logging.getLogger(__name__)

MAX_SIZE_MB = 2000
REVIEW_TABLE = "fsodkit_review"
"""The table that identifies a GeoPackage as an edits file of `fsodkit review`."""


@dataclass(frozen=True)
class Layer:
    """A vector layer's N features: (N,) geometries in `crs`, (N,) feature ids, and N values per field."""

    crs: str | None
    geometries: NDArray[np.object_]
    """Shapely geometries; None where a feature has none."""
    fids: NDArray[np.int64]
    fields: dict[str, list[object]]
    is_edits: bool = False
    """It is from an edits file, whose fields are known: `image` is always the feature's own scene."""


def read_layer(file: Path, role: str | None = None) -> Layer:
    """Read the only geometry layer of `file`, or all the folders of a KML file.

    Among several layers, it reads the one named `role`, in any letter case, such as `examples` or `truth`.
    GeoJSON that declares no CRS, and whose coordinates cannot be degrees, gets the CRS None.
    """
    check_file_size(file, MAX_SIZE_MB)
    try:
        with (
            warnings.catch_warnings(record=True, action="always") as gdal_warnings,
            open_read_only(file) as source,
        ):
            geometry_types = dict(pyogrio.list_layers(source))
            layers = [name for name, geometry_type in geometry_types.items() if geometry_type]
            if file.suffix.lower() in KML_SUFFIXES:
                layer = _read_kml_folders(source, file)
            else:
                layer = _read_one_layer(source, _select_layer(layers, role, file))
                layer = replace(layer, is_edits=REVIEW_TABLE in geometry_types)
    except (DataSourceError, DataLayerError, ValueError, shapely.errors.ShapelyError) as error:
        cause = "it is empty" if file.stat().st_size == 0 else str(error).split(";")[0]
        raise InputError(f"{file} cannot be read as a layer: {cause}. Export it again.") from error
    if gdal_warnings:
        log.warning("%s: %s", file.name, gdal_warnings[0].message)
    if file.suffix.lower() in (".geojson", ".json"):
        _check_feature_types(file, len(layer.fids))
    return layer


def _select_layer(names: list[str], role: str | None, file: Path) -> str:
    candidates = names if len(names) == 1 else [name for name in names if name.casefold() == role]
    if len(candidates) == 1:
        return candidates[0]
    hint = f"Name the one to read {role!r}, or export it alone" if role else "Export the labels alone"
    raise InputError(
        f"{file} has {len(names)} layers of shapes ({format_quoted_list(names)}). "
        f"{hint}, for example with `ogr2ogr labels.gpkg FILE LAYER`."
    )


def _check_feature_types(file: Path, feature_count: int) -> None:
    """GDAL silently skips a GeoJSON feature whose `type` is not spelled exactly `Feature`."""
    content = file.read_bytes()
    if content.count(b'"geometry"') <= feature_count:
        return
    with suppress(ValueError):  # GDAL accepts some invalid JSON, such as trailing commas
        document = json.loads(content)
        features = document.get("features", ()) if isinstance(document, dict) else ()
        for number, feature in enumerate(features, start=1):
            if isinstance(feature, dict) and feature.get("type", "Feature") != "Feature":
                raise InputError(
                    f"{file}: feature {number} has the type {feature['type']!r:.60}. Spell it 'Feature'."
                )


def _read_one_layer(source: str, name_or_index: str | int) -> Layer:
    meta, fids, wkb, columns = pyogrio.raw.read(
        source, name_or_index, force_2d=True, return_fids=True, datetime_as_string=True
    )
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    crs = None if "undefined" in str(meta["crs"]).lower() else meta["crs"]
    if crs in ("EPSG:4326", "EPSG:4979") and (np.abs(shapely.bounds(geometries)) > (360, 90, 360, 90)).any():
        crs = None
    fields = {name: column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    return Layer(crs, geometries, fids, fields)


def _read_kml_folders(source: str, file: Path) -> Layer:
    """GDAL has a layer for each folder. Placemarks are numbered from 1 through all of them."""
    geometries = []
    rows = []
    for index, (directory, _) in enumerate(pyogrio.list_layers(source)):
        layer = _read_one_layer(source, index)
        for geometry, *values in zip(layer.geometries, *layer.fields.values(), strict=True):
            row = dict(zip(layer.fields, values, strict=True))
            if row.get("icon") and shapely.get_dimensions(geometry) == 2:
                log.warning("%s: %r is an image overlay, not a placemark.", file.name, row.get("Name"))
                continue
            geometries.append(geometry)
            # GDAL names a layer with no name after the file.
            rows.append(
                {FOLDER_FIELD: "" if directory == Path(source).stem and not index else directory} | row
            )
    field_names = dict.fromkeys(["Name", FOLDER_FIELD, *(name for row in rows for name in row)])
    fields = {name: [row.get(name) for row in rows] for name in field_names}
    return Layer(WGS84, np.array(geometries, object), np.arange(1, len(rows) + 1), fields)
