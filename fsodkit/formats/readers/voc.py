"""Pascal VOC XML and its dialects: DIOR, FAIR1M, roLabelImg, CVAT's export and LabelMe XML.

A plain VOC box is 1-based and includes its last pixel. Rotated boxes and polygons are read as written.
"""

import math
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from xml.etree.ElementTree import Element

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import (
    RawAnnotation,
    RawDataset,
    RawImage,
    ReadOptions,
    parse_boolean,
    parse_finite,
)
from fsodkit.formats.readers import shapes
from fsodkit.formats.readers.documents import parse_xml, report_malformed

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
_POLYGON_TAGS = ("robndbox", "rotated_bndbox", "polygon", "points", "bndbox")
_ANGLE_PATHS = ("angle", "theta", "bndbox/angle", "bndbox/theta", "bndbox/rotation", "rotation")
_MASK_DIRECTORIES = frozenset({"SegmentationClass", "SegmentationObject"})


def select_files(files: list[Path]) -> list[Path]:
    """Return DIOR's horizontal box files, which its benchmark uses, if `files` has them; else `files`."""
    return [file for file in files if "Horizontal Bounding Boxes" in file.parts] or files


def is_mask(file: Path) -> bool:
    """Whether `file` is one of the segmentation masks that a VOC dataset names after its images."""
    return file.suffix == ".png" and not _MASK_DIRECTORIES.isdisjoint(file.parts)


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read one VOC XML file per image, as 0-based boxes in pixels."""
    raw = RawDataset("object")
    angles_by_row = {}
    for file in files:
        root = parse_xml(file, "annotation", "Pascal VOC XML")
        with report_malformed(file, "size"):
            width = parse_finite(_get_text(root, "size/width") or 0)
            height = parse_finite(_get_text(root, "size/height") or 0)
        alias = _get_text(root, "filename", "source/filename")
        image_index = raw.add_image(RawImage(str(file.with_suffix("")), file, width, height, alias=alias))
        for number, item in enumerate(_find_objects(root, file), 1):
            if _get_text(item, "deleted") == "1":
                continue
            with report_malformed(file, f"object {number}"):
                label = _parse_label(item, image_index, number)
                is_axis_aligned = label.polygon is None and not label.rotation_deg
                if is_axis_aligned and (angle := _get_text(item, *_ANGLE_PATHS)):
                    angles_by_row[len(raw.annotations)] = parse_finite(angle)
            raw.annotations.append(label)
    shapes.apply_angles(raw, angles_by_row)
    return raw


def _find_objects(root: Element, file: Path) -> list[Element]:
    """Return the <object> elements at any depth. Geometry that belongs to none of them is an error."""
    objects = list(root.iter("object"))
    covered = {element for item in objects for element in item.iter()}
    for element in root.iter():
        if element.tag in (*_POLYGON_TAGS, "xmin", "bbox", "box") and element not in covered:
            raise InputError(
                f"{file} has a <{element.tag}> outside any <object>. Export it as Pascal VOC XML."
            )
    return objects


def _get_text(parent: Element, *paths: str) -> str:
    """Return the first text that is not blank at any of `paths`."""
    return next(filter(None, (parent.findtext(path, "").strip() for path in paths)), "")


def _get_number(parent: Element, tag: str) -> float:
    try:
        return parse_finite(parent.findtext(tag, ""))
    except ValueError:
        raise ValueError(f"<{tag}> must contain a number, not {_get_text(parent, tag)!r:.40}") from None


def _parse_label(item: Element, image_index: int, number: int) -> RawAnnotation:
    name = _get_text(item, "name", "possibleresult/name", "class", "label")
    if not name:
        raise ValueError("it has no <name>")
    if (unit := _get_text(item, "coordinate") or "pixel").lower() != "pixel":
        raise ValueError(f"expected <coordinate>pixel</coordinate>, found {unit!r:.40}")
    shape, rotation_deg = _parse_shape(item)
    difficult = parse_boolean(_get_text(item, "difficult"), "<difficult>")
    score = parse_finite(_get_text(item, "score", "confidence", "possibleresult/probability") or 1)
    return shape.to_annotation(
        image_index, name, number, difficult=difficult, score=score, rotation_deg=rotation_deg
    )


def _parse_shape(item: Element) -> tuple[shapes.Shape, float]:
    """Return an object's shape, and the clockwise rotation of its box in degrees."""
    for element in (element for tag in _POLYGON_TAGS for element in item.iterfind(tag)):
        if element.find("cx") is not None:  # roLabelImg
            box = shapes.convert_centre_box(*(_get_number(element, tag) for tag in ("cx", "cy", "w", "h")))
            angle = _get_number(element, "angle")
            return shapes.Shape(box), math.degrees(angle) if abs(angle) < shapes.MAX_RADIANS else angle
        if vertices := _parse_vertices(element):
            return shapes.build_polygon(vertices), 0
    bndbox = item.find("bndbox")
    if bndbox is None:
        raise ValueError("it has no <bndbox>, <robndbox>, <polygon> or <points>")
    if len(item.findall("bndbox")) > 1:
        raise ValueError("it has several <bndbox> elements, and each needs its own <object>")
    x0, y0, x1, y1 = (_get_number(bndbox, box_tag) for box_tag in _BOX_TAGS)
    if rotation := _get_text(item, "attributes/attribute[name='rotation']/value"):  # CVAT, which is 0-based
        return shapes.Shape((x0, y0, x1, y1)), parse_finite(rotation)
    if item.find("robndbox") is not None or item.find("rotated_bndbox") is not None:
        raise ValueError("its rotated box has neither four corners nor <cx>, <cy>, <w>, <h> and <angle>")
    # Convert from 1-based inclusive coordinates. A box with no width or height stays empty, and is dropped.
    if x0 < x1:
        x0 -= 1
    if y0 < y1:
        y0 -= 1
    return shapes.Shape((x0, y0, x1, y1)), 0


def _parse_vertices(element: Element) -> Sequence[Sequence[str | float]]:
    """Return the (x, y) vertices in `element`, or none if it lists none."""
    if element.find("x_left_top") is not None:  # DIOR
        return [[_get_number(element, f"{axis}_{corner}") for axis in "xy"] for corner in _CORNERS]
    if points := element.findall("point"):  # FAIR1M
        return [(point.text or "").split(",") for point in points]
    if points := element.findall("pt"):  # LabelMe
        return [[_get_number(point, axis) for axis in "xy"] for point in points]
    values = {child.tag: child.text or "" for child in element}
    indices = takewhile(lambda index: f"x{index}" in values, count(0 if "x0" in values else 1))
    vertices = [(values[f"x{index}"], values[f"y{index}"]) for index in indices]
    return vertices if len(vertices) >= 3 else []
