"""The geometry of a COCO annotation: its `bbox`, with the ways in which tools add a rotation to it."""

from collections.abc import Mapping
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import MAX_MAGNITUDE, RawDataset, parse_finite
from fsodkit.formats.readers import shapes

_GEOMETRY_MODIFIERS = frozenset({"bbox_mode", "rotation", "angle", "theta", "rbbox"})
_XYXY_MODES = (0, "XYXY_ABS", "BoxMode.XYXY_ABS")
"""detectron2's `bbox_mode` for corner coordinates."""


class CocoBox(NamedTuple):
    """The geometry of one annotation, in pixels."""

    shape: shapes.Shape
    rotation_deg: float = 0
    """Clockwise, about the centre."""
    angle: float | None = None
    """A rotation whose unit the file does not declare."""


def parse_plain_box(item: dict[str, Any]) -> tuple[float, float, float, float] | None:
    """Return xmin, ymin, xmax, ymax of the usual annotation, and None for one that needs `parse_box`."""
    bbox = item.get("bbox")
    if type(bbox) is not list or len(bbox) != 4 or not _GEOMETRY_MODIFIERS.isdisjoint(item):
        return None
    x, y, width, height = bbox
    try:
        is_finite = abs(x) + abs(y) + abs(width) + abs(height) < MAX_MAGNITUDE
    except TypeError, OverflowError:
        return None
    return (x, y, x + width, y + height) if is_finite else None


def has_rotation(item: dict[str, Any]) -> bool:
    """Whether the annotation's `bbox` may differ from the box that encloses the object."""
    bbox = item.get("bbox")
    is_extended = isinstance(bbox, list) and len(bbox) == 5
    return bool(is_extended or any(map(item.get, ("rotation", "angle", "theta", "rbbox"))))


def parse_box(item: dict[str, Any], polygon: Any) -> CocoBox:
    """Return the geometry of the annotation `item`, whose parsed segmentation is `polygon` or None."""
    if item.get("rbbox") and (polygon is None or polygon.equals(polygon.envelope)):
        return _parse_rbbox(item["rbbox"])
    if polygon is not None and (item.get("rbbox") or not item.get("bbox")):
        return CocoBox(shapes.from_geometry(polygon))
    bbox = item["bbox"]
    if not isinstance(bbox, list) or len(bbox) not in (4, 5, 8):
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox!r:.80}")
    if len(bbox) == 8:
        return CocoBox(shapes.build_polygon(batched(bbox, 2, strict=True)))
    x, y, width, height, *angle = map(parse_finite, bbox)
    box = (x, y, width, height) if item.get("bbox_mode") in _XYXY_MODES else (x, y, x + width, y + height)
    if not has_rotation(item):
        return CocoBox(shapes.Shape(box, polygon))
    # A segmentation is already rotated, unless it only repeats the unrotated box.
    if polygon is not None and (angle or not polygon.equals(polygon.envelope) or polygon.bounds != box):
        return CocoBox(shapes.from_geometry(polygon))
    if angle:
        return CocoBox(shapes.Shape(shapes.convert_centre_box(x, y, width, height)), angle=angle[0])
    if rotation := item.get("rotation"):
        return CocoBox(shapes.Shape(box), parse_finite(rotation))
    return CocoBox(shapes.Shape(box), angle=parse_finite(item.get("angle") or item["theta"]))


def _parse_rbbox(rbbox: Any) -> CocoBox:
    if not isinstance(rbbox, list) or len(rbbox) not in (5, 8):
        expected = "[centre x, centre y, width, height, angle] or four corners"
        raise ValueError(f"rbbox must be {expected}, not {rbbox!r:.80}")
    if len(rbbox) == 8:
        return CocoBox(shapes.build_polygon(batched(rbbox, 2, strict=True)))
    x, y, width, height, angle = map(parse_finite, rbbox)
    return CocoBox(shapes.Shape(shapes.convert_centre_box(x, y, width, height)), angle=angle)


def apply_bbox_angles(raw: RawDataset, angles_by_row: Mapping[int, float], file: Path) -> None:
    """Rotate the labels whose `bbox` has a fifth number.

    Degrees are counter-clockwise, as in detectron2. Radians are clockwise, as in PaddleDetection.
    """
    angles = list(angles_by_row.values())
    is_radians = shapes.is_radians(angles)
    if is_radians and all(0 <= angle <= 1 for angle in angles):
        raise InputError(
            f"{file}: the fifth number of each bbox is from 0 to 1, so it could be a score or an angle. "
            'Write bbox as [x, y, width, height], with a "score" or a "rotation" in degrees beside it.'
        )
    raw.warnings.add(
        "five-number boxes read as centre x, centre y, width, height, angle", len(angles), [file.name]
    )
    shapes.apply_angles(raw, {row: angle if is_radians else -angle for row, angle in angles_by_row.items()})
