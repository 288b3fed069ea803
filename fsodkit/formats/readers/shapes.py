"""Geometry that the readers share: polygons, ellipses, rotation angles and grouped shapes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import shapely

from fsodkit.formats.raw_annotations import RawAnnotation, RawDataset, parse_finite

MAX_RADIANS = 6.3
"""A full rotation, with a margin for rounding."""
_ELLIPSE_VERTEX_COUNT = 128


class Shape(NamedTuple):
    """An object's bounding box (xmin, ymin, xmax, ymax), and its polygon if it is not that box."""

    box: Sequence[float]
    polygon: Any = None

    def to_annotation(self, image: int, name: str, location: int | str, **fields: Any) -> RawAnnotation:
        """Return this shape as a raw annotation of class `name` on image index `image`, with `fields`."""
        return RawAnnotation(image, name, self.box, location, polygon=self.polygon, **fields)


def from_geometry(geometry: shapely.Geometry | None) -> Shape:
    """Return the shape of `geometry`. None gives an empty box, which validation drops and counts."""
    return Shape((0, 0, 0, 0)) if geometry is None else Shape(geometry.bounds, geometry)


def build_polygon(points: Iterable[Sequence[Any]]) -> Shape:
    """Return the shape with these (x, y) vertices. Fewer than three give an empty box."""
    vertices = [(parse_finite(x), parse_finite(y)) for x, y in points]
    return from_geometry(shapely.polygons(vertices) if len(vertices) >= 3 else None)


def build_ellipse(x: float, y: float, radius_x: float, radius_y: float, rotation_deg: float = 0) -> Shape:
    """Return the ellipse centred on (`x`, `y`) and rotated clockwise by `rotation_deg`."""
    cos = math.cos(math.radians(rotation_deg))
    sin = math.sin(math.radians(rotation_deg))
    axes = np.array([[radius_x * cos, radius_x * sin], [-radius_y * sin, radius_y * cos]])
    half_width, half_height = np.hypot(*axes).tolist()
    angles = np.linspace(0, math.tau, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    vertices = np.column_stack([np.cos(angles), np.sin(angles)]) @ axes + (x, y)
    return Shape(
        (x - half_width, y - half_height, x + half_width, y + half_height), shapely.polygons(vertices)
    )


def convert_centre_box(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    """Return (xmin, ymin, xmax, ymax) of the box centred on (`x`, `y`)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def is_radians(angles: Sequence[float]) -> bool:
    """Whether a dataset's angles are radians: none exceeds a full rotation, and not all are integers."""
    return all(abs(angle) < MAX_RADIANS for angle in angles) and any(angle % 1 for angle in angles)


def apply_angles(raw: RawDataset, angles_by_row: Mapping[int, float]) -> None:
    """Rotate the labels in these rows by clockwise angles of undeclared unit, and note the inferred unit."""
    radians = is_radians(list(angles_by_row.values()))
    for row, angle in angles_by_row.items():
        raw.annotations[row] = raw.annotations[row]._replace(
            rotation_deg=math.degrees(angle) if radians else angle
        )
    rotated = [row for row, angle in angles_by_row.items() if angle]
    reason = f"boxes rotated about their centre by an angle read as {'radians' if radians else 'degrees'}"
    raw.warnings.add(reason, len(rotated), map(raw.format_location, rotated))


def add_grouped_labels(raw: RawDataset, labels: Iterable[tuple[Hashable | None, RawAnnotation]]) -> None:
    """Append one image's (group id, label) pairs. Labels that share a class and a group id are one object."""
    groups: dict[Hashable, list[RawAnnotation]] = {}
    for index, (group_id, label) in enumerate(labels):
        is_empty = label.box_px[0] == label.box_px[2]
        key = index if group_id is None or is_empty else (group_id, label.class_name)
        groups.setdefault(key, []).append(label)
    for first, *others in groups.values():
        raw.annotations.append(first)
        if others:
            union = shapely.union_all([_get_valid_polygon(label) for label in (first, *others)])
            if not union.is_empty:
                raw.annotations[-1] = first._replace(box_px=union.bounds, polygon=union)
            raw.warnings.add("objects merged from shapes with one group id", 1, [raw.format_location(-1)])


def _get_valid_polygon(label: RawAnnotation) -> shapely.Geometry:
    polygon = shapely.box(*label.box_px) if label.polygon is None else label.polygon
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def note_unsupported_shape(raw: RawDataset, shape_type: str, location: str) -> None:
    """Count an annotation that gives no box, such as a point or a line."""
    raw.warnings.add(
        f"annotations dropped because their type, {shape_type!r:.40}, gives no box", 1, [location]
    )
