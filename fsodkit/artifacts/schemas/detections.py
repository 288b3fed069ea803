"""Detections as fsodkit keeps them: every score, at full precision, in one `.npz` file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsodkit.artifacts.schemas.common import decode_images, encode_images, report_corruption
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.polygons import Polygons

DETECTIONS_FILE = "detections.npz"
PROPOSALS_FILE = "proposals.npz"
STREAM_FILE = "stream.npz"
"""In a model that `ttl --mode stream` made: its detections in each image before learning from it."""


def write_detections(path: Path, dataset: Dataset) -> None:
    header = {
        "images": encode_images(dataset.images),
        "classes": dataset.classes,
        "novel": dataset.novel,
    }
    columns: dict[str, NDArray[Any]] = {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "box_px": dataset.instances.boxes,
        "image": dataset.instances.image_indices,
        "label": dataset.instances.labels,
        "score": dataset.instances.scores,
    }
    is_example = dataset.instances.origin == Origin.EXAMPLE
    if is_example.any():
        columns["example"] = is_example
    columns |= encode_polygons(dataset.instances)
    with path.open("wb") as file:  # NumPy would append .npz to another name
        np.savez(file, allow_pickle=False, **columns)


def read_detections(path: Path) -> Dataset:
    with report_corruption(path, "file of detections"), np.load(path, allow_pickle=False) as file:
        header = json.loads(file["header"].tobytes())
        instances = Instances.from_boxes(
            file["box_px"],
            image_indices=file["image"],
            labels=file["label"],
            scores=file["score"],
            origin=np.where(file.get("example", False), Origin.EXAMPLE, Origin.DETECTION),
            **decode_polygons(file),
        )
        images = decode_images(header["images"])
        return Dataset(images, tuple(header["classes"]), instances, tuple(header["novel"]))


def encode_polygons(instances: Instances) -> dict[str, NDArray[Any]]:
    """Return the arrays that store the polygons of `instances` and their sources; none if it has none."""
    polygons = instances.polygons
    if polygons is None:
        return {}
    return {
        "vertex_px": polygons.vertices,
        "vertex_count": polygons.vertex_counts,
        "hole": polygons.is_hole,
        "ring_count": polygons.ring_counts,
        "geometry_source": instances.shape_sources,
    }


def decode_polygons(file: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Invert `encode_polygons`, as keyword arguments of `Instances.from_boxes`."""
    if "vertex_px" not in file:
        return {}
    polygons = Polygons(file["vertex_px"], file["vertex_count"], file["hole"], file["ring_count"])
    sources = file["geometry_source"]
    is_consistent = (
        polygons.vertices.shape == (polygons.vertex_counts.sum(), 2)
        and polygons.vertex_counts.shape == polygons.is_hole.shape == (polygons.ring_counts.sum(),)
        and polygons.ring_counts.shape == sources.shape
    )
    if not is_consistent or (polygons.vertex_counts < 3).any() or (sources >= len(ShapeSource)).any():
        raise ValueError("its polygon arrays are inconsistent")
    return {"polygons": polygons, "shape_sources": sources}


def write_proposals(path: Path, proposals_px: Sequence[NDArray[np.float32]]) -> None:
    """The first stage's boxes, an array an image."""
    np.savez(path, box_px=np.concatenate(proposals_px), ends=np.cumsum([len(p) for p in proposals_px]))


def read_proposals(path: Path) -> list[NDArray[np.float32]]:
    with report_corruption(path, "file of proposals"), np.load(path, allow_pickle=False) as file:
        return np.split(file["box_px"], file["ends"][:-1])
