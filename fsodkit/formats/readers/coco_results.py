"""A COCO results list: detections alone, with no list of images or categories."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

from fsodkit.formats.fields import format_class_name, select_class_field
from fsodkit.formats.raw_annotations import DEFAULT_CLASS

_FILE_NAME_KEYS = ("file_name", "filename", "image_path", "image_name", "image")
_NOT_CLASS_KEYS = frozenset({*_FILE_NAME_KEYS, "image_id", "bbox", "rbbox", "segmentation", "category_id"})


def build_document(results: list[Any], file: Path, label_field: str | None) -> dict[str, Any]:
    """Return a COCO document with `results` as its annotations, whose ids are rewritten in place.

    A malformed row is left as it is, to be reported with its index when the annotations are read.
    """
    rows = [row for row in results if isinstance(row, dict)]
    categories = _build_categories(rows, file, label_field)
    return {"images": _build_images(rows), "categories": categories, "annotations": results}


def _is_id(value: Any) -> bool:
    return isinstance(value, (int, str)) or (isinstance(value, float) and value.is_integer())


def _build_images(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A file name identifies an image in preference to `image_id`, unless several ids share it."""
    rows = [row for row in rows if "image_id" not in row or _is_id(row["image_id"])]
    used_keys = set[str]().union(*rows)
    name_keys = [
        key
        for key in _FILE_NAME_KEYS
        if key in used_keys and any(isinstance(row.get(key), str) for row in rows)
    ]
    keys = [
        (
            format_class_name(row.get("image_id")),
            format_class_name(row.get(name_keys[0])) if name_keys else "",
        )
        for row in rows
    ]
    id_counts = Counter(id for id, _ in set(keys))
    name_counts = Counter(name for _, name in set(keys))
    images: dict[tuple[str, str], dict[str, Any]] = {}
    for row, (id, name) in zip(rows, keys, strict=True):
        if not id and not name:
            continue
        if (id, name) not in images:
            unique_id = row["image_id"] if id and (id_counts[id] == 1 or not name) else f"{id} {name}"
            images[id, name] = {"id": unique_id, "file_name": name if name_counts[name] == 1 else ""}
        row["image_id"] = images[id, name]["id"]
    return list(images.values())


def _build_categories(
    rows: list[dict[str, Any]], file: Path, label_field: str | None
) -> list[dict[str, Any]]:
    """A class name identifies a class in preference to `category_id`."""
    keys = [key for key in dict.fromkeys(chain.from_iterable(rows)) if key not in _NOT_CLASS_KEYS]
    has_ids = any("category_id" in row for row in rows)
    columns = {key: [row.get(key) for row in rows] for key in keys}
    if has_ids:
        columns = {key: values for key, values in columns.items() if _is_name_of_id(key, values, rows)}
        field = "category_name" if "category_name" in keys else next(iter(columns), None)
    else:
        field = select_class_field(columns, label_field, file) if rows else None
    names: dict[Any, str] = {}
    for row in rows:
        name = format_class_name(row.get(field)) if field else ""
        if not has_ids and (name or not field):
            row["category_id"] = name or DEFAULT_CLASS
        if _is_id(row.get("category_id")):
            names[row["category_id"]] = name or names.get(row["category_id"], "")
    return [{"id": id, "name": name or id} for id, name in names.items()]


def _is_name_of_id(key: str, values: list[Any], rows: list[dict[str, Any]]) -> bool:
    """Whether the field `key` has a class field's usual name, and one text value for each `category_id`."""
    is_class_key = re.search("label|class|cls|category|^name$", key.lower())
    if not is_class_key or not any(isinstance(value, str) for value in values):
        return False
    pairs = {
        (format_class_name(row.get("category_id")), value)
        for row, value in zip(rows, map(format_class_name, values), strict=True)
        if value
    }
    return len(pairs) == len(dict(pairs))
