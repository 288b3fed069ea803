"""COCO JSON, iSAID's included, and COCO results lists."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress, count
from pathlib import Path
from typing import Any

from fsodkit.errors import InputError
from fsodkit.formats.fields import SOURCE_FIELD, find_score_field, format_class_name, parse_example_flags
from fsodkit.formats.raw_annotations import RawAnnotation, RawDataset, RawImage, ReadOptions, parse_finite
from fsodkit.formats.readers import coco_boxes, coco_results, shapes
from fsodkit.formats.readers.documents import MALFORMED_ERRORS, parse_json
lazy from fsodkit.formats.readers.segmentation import decode_segmentation

_TRUE_VALUES = (1, "1", "true", "True")


def is_other_task(file: Path) -> bool:
    """Whether `file` is named like a COCO file for a task other than detection."""
    return bool(
        re.fullmatch(r"(captions|person_keypoints|image_info|stuff|panoptic)_.*\.json", file.name, re.I)
    )


def select_files(files: list[Path]) -> list[Path]:
    """Return the COCO benchmark's own files if `files` has them, without their derived subsets."""
    return [file for file in files if re.match(r"instances_(train|val)20\d\d\.", file.name)] or files


def load_document(file: Path, with_polygons: bool = False) -> Any:
    """Parse the COCO JSON `file`. Segmentations are kept, as shapely geometries, if `with_polygons` is set.

    Each is converted or dropped as soon as it is parsed: as lists it takes ten times the memory of its text.
    One that the box depends on is always kept.
    """

    def decode_object(item: dict[str, Any]) -> dict[str, Any]:
        if "segmentation" in item and (
            with_polygons or not item.get("bbox") or coco_boxes.has_rotation(_flatten_attributes(item))
        ):
            item["segmentation"] = decode_segmentation(item["segmentation"])
        elif "segmentation" in item:
            del item["segmentation"]
        return item

    return parse_json(file, lambda text: decode_object if '"segmentation"' in text else None)


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read COCO documents or COCO results lists. Coordinates are in pixels."""
    raw = RawDataset("annotation")
    for file in files:
        document = load_document(file, options.with_polygons)
        if isinstance(document, list):
            document = coco_results.build_document(document, file, options.label_field)
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            raise InputError(
                f"{file} has no 'images' list, so it is neither COCO labels nor a COCO results list. "
                "Give another file, or name its format with --label-format."
            )
        _read_document(document if options.with_annotations else document | {"annotations": ()}, file, raw)
    return raw


def _parse_id(value: Any) -> int | str:
    """Return `value` as an id: `7.0` becomes `7`. Ids are compared as strings, so both equal `"7"`."""
    if isinstance(value, (int, str)):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"an id must be a whole number or text, not {value!r:.40}")


def _read_document(document: dict[str, Any], file: Path, raw: RawDataset) -> None:
    classes: dict[str, str] = {}
    declared: dict[str, str] = {}
    images: dict[str, int] = {}
    bbox_angles: dict[int, float] = {}
    field_angles: dict[int, float] = {}
    first_row = len(raw.annotations)
    section = "categories"
    index = 0
    try:
        for index, category in enumerate(document.get("categories") or ()):  # noqa: B007
            id = _parse_id(category["id"])
            name = format_class_name(category["name"])
            if not name:
                raise ValueError("its name is blank")
            if classes.setdefault(str(id), name) != name:
                raise ValueError(f"two categories have the id {category['id']!r}")
            if not _is_placeholder(category, document):
                raw.category_ids.setdefault(id, name)
                declared[str(id)] = name
        raw.classes += [declared[key] for key in sorted(declared, key=lambda key: (len(key), key))]
        section = "images"
        index = 0
        for index, image in enumerate(document["images"]):  # noqa: B007
            id = _parse_id(image["id"])
            key = str(id)
            size = parse_finite(image.get("width") or 0), parse_finite(image.get("height") or 0)
            entry = RawImage(
                str(image.get("file_name") or key), file, *size, id, scene=str(image.get("scene") or "")
            )
            if key not in images:
                images[key] = raw.add_image(entry)
            elif raw.images[images[key]] != entry:
                raise ValueError(f"two images have the id {image['id']!r}")
        section = "annotations"
        index = 0
        get_image_index = cache(lambda id: images.get(str(_parse_id(id))))
        get_class_name = cache(lambda id: classes.get(str(_parse_id(id))))
        annotations = [*map(_flatten_attributes, document["annotations"])]
        score_key = _find_score_key(annotations)
        for index, annotation in enumerate(annotations):
            label, angle = _parse_annotation(
                annotation, index, get_image_index, get_class_name, score_key, raw
            )
            if angle is not None:
                is_in_bbox = not annotation.get("rbbox") and len(annotation["bbox"]) == 5
                angles = bbox_angles if is_in_bbox else field_angles
                angles[len(raw.annotations)] = angle
            raw.annotations.append(label)
    except MALFORMED_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{file}, {section}[{index}]: {cause}. Correct or remove that entry.") from error
    coco_boxes.apply_bbox_angles(raw, bbox_angles, file)
    shapes.apply_angles(raw, field_angles)
    if score_key and any(SOURCE_FIELD in annotation for annotation in annotations):
        sources = [annotation.get(SOURCE_FIELD) for annotation in annotations]
        example_flags = parse_example_flags(sources, [label.score for label in raw.annotations[first_row:]])
        for row in compress(count(first_row), example_flags):
            raw.annotations[row] = raw.annotations[row]._replace(is_example=True)


def _flatten_attributes(item: Any) -> Any:
    """Return the annotation with the score and rotation that CVAT and Datumaro write under `attributes`."""
    if not isinstance(item, dict) or not isinstance(attributes := item.get("attributes"), dict):
        return item
    keys = (find_score_field(attributes), "rotation", "angle", "theta")
    return item | {key: attributes[key] for key in keys if key in attributes and not item.get(key)}


def _find_score_key(annotations: list[Any]) -> str | None:
    """Return the key that contains the score. A field such as `"confidence": "high"` is not one."""
    items = [item for item in annotations if isinstance(item, dict)]
    key = find_score_field(set[str]().union(*items))
    if key is None or key == "score":
        return key
    is_numeric = any(isinstance(item.get(key), int | float) for item in items)
    return key if is_numeric else None


def _is_placeholder(category: dict[str, Any], document: dict[str, Any]) -> bool:
    """Whether this is the unused category that Roboflow adds as the parent of the real ones."""
    if category.get("supercategory") != "none":
        return False
    is_parent = any(other.get("supercategory") == category["name"] for other in document["categories"])
    used_ids = (format_class_name(item.get("category_id")) for item in document.get("annotations", ()))
    return is_parent and format_class_name(category["id"]) not in used_ids


def _parse_annotation(
    item: dict[str, Any],
    index: int,
    get_image_index: Callable[[Any], int | None],
    get_class_name: Callable[[Any], str | None],
    score_key: str | None,
    raw: RawDataset,
) -> tuple[RawAnnotation, float | None]:
    """Return the raw annotation, and its angle if it has one of undeclared unit."""
    image = get_image_index(item["image_id"])
    name = get_class_name(item["category_id"])
    if image is None:
        raise ValueError(f"image_id {item['image_id']!r} is not among the images")
    if name is None:
        raise ValueError(f"category_id {item['category_id']!r} is not among the categories")
    location = item.get("id", index)
    polygon = item.get("segmentation")
    if isinstance(polygon, ValueError):
        details = f"{raw.images[image].file.name}, annotation {location}: {polygon}"
        raw.warnings.add("outlines ignored as unreadable", 1, [details])
        polygon = None
    box: Sequence[float] | None = coco_boxes.parse_plain_box(item)
    rotation_deg = 0.0
    angle = None
    if box is None:
        (box, polygon), rotation_deg, angle = coco_boxes.parse_box(item, polygon)
    label = RawAnnotation(
        image,
        name,
        box,
        location,
        # pycocotools disregards `ignore`, as the COCO protocols disregard `difficult`.
        difficult=item.get("difficult") in _TRUE_VALUES or item.get("ignore") in _TRUE_VALUES,
        ignore=item.get("iscrowd") in _TRUE_VALUES,
        score=1 if score_key is None or item.get(score_key) is None else parse_finite(item[score_key]),
        area_px=parse_finite(item["area"]) if item.get("area") else math.nan,
        polygon=polygon,
        rotation_deg=rotation_deg,
    )
    return label, angle
