"""A `tiles` artifact's `annotations.json`: COCO, with each tile's scene and offset and each object's id."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.artifacts.schemas.common import report_corruption, validate_file_name
from fsodkit.structures.boxes import convert_from_xywh, convert_to_xywh
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons

ANNOTATIONS_FILE = "annotations.json"
IMAGES_DIRECTORY = "images"

_DECIMALS = 6
_CHUNK_SIZE = 10_000
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\x89PNG\r\n\x1a\n\0", b"\xff\xd8\xff\xe0\0")
_RASTER_SIDECARS = (".aux", ".msk", ".ovr")


def read_tiles(directory: Path, with_polygons: bool = False) -> Dataset:
    """Read the tiles in `directory` and their labels. An object's fragments share its id."""
    directory = Path(directory).absolute()
    with report_corruption(directory, "tiles artifact"):
        coco = json.loads(
            (directory / ANNOTATIONS_FILE).read_text(encoding="utf-8"),
            object_hook=None if with_polygons else _drop_segmentation,
        )
        _check_image_signatures(
            directory / IMAGES_DIRECTORY, [validate_file_name(entry["file_name"]) for entry in coco["images"]]
        )
        return _decode_dataset(directory, coco)


def read_training_scenes(directory: Path) -> list[Image]:
    """Return the scenes that the training tiles in `directory` were cut from."""
    with report_corruption(directory, "tiles artifact"):
        coco = json.loads((directory / ANNOTATIONS_FILE).read_bytes(), object_hook=_drop_segmentation)
        scene_ids = {tile["scene"] for tile in coco["images"] if tile["subset"] == "train"}
        return [
            Image(scene["id"], scene["path"], scene["width"], scene["height"])
            for scene in coco["scenes"]
            if scene["id"] in scene_ids
        ]


def _check_image_signatures(directory: Path, names: list[str]) -> None:
    """GDAL detects formats by content, and some, such as VRT, refer to other files."""
    sidecars = [path.name for path in directory.iterdir() if path.suffix.lower() in _RASTER_SIDECARS]
    for name in (*names, *sidecars):
        with (directory / name).open("rb", buffering=0) as file:
            if not file.read(16).startswith(_SIGNATURES):
                raise ValueError(f"{IMAGES_DIRECTORY}/{name} is not a TIFF, PNG or JPEG file")


def _decode_dataset(directory: Path, coco: dict[str, Any]) -> Dataset:
    images = tuple(
        Image(
            id=Path(entry["file_name"]).stem,
            path=str(directory / IMAGES_DIRECTORY / entry["file_name"]),
            width=entry["width"],
            height=entry["height"],
            subset=entry["subset"],
            scene=entry["scene"],
            x=entry["x"],
            y=entry["y"],
        )
        for entry in coco["images"]
    )

    def read_column(key: str) -> Any:
        return np.array([row[key] for row in coco["annotations"]])

    box = read_column("bbox").reshape(-1, 4)
    segmentations = [row.get("segmentation", ()) for row in coco["annotations"]]
    instances = Instances.from_boxes(
        convert_from_xywh(box).round(_DECIMALS),
        Polygons.from_coco(segmentations) if any(segmentations) else None,
        image_indices=read_column("image_id") - 1,
        labels=read_column("category_id") - 1,
        ids=read_column("object_id"),
        difficult=read_column("difficult"),
        ignore=read_column("iscrowd"),
        areas=read_column("area"),
    )
    classes = tuple(category["name"] for category in coco["categories"])
    return Dataset(images, classes, instances, tuple(coco["novel"]))


def write_annotations(directory: Path, tiles: Dataset, scenes: list[dict[str, Any]]) -> None:
    """Write `annotations.json` for `tiles` in `directory`,
    in chunks. `scenes` describes the source scenes."""
    header = {
        "info": {"description": "Tiles cut by fsodkit"},
        "licenses": [],
        "categories": [{"id": i, "name": name} for i, name in enumerate(tiles.classes, 1)],
        "novel": tiles.novel,
        "scenes": scenes,
        "images": [
            {
                "id": i,
                "file_name": Path(tile.path).name,
                "width": tile.width,
                "height": tile.height,
                "scene": tile.scene,
                "x": tile.x,
                "y": tile.y,
                "subset": tile.subset,
            }
            for i, tile in enumerate(tiles.images, 1)
        ],
    }
    with (directory / ANNOTATIONS_FILE).open("w", encoding="utf-8") as file:
        file.write(json.dumps(header)[:-1] + ', "annotations": [')
        for start in range(0, len(tiles.instances), _CHUNK_SIZE):
            rows = list(_encode_annotations(tiles.instances[start : start + _CHUNK_SIZE], start + 1))
            file.write(("," if start else "") + json.dumps(rows, separators=(",", ":"))[1:-1])
        file.write("]}\n")


def _encode_annotations(instances: Instances, first_id: int) -> Iterator[dict[str, Any]]:
    corners = instances.boxes.round(_DECIMALS)
    columns = {
        "id": np.arange(len(instances)) + first_id,
        "image_id": instances.image_indices + 1,
        "category_id": instances.labels + 1,
        "bbox": convert_to_xywh(corners).round(_DECIMALS),
        "area": instances.areas.round(_DECIMALS),
        "iscrowd": instances.ignore.astype(int),
        "difficult": instances.difficult.astype(int),
        "object_id": instances.ids,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    polygons = instances.polygons or Polygons.create_empty(len(instances))
    for row, rings in zip(rows, polygons.to_coco(), strict=True):
        yield dict(zip(columns, row, strict=True)) | ({"segmentation": rings} if rings else {})


def _drop_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry
