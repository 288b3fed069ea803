"""CVAT's own XML, "CVAT for images" and "CVAT for video": shapes in pixels, rotated clockwise in degrees."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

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
from fsodkit.formats.readers.segmentation import decode_row_runs

_MAX_MB = 500
_SHAPE_TYPES = ("any", "rectangle", "bbox", "polygon", "ellipse", "mask")

type _Shapes = list[tuple[str, Element]]
"""The shape elements of one image, each with its class name."""


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read CVAT XML exports. Coordinates are in pixels."""
    raw = RawDataset("shape")
    for file in files:
        root = parse_xml(file, "annotations", "CVAT for images", _MAX_MB)
        for label in root.iterfind("meta//labels/label"):
            name = label.findtext("name", "").strip()
            if name and label.findtext("type", "any") in _SHAPE_TYPES:
                raw.classes.append(name)
        for entry, elements in (*_list_images(root, file), *_list_frames(root, file)):
            _read_image(raw, entry, elements)
    return raw


def _list_images(root: Element, file: Path) -> list[tuple[RawImage, _Shapes]]:
    name_counts = Counter(image.get("name") for image in root.iterfind("image"))
    images = []
    for number, image in enumerate(root.iterfind("image"), 1):
        with report_malformed(file, f"image {number}"):
            name = image.attrib["name"]
            if name_counts[name] > 1:  # A project export has a directory for each subset.
                name = f"{image.get('subset', '')}/{name}"
            entry = RawImage(
                name, file, parse_finite(image.get("width", 0)), parse_finite(image.get("height", 0))
            )
        images.append((entry, [(element.get("label", ""), element) for element in image]))
    return images


def _list_frames(root: Element, file: Path) -> list[tuple[RawImage, _Shapes]]:
    """Return the video frames in which a track is visible, under the file names that CVAT gives them."""
    frames: defaultdict[int, _Shapes] = defaultdict(list)
    for track in root.iterfind("track"):
        with report_malformed(file, f"track {track.get('id')}"):
            for element in track:
                if element.get("outside") != "1":
                    frames[int(element.attrib["frame"])].append((track.get("label", ""), element))
    return [(RawImage(f"frame_{frame:06d}", file), elements) for frame, elements in frames.items()]


def _read_image(raw: RawDataset, entry: RawImage, elements: _Shapes) -> None:
    image_index = raw.add_image(entry)
    labels = []
    for number, (name, element) in enumerate(elements, 1):
        location = f"{number} of {entry.name}"
        with report_malformed(entry.file, f"shape {location}"):
            label = _parse_label(element, name.strip(), image_index, location)
        if label is None:
            shapes.note_unsupported_shape(raw, element.tag, f"{entry.file.name}, shape {location}")
            continue
        # Grouped polygons and masks are the parts of one object. A box is always a whole object.
        group_id = element.get("group_id", "0")
        labels.append((None if group_id == "0" or element.tag == "box" else group_id, label))
    shapes.add_grouped_labels(raw, labels)


def _parse_label(element: Element, name: str, image_index: int, location: str) -> RawAnnotation | None:
    """Return the label, or None for a type that has no area."""

    def get_numbers(*keys: str) -> list[float]:
        return [parse_finite(element.attrib[key]) for key in keys]

    rotation_deg = parse_finite(element.get("rotation") or 0)
    match element.tag:
        case "box":
            shape = shapes.Shape(get_numbers("xtl", "ytl", "xbr", "ybr"))
        case "polygon":
            shape = shapes.build_polygon(point.split(",") for point in element.attrib["points"].split(";"))
        case "ellipse":
            x, y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
            shape = shapes.build_ellipse(x, y, radius_x, radius_y, rotation_deg)
        case "mask":
            left, top, width, height = map(int, get_numbers("left", "top", "width", "height"))
            runs = [int(run) for run in element.attrib["rle"].split(",")]
            shape = shapes.from_geometry(decode_row_runs(runs, left, top, width, height))
        case _:
            return None
    if not name:
        raise ValueError("its label is blank")
    difficult = parse_boolean(element.findtext("attribute[@name='difficult']", "").strip(), "difficult")
    box_rotation_deg = rotation_deg if element.tag == "box" else 0
    score = parse_finite(element.findtext("attribute[@name='score']", "").strip() or 1)
    return shape.to_annotation(
        image_index, name, location, difficult=difficult, score=score, rotation_deg=box_rotation_deg
    )
