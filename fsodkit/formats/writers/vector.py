"""Detections as a vector layer."""

import logging
import sqlite3
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from pyogrio import raw
from pyogrio.errors import DataLayerError, DataSourceError

from fsodkit.errors import InputError
from fsodkit.formats.image_matching import split_path
from fsodkit.formats.vector_io import open_for_writing
from fsodkit.formats.writers.attributes import build_source_fields, measure_instances
from fsodkit.scenes.files import OUTPUT_LAYER_DESCRIPTION
from fsodkit.scenes.georeference import WGS84, Georeference, reproject
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.shapes import build_geometries

log = logging.getLogger(__name__)

DRIVERS = {".gpkg": "GPKG", ".shp": "ESRI Shapefile", ".geojson": "GeoJSON"}

_MAX_SHAPEFILE_NAME_LENGTH = 10
_OPTIONS: dict[str, dict[str, Any]] = {
    ".gpkg": {
        "dataset_options": {"VERSION": "1.2"},  # older GDAL and QGIS warn about newer versions
        "layer_options": {"DESCRIPTION": OUTPUT_LAYER_DESCRIPTION},
    },
    ".shp": {"encoding": "UTF-8"},
    ".geojson": {"layer_options": {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}},
}


def select_layer_crs(path: Path, scenes: Sequence[str], georeferences: Sequence[Georeference | None]) -> str:
    """Return the CRS of the output layer `path`: WGS84 for GeoJSON, else that of the first scene.

    `georeferences` has the georeference of each of `scenes`.
    A scene that cannot be reprojected is an InputError.
    """
    crs = WGS84 if path.suffix.lower() == ".geojson" or georeferences[0] is None else georeferences[0].crs
    for scene, georeference in zip(scenes, georeferences, strict=True):
        if georeference is None:
            raise InputError(
                f"{scene} has no georeference, so its objects cannot be written to {path.name}. "
                "Write pixel boxes with -o FILE.csv or -o FILE.json."
            )
        if not np.isfinite(
            reproject(georeference.to_map(georeference.centre_px), georeference.crs, crs)
        ).all():
            cause = "" if georeference.crs else ", since it has no CRS"
            raise InputError(
                f"{scene}: its coordinates cannot be converted to those of {path.name}{cause}. "
                "Predict it alone, with -o FILE.gpkg, which keeps the scene's own."
            )
    return crs


def build_features(
    detections: Dataset,
    georeferences: Sequence[Georeference | None],
    crs: str,
    with_source: bool,
    geometry: Geometry = "box",
) -> tuple[NDArray[np.object_], dict[str, NDArray[Any]]]:
    """Return each detection as `geometry` in `crs`, and the fields, in image order.

    `georeferences` has that of each image. Without one, a shape stays in pixels.
    """
    instances = detections.instances[np.argsort(detections.instances.image_indices, kind="stable")]
    shapes = build_geometries(instances, geometry)
    coordinates, rows = shapely.get_coordinates(shapes, return_index=True)
    ends = instances.image_indices[rows].searchsorted(range(1, len(georeferences)))
    for georeference, xy in zip(georeferences, np.split(coordinates, ends), strict=False):
        if georeference and len(xy):
            xy[:] = reproject(georeference.to_map(xy), georeference.crs, crs)
    fields = {
        "label": np.array(detections.classes, object)[instances.labels],
        "score": instances.scores,
        "image": np.array(get_unique_names(detections.images), object)[instances.image_indices],
        **build_source_fields(instances, geometry, with_source),
        **measure_instances(instances, georeferences, geometry),
    }
    fields = {name: values for name, values in fields.items() if name not in ("longitude", "latitude")}
    return shapely.orient_polygons(shapely.set_coordinates(shapes, coordinates)), fields


def write_layer(
    path: Path,
    detections: Dataset,
    georeferences: Sequence[Georeference | None],
    with_source: bool = False,
    geometry: Geometry = "box",
) -> None:
    """Write each detection as `geometry`, with every vertex reprojected, so a box follows a rotated scene.

    `georeferences` has the georeference of each image of `detections`.
    An existing GeoPackage keeps its other layers.
    `with_source` adds the `source` field.
    """
    crs = select_layer_crs(path, [image.path for image in detections.images], georeferences)
    shapes, fields = build_features(detections, georeferences, crs, with_source, geometry)
    is_multipart = (shapely.get_type_id(shapes) == shapely.GeometryType.MULTIPOLYGON).any()
    geometry_type = "Point" if geometry == "point" else "MultiPolygon" if is_multipart else "Polygon"
    write_features(path, _choose_layer_name(path), shapes, fields, crs, geometry_type)


def write_features(
    path: Path,
    layer: str,
    shapes: NDArray[np.object_],
    fields: dict[str, NDArray[Any]],
    crs: str,
    geometry_type: str = "Polygon",
) -> None:
    """Write (N,) `shapes` in `crs` and their (N,) `fields` as `layer`, in the format of `path`'s suffix."""
    suffix = path.suffix.lower()
    names = [name[:_MAX_SHAPEFILE_NAME_LENGTH] if suffix == ".shp" else name for name in fields]
    options = {"layer": layer, "driver": DRIVERS[suffix], "geometry_type": geometry_type, **_OPTIONS[suffix]}
    try:
        with warnings.catch_warnings(), open_for_writing(path) as target:
            warnings.filterwarnings("ignore", "'crs' was not provided")
            raw.write(
                target,
                shapely.to_wkb(shapes),
                [*fields.values()],
                names,
                crs=crs or None,
                promote_to_multi=geometry_type == "MultiPolygon" or None,
                **options,
            )
    except (DataLayerError, DataSourceError) as error:
        raise OSError(None, str(error)) from error


def _choose_layer_name(path: Path) -> str:
    """The file's stem, with a suffix if a GeoPackage has a raster or a user's layer of that name.

    A layer of that name is replaced if it is the file's only one, or has the fields of detections.
    """
    name = f"_{path.stem}" if path.stem.lower().startswith(("gpkg", "sqlite_")) else path.stem  # reserved
    if not path.exists():
        return name
    # pyogrio replaces a file that is not a GeoPackage.
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
        contents = dict(database.execute("SELECT table_name, data_type FROM gpkg_contents"))
        contents.pop("layer_styles", None)
        query = "SELECT table_name FROM gpkg_contents WHERE description = ?"
        output_layers = [table for (table,) in database.execute(query, [OUTPUT_LAYER_DESCRIPTION])]
        if len(contents) == 1 and output_layers:  # an earlier output, perhaps renamed since
            return str(output_layers[0])
        tables = {table.lower(): table for table in contents}
        while table := tables.get(name.lower()):
            columns = {row[0] for row in database.execute("SELECT name FROM pragma_table_info(?)", [table])}
            if contents[table] == "features" and (len(contents) == 1 or {"label", "score"} <= columns):
                return table
            name += "_detections"
            log.warning("%s: keeping its layer %r, and writing the layer %r.", path.name, table, name)
    return name


def get_unique_names(images: Sequence[Image]) -> list[str]:
    """Return each image's file name, with as many parent directories as make it unique."""
    paths = [split_path(image.path) for image in images]
    suffixes = [["/".join(path[-depth:]) for depth in range(1, len(path) + 1)] for path in paths]
    counts = Counter(suffix.casefold() for candidates in suffixes for suffix in candidates)
    return [
        next((suffix for suffix in candidates if counts[suffix.casefold()] == 1), candidates[-1])
        for candidates in suffixes
    ]
