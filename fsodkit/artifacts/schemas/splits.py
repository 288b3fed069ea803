"""The files of a `splits` artifact: scenes and classes as JSON, objects as columns, outlines as WKB."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from fsodkit.artifacts.schemas.common import decode_images, encode_images, report_corruption
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely


def write_splits(directory: Path, dataset: Dataset) -> None:
    index = {"classes": dataset.classes, "novel": dataset.novel, "images": encode_images(dataset.images)}
    (directory / "splits.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    with (directory / "outlines.wkb").open("wb") as file:
        geometries = convert_to_shapely(dataset.instances)
        sizes = [0 if geometry is None else file.write(geometry.wkb) for geometry in geometries]
    columns: dict[str, NDArray[Any]] = {
        "outline_bytes": np.array(sizes, np.int64),
        "box_px": dataset.instances.boxes,
        "image": dataset.instances.image_indices,
        "label": dataset.instances.labels,
        "score": dataset.instances.scores,
        "id": dataset.instances.ids,
        "difficult": dataset.instances.difficult,
        "crowd": dataset.instances.ignore,
        "area_px": dataset.instances.areas,
    }
    np.savez(directory / "objects.npz", allow_pickle=False, **columns)


def read_splits(directory: Path, with_polygons: bool = False) -> Dataset:
    """Every scene with its subset, and every object. Outlines are left out unless asked for."""
    with report_corruption(directory, "splits artifact"):
        index = json.loads((directory / "splits.json").read_text(encoding="utf-8"))
        with np.load(directory / "objects.npz", allow_pickle=False) as saved:
            instances = Instances.from_boxes(
                saved["box_px"],
                image_indices=saved["image"],
                labels=saved["label"],
                scores=saved["score"],
                ids=saved["id"],
                difficult=saved["difficult"],
                ignore=saved["crowd"],
                areas=saved["area_px"],
            )
            if with_polygons:
                geometries = _read_geometries(directory / "outlines.wkb", saved["outline_bytes"])
                instances = replace(instances, polygons=convert_from_shapely(geometries))
        images = decode_images(index["images"])
        return Dataset(images, tuple(index["classes"]), instances, tuple(index["novel"]))


def _read_geometries(path: Path, sizes: NDArray[np.int64]) -> NDArray[np.object_]:
    with path.open("rb") as file:
        encoded = np.array([file.read(size) or None for size in sizes], object)
    try:
        return shapely.from_wkb(encoded)
    except shapely.errors.ShapelyError as error:
        raise ValueError(error) from error
