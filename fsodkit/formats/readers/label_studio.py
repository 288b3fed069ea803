"""Label Studio's JSON, JSON-MIN and CSV exports: tasks, with regions in percent of the image's size."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import affinity

from fsodkit.errors import InputError
from fsodkit.formats.fields import format_class_name
from fsodkit.formats.image_matching import split_path
from fsodkit.formats.raw_annotations import DEFAULT_CLASS, RawDataset, RawImage, ReadOptions, parse_finite
from fsodkit.formats.readers import shapes
from fsodkit.formats.readers.documents import parse_json, report_malformed
from fsodkit.formats.readers.label_studio_csv import parse_label_studio_csv
from fsodkit.formats.readers.segmentation import MAX_MASK_PX, polygonize_mask
from fsodkit.scenes.files import is_image

_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle")

type _Record = dict[str, Any]


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read Label Studio exports. Coordinates are normalized to the image's size."""
    raw = RawDataset("region", is_normalized=True)
    for file in files:
        parse = parse_label_studio_csv if file.suffix.lower() == ".csv" else parse_json
        with report_malformed(file, "top level"):
            tasks = _normalize_tasks(parse(file))
        has_annotations = any(task["annotations"] for task in tasks)
        for task in tasks:
            with report_malformed(file, f"task {task['id']}"):
                # A file with no annotation at all is a model's output.
                candidates = task["annotations"] if has_annotations else task.get("predictions")
                if candidates:
                    _read_task(raw, task, _select_annotation(raw, candidates, task, file), file)
                elif task.get("predictions"):
                    location = f"{file.name}, task {task['id']}"
                    raw.warnings.add("tasks ignored for having only predictions", 1, [location])
    if not options.image_paths and not all(raw.images[label.image_index].width for label in raw.annotations):
        raise InputError(f"{files[0]} gives regions in percent, with no original_width. Give the images too.")
    return raw


def _normalize_tasks(document: Any) -> list[_Record]:
    """Return tasks in the full JSON form, less cancelled annotations. JSON-MIN has a row per annotation."""
    tasks: dict[Any, _Record] = {}
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        task_id = row.get("id", number)
        if isinstance(row.get("data"), dict):
            annotations = row.get("annotations") or row.get("completions") or ()
            active = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
            tasks[number] = row | {"id": task_id, "annotations": active}
            continue
        task = tasks.setdefault(task_id, {"id": task_id, "data": row, "annotations": []})
        values = [value for field in row.values() if isinstance(field, list) for value in field]
        results = [{"value": value} for value in values if isinstance(value, dict)]
        if results or row.get("annotation_id"):
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _select_annotation(raw: RawDataset, annotations: list[_Record], task: _Record, file: Path) -> _Record:
    """Return the annotation marked as ground truth, else the latest. Each covers the whole image."""
    reason = "annotations ignored in favour of their task's ground truth or latest annotation"
    raw.warnings.add(reason, len(annotations) - 1, [f"{file.name}, task {task['id']}"])
    return max(
        reversed(annotations), key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or "")
    )


def _get_image_name(task: _Record) -> str:
    data = task["data"]
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    # Local storage is served as `/data/local-files/?d=PATH`, relative to the server's document root.
    names = ["/" + unquote(text.partition("?d=")[2]) if "?d=" in text else text for text in texts]
    name = next((name for name in names if is_image(Path(split_path(name)[-1]))), data.get("image"))
    if not isinstance(name, str):
        raise ValueError("its data names no image file")
    return name


def _merge_results(results: list[_Record]) -> list[_Record]:
    """Return one flat record per region. A shape and its separate labels are results with one geometry."""
    regions: dict[str, _Record] = {}
    for result in results:
        record = result | result.get("value", {})
        key = json.dumps([record.get(key) for key in ("id", *_GEOMETRY_KEYS)])
        if _get_class_names(record) and _get_class_names(regions.get(key, {})):
            key += str(len(regions))
        regions[key] = record | regions.get(key, {})
    return list(regions.values())


