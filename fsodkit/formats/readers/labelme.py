"""LabelMe JSON, also as AnyLabeling writes it: one file per image, with shapes in pixels."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsodkit.formats.fields import format_class_name
from fsodkit.formats.raw_annotations import RawAnnotation, RawDataset, RawImage, ReadOptions, parse_finite
from fsodkit.formats.readers import shapes
from fsodkit.formats.readers.documents import parse_json, report_malformed
from fsodkit.formats.readers.segmentation import polygonize_mask
from fsodkit.structures.dataset import normalize_class_name


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read one LabelMe file per image. Coordinates are in pixels."""
    raw = RawDataset("shape")
    for file in files:
        document = parse_json(file)
        with report_malformed(file, "top level"):
            size = [parse_finite(document.get(key) or 0) for key in ("imageWidth", "imageHeight")]
            alias = str(document.get("imagePath") or "")
            image_index = raw.add_image(
                RawImage(str(file.with_suffix("")), file, size[0], size[1], alias=alias)
            )
            items = list(document["shapes"])
        labels = []
        for number, item in enumerate(items, 1):
            with report_malformed(file, f"shape {number}"):
                if shape := _parse_shape(item):
                    group_id = format_class_name(item.get("group_id")) or None
                    labels.append((group_id, _build_label(item, shape, image_index, number)))
                else:
                    shapes.note_unsupported_shape(raw, item["shape_type"], f"{file.name}, shape {number}")
        shapes.add_grouped_labels(raw, labels)
    return raw


def _build_label(item: dict[str, Any], shape: shapes.Shape, image_index: int, number: int) -> RawAnnotation:
    name = format_class_name(item["label"])
    if not name:
        raise ValueError("its label is blank")
    score = 1 if item.get("score") is None else parse_finite(item["score"])
    difficult = bool(item.get("difficult") or (item.get("flags") or {}).get("difficult"))
    return shape.to_annotation(image_index, name, number, score=score, difficult=difficult)


def _parse_shape(item: dict[str, Any]) -> shapes.Shape | None:
    """Return the shape, or None for a type that has no area."""
    points = [(parse_finite(x), parse_finite(y)) for x, y in item["points"]]
    match normalize_class_name(item.get("shape_type") or "polygon"):
        case "rectangle" if len(points) <= 2:
            xs, ys = zip(*points, strict=True)
            return shapes.Shape((min(xs), min(ys), max(xs), max(ys)))
        case "polygon" | "rectangle" | "rotation" | "orientedrectangle" | "quadrilateral":
            return shapes.build_polygon(points)
        case "circle":
            radius = math.dist(points[0], points[1])
            return shapes.build_ellipse(*points[0], radius, radius)
        case "mask":
            x, y = map(int, points[0])
            return shapes.from_geometry(polygonize_mask(_decode_mask(item["mask"]), x, y))
    return None


def _decode_mask(encoded: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded))) as mask:
            return np.asarray(mask.convert("L")) > 0
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("its mask is not a readable base64 PNG") from error
