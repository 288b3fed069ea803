"""Writers of detections in pixels: CSV and COCO results."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.fields import WKT_FIELD
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.raw_annotations import ReadOptions, format_quoted_list
from fsodkit.formats.readers import coco
from fsodkit.formats.spreadsheet import escape_formula
from fsodkit.formats.writers.attributes import build_source_fields, measure_instances
from fsodkit.scenes.georeference import Georeference
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.boxes import convert_to_xywh
from fsodkit.structures.dataset import Dataset, normalize_class_name
from fsodkit.structures.shapes import build_geometries, list_coco_rings

CSV_COLUMNS = ("image", "label", "score", "xmin_px", "ymin_px", "xmax_px", "ymax_px")
_VISIBLE_KEYPOINT = 2


class CocoIds(NamedTuple):
    """The ids that a COCO file gives to images, by their local path, and to classes, by name."""

    images: Mapping[str, int | str]
    classes: Mapping[str, int | str]


def read_coco_ids(path: Path, dataset: Dataset) -> CocoIds:
    """Return the ids that the COCO file `path` gives to the images and classes of `dataset`."""
    raw = coco.read_annotations(
        discover_layout((), path, "coco").files, ReadOptions(with_polygons=False, with_annotations=False)
    )
    paths = [image.path for image in dataset.images]
    entry_indices = ImageMatcher([entry.name for entry in raw.images]).match_all(paths, path)
    images = {}
    for name, index in zip(paths, entry_indices, strict=True):
        if index >= 0 and (coco_id := raw.images[index].coco_id) is not None:
            images[name] = coco_id
    category_ids = {normalize_class_name(name): id for id, name in raw.category_ids.items()}
    classes = {
        name: category_ids[normalize_class_name(name)]
        for name in dataset.classes
        if normalize_class_name(name) in category_ids
    }
    missing = [name for name in dataset.classes if name not in classes]
    missing += [name for name in paths if name not in images]
    if missing:
        raise InputError(
            f"{path} has no id for {format_quoted_list(missing, 3)}. "
            f"Give --coco-ids the file that lists them."
        )
    return CocoIds(images, classes)


def write_csv(
    path: Path,
    detections: Dataset,
    with_source: bool = False,
    geometry: Geometry = "box",
    georeferences: Sequence[Georeference | None] = (),
) -> None:
    """Write a row for each detection, in pixels.

    Args:
        with_source: Append the `source` column.
        geometry: Unless it is `box`, the shape is appended as `wkt_px`.
        georeferences: That of each image. If any has a CRS, the ground measurements are appended.
    """
    images = [escape_formula(image.path) for image in detections.images]
    classes = [escape_formula(name) for name in detections.classes]
    instances = detections.instances
    columns = [
        [images[image] for image in instances.image_indices],
        [classes[label] for label in instances.labels],
        instances.scores.tolist(),
        *instances.boxes.round(2).T.tolist(),
    ]
    fields = build_source_fields(instances, geometry, with_source)
    if geometry != "box":
        fields[WKT_FIELD] = shapely.to_wkt(build_geometries(instances, geometry), rounding_precision=3)
    for name, values in measure_instances(instances, georeferences, geometry).items():
        fields[name] = np.where(np.isnan(values), None, values)  # type: ignore[call-overload]
    columns += [values.tolist() for values in fields.values()]
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*CSV_COLUMNS, *fields])
        writer.writerows(zip(*columns, strict=True))


def write_coco_results(
    path: Path,
    detections: Dataset,
    ids: CocoIds | None = None,
    with_source: bool = False,
    geometry: Geometry = "box",
) -> None:
    """Write `detections` as a COCO results list, with (x, y, width, height) boxes in pixels.

    Without `ids`, an image's id is its name, and a class's id is its 1-based index in the model's classes.
    `file_name` is the image's path, which is unique. `with_source` adds the `source` key.
    An oriented box or a polygon is a `segmentation`, and a point is one keypoint.
    """
    ids = ids or CocoIds(
        images={image.path: image.id for image in detections.images},
        classes={name: category_id for category_id, name in enumerate(detections.classes, 1)},
    )
    instances = detections.instances
    xywh = convert_to_xywh(instances.boxes).round(2)
    rows = zip(
        *(column.tolist() for column in (instances.image_indices, instances.labels, instances.scores, xywh)),
        strict=True,
    )
    results: list[dict[str, Any]] = [
        {
            "image_id": ids.images[detections.images[image].path],
            "file_name": detections.images[image].path,
            "category_id": ids.classes[detections.classes[label]],
            "category_name": detections.classes[label],
            "bbox": box,
            "score": score,
        }
        for image, label, score, box in rows
    ]
    fields: dict[str, Any] = build_source_fields(instances, geometry, with_source)
    if geometry == "point":
        points = shapely.get_coordinates(build_geometries(instances, geometry))
        fields["keypoints"] = [[x, y, _VISIBLE_KEYPOINT] for x, y in points.round(3).tolist()]
    elif geometry != "box":
        rings = map(list_coco_rings, build_geometries(instances, geometry))
        fields["segmentation"] = [[ring.round(3).ravel().tolist() for ring in parts] for parts in rings]
    for name, values in fields.items():
        for result, value in zip(results, values, strict=True):
            result[name] = value
    path.write_text(json.dumps(results) + "\n", encoding="utf-8")
