"""The columns that contain a CSV row's geometry, and the box and polygon that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, product
from typing import Literal

import numpy as np
lazy import shapely

from fsodkit.formats.fields import WKT_FIELD
from fsodkit.formats.raw_annotations import RawDataset
from fsodkit.formats.readers.shapes import Shape, apply_angles, build_polygon, convert_centre_box
from fsodkit.structures.dataset import normalize_class_name

Encoding = Literal["polygon", "corners", "centre_size", "corner_size", "point", "wkt"]

_SIZES = ("w h", "width height", "bboxwidth bboxheight", "bboxw bboxh", "boxwidth boxheight")
_CENTRES = ("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey")
_ORIGINS = ("xmin ymin", "left top", "bboxx bboxy", "x1 y1")
_CONVENTIONS: tuple[tuple[Encoding, str], ...] = (
    ("polygon", "x1 y1 x2 y2 x3 y3 x4 y4"),
    ("polygon", "x0 y0 x1 y1 x2 y2 x3 y3"),
    ("corners", "xmin ymin xmax ymax"),
    ("corners", "x1 y1 x2 y2"),
    ("corners", "x0 y0 x1 y1"),
    ("corners", "left top right bottom"),
    ("corners", "xtl ytl xbr ybr"),
    *(("centre_size", f"{centre} {size}") for centre in _CENTRES for size in _SIZES),
    *(("corner_size", f"{origin} {size}") for origin in _ORIGINS for size in _SIZES),
)
"""In order of preference."""
_POINT_CONVENTIONS: tuple[tuple[Encoding, str], ...] = tuple(("point", names) for names in ("x y", *_CENTRES))
_UNITS = ("px", "(px)", "")
_MEASUREMENT_KEYS = ("lengthm", "widthm", "aream2", "longitude")
_ANGLE_NAMES = ("rotation", "angle", "theta", "rot")
_DEGREES_PER_UNIT = {
    spelling: factor
    for units, factor in ((("deg", "degrees", "°"), 1.0), (("rad", "radians"), math.degrees(1)))
    for unit in units
    for spelling in (unit, f"({unit})")
}


@dataclass(frozen=True)
class GeometryColumns:
    """Column indices in a CSV header."""

    encoding: Encoding
    coordinates: tuple[int, ...]
    angle: int | None
    wkt: int | None = None
    """The column of a polygon or a point as text. The box is its bounds unless there are `coordinates`."""

    def decode(self, values: Sequence[float], wkt: str = "") -> Shape:
        """Return the unrotated shape in pixels, from a row's `values` of `coordinates` and its `wkt`."""
        if not wkt:
            return self._decode_values(values)
        shape = _parse_wkt(wkt)
        return Shape(self._decode_values(values).box, shape.polygon) if values else shape

    def _decode_values(self, values: Sequence[float]) -> Shape:
        if self.encoding == "polygon":
            return build_polygon(batched(values, 2, strict=True))
        if self.encoding == "corners":
            return Shape(values)
        if self.encoding == "point":
            return Shape([*values, *values])
        x, y, width, height = values
        if self.encoding == "centre_size":
            return Shape(convert_centre_box(x, y, width, height))
        return Shape((x, y, x + width, y + height))


def _parse_wkt(text: str) -> Shape:
    geometry = shapely.from_wkt(text, on_invalid="ignore")
    is_supported = isinstance(geometry, shapely.Point | shapely.Polygon | shapely.MultiPolygon)
    if not is_supported or not (np.abs(shapely.get_coordinates(geometry)) < 1e15).all() or geometry.is_empty:
        raise ValueError(f"{WKT_FIELD} must be a POLYGON, MULTIPOLYGON or POINT in WKT, not {text!r:.40}")
    return Shape(geometry.bounds, None if isinstance(geometry, shapely.Point) else geometry)


def find_geometry_columns(header: Sequence[str], allow_points: bool = False) -> GeometryColumns | None:
    """Return the geometry columns among the names in `header`, or None. Names that end in `px` come first.

    With `allow_points`, a header that has a position and no size gives points.
    """
    indices = {normalize_class_name(name): index for index, name in enumerate(header)}
    wkt = indices.get(normalize_class_name(WKT_FIELD))
    if len(indices) < (2 if allow_points or wkt is not None else 4):
        return None
    # In fsodkit's own output, `angle_deg` is a bearing and not a rotation of the box.
    is_measured = {"xminpx", "angledeg"} <= indices.keys() and not indices.keys().isdisjoint(
        _MEASUREMENT_KEYS
    )
    has_size = any(name + unit in indices for name in " ".join(_SIZES).split() for unit in _UNITS)
    point_conventions = _POINT_CONVENTIONS if allow_points and not has_size else ()
    for conventions, unit in product((_CONVENTIONS, point_conventions), _UNITS):
        for encoding, names in conventions:
            keys = [name + unit for name in names.split()]
            if all(key in indices for key in keys):
                angle_keys = (name + suffix for name in _ANGLE_NAMES for suffix in (*_DEGREES_PER_UNIT, ""))
                angles = (indices[key] for key in angle_keys if key in indices and encoding != "polygon")
                angle = next(angles, None) if wkt is None and not is_measured else None
                return GeometryColumns(encoding, tuple(indices[key] for key in keys), angle, wkt)
    return None if wkt is None else GeometryColumns("wkt", (), None, wkt)


def rotate_labels(raw: RawDataset, angles_by_row: Mapping[int, float], column_name: str) -> None:
    """Rotate these rows of `raw.labels` clockwise, in the unit of `column_name` if it has one."""
    key = normalize_class_name(column_name)
    factor = next((factor for unit, factor in _DEGREES_PER_UNIT.items() if key.endswith(unit)), None)
    if factor is None:
        apply_angles(raw, angles_by_row)
        return
    for row, angle in angles_by_row.items():
        raw.annotations[row] = raw.annotations[row]._replace(rotation_deg=angle * factor)