def _get_class_names(region: _Record) -> list[str]:
    values = (value for key, value in region.items() if key.endswith("labels") and isinstance(value, list))
    return [format_class_name(name) for value in values for name in value if format_class_name(name)]


def _read_task(raw: RawDataset, task: _Record, annotation: _Record, file: Path) -> None:
    regions = _merge_results(annotation["result"])
    region_with_size = next((region for region in regions if region.get("original_width")), {})
    width = parse_finite(region_with_size.get("original_width", 0))
    height = parse_finite(region_with_size.get("original_height", 0))
    image = raw.add_image(RawImage(_get_image_name(task), file, width, height))
    for number, region in enumerate(regions, 1):
        region_id = f"{number} of task {task['id']}"
        location = f"{file.name}, region {region_id}"
        if region.get("item_index"):
            raise ValueError("it has several images. Export one image per task")
        if not (width and height) and (region.get("rotation") or "rle" in region):
            raise ValueError("a rotated region or a mask needs original_width and original_height")
        shape = _parse_shape(region, width or 100, height or 100)
        if shape is None:
            shapes.note_unsupported_shape(raw, region.get("type", "keypoint or choice"), location)
            continue
        names = (
            _get_class_names(region)
            or [*map(format_class_name, region.get("choices", ()))]
            or [DEFAULT_CLASS]
        )
        if len(names) > 1:
            raw.warnings.add("regions with several labels, given their first", 1, [location])
        score = 1 if region.get("score") is None else parse_finite(region["score"])
        normalized = _normalize_shape(shape, width or 100, height or 100)
        raw.annotations.append(normalized.to_annotation(image, names[0], region_id, score=score))


def _parse_shape(region: _Record, width: float, height: float) -> shapes.Shape | None:
    """Return the region's shape in pixels, or None for a type that has no area."""

    def get_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return parse_finite(region[x_key]) * width / 100, parse_finite(region[y_key]) * height / 100

    rotation_deg = parse_finite(region.get("rotation") or 0)
    if "points" in region:
        return shapes.build_polygon(np.array(region["points"], float) * (width / 100, height / 100))
    if "rle" in region:
        return shapes.from_geometry(
            polygonize_mask(_decode_brush(region["rle"], int(width), int(height)), 0, 0)
        )
    if "radiusX" in region:
        return shapes.build_ellipse(*get_pixels("x", "y"), *get_pixels("radiusX", "radiusY"), rotation_deg)
    if "height" not in region:
        return None
    x, y = get_pixels("x", "y")
    box_width, box_height = get_pixels("width", "height")
    box = x, y, x + box_width, y + box_height
    if not rotation_deg:
        return shapes.Shape(box)
    # A rectangle rotates about its first corner, not its centre.
    return shapes.from_geometry(affinity.rotate(shapely.box(*box), rotation_deg, origin=(x, y)))


def _normalize_shape(shape: shapes.Shape, width: float, height: float) -> shapes.Shape:
    """Return `shape` in fractions of the image's size."""
    polygon = shape.polygon and affinity.scale(shape.polygon, 1 / width, 1 / height, origin=(0, 0))
    return shapes.Shape(np.divide(shape.box, (width, height) * 2).tolist(), polygon)


def _decode_brush(encoded: list[int], width: int, height: int) -> NDArray[np.bool_]:
    """Return the (height, width) mask of a brush region: a bit stream of runs of RGBA values."""
    bits = "".join(f"{byte:08b}" for byte in encoded)
    offset = 0

    def read_bits(count: int) -> int:
        nonlocal offset
        offset += count
        if offset > len(bits):
            raise ValueError("a brush mask's rle is truncated")
        return int(bits[offset - count : offset], 2)

    value_count = read_bits(32)
    if value_count != 4 * width * height or value_count > 4 * MAX_MASK_PX:
        raise ValueError(f"a brush mask's rle does not fit {width} × {height} px")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    values = np.zeros(value_count, bool)
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        run = [read_bits(value_bits) for _ in range(1 if is_repeated else length)]
        values[start : start + length] = run
        start += length
    return values.reshape(height, width, 4)[..., 3]
