"""Detections as DOTA or YOLO-OBB text: a file for each image, and a line of four corners for each object."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely

from fsodkit.errors import InputError
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapes import build_geometries

TEXT_FORMATS = ("dota", "yolo-obb")
_CLASSES_FILE = "classes.txt"


def list_text_paths(output: Path, images: Sequence[Image], text_format: str) -> list[Path]:
    """Return the file of each of `images`, then YOLO's class names. `output` is a directory or a file."""
    if output.suffix.lower() != ".txt":
        paths = [output / f"{image.id}.txt" for image in images]
    elif len(images) == 1:
        paths = [output]
    else:
        raise InputError(
            f"{output}: {text_format} text has a file for each of the {len(images):,} images. "
            f"Give -o a directory, with --output-format {text_format}."
        )
    if text_format == "dota":
        return paths
    if any(path.name.lower() == _CLASSES_FILE for path in paths):
        raise InputError(f"{output}: {_CLASSES_FILE} holds the class names, so no image may have that name.")
    return [*paths, paths[0].with_name(_CLASSES_FILE)]


def format_texts(detections: Dataset, text_format: str, geometry: Geometry) -> Iterator[str]:
    """Yield the content of each of `list_text_paths`. A polygon is written as its minimum rectangle."""
    per_image = detections.instances.split_by_image(len(detections.images))
    for image, instances in zip(detections.images, per_image, strict=True):
        shapes = shapely.orient_polygons(
            build_geometries(instances, "box" if geometry == "box" else "oriented")
        )
        corners = shapely.get_coordinates(shapes).reshape(-1, 5, 2)[:, :4]  # clockwise in the image
        if text_format == "dota":
            yield _format_dota(instances, corners, detections.classes)
        else:
            yield _format_yolo(instances, (corners / (image.width, image.height)).clip(0, 1))
    if text_format != "dota":
        yield "".join(f"{' '.join(name.split())}\n" for name in detections.classes)


def _format_dota(instances: Instances, corners_px: np.ndarray, classes: Sequence[str]) -> str:
    names = ["-".join(name.split()) for name in classes]
    rows = zip(corners_px.reshape(-1, 8), instances.labels, strict=True)
    return "".join(f"{' '.join(f'{value:.2f}' for value in row)} {names[label]} 0\n" for row, label in rows)


def _format_yolo(instances: Instances, normalized_corners: np.ndarray) -> str:
    rows = zip(instances.labels, normalized_corners.reshape(-1, 8), instances.scores, strict=True)
    return "".join(
        f"{label} {' '.join(f'{value:.7f}' for value in row)} {score:.6f}\n" for label, row, score in rows
    )
