"""A model's `shots/` directory: a PNG crop for each shot, and `shots.json` with the labels in each crop.

Each extra band of a crop is a grey PNG beside it.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.structures.channels import merge_channels, split_channels
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.sample import Pixels

SHOT_INDEX = "shots/shots.json"
_COLUMNS = {"id": "ids", "label": "labels", "crowd": "ignore", "box_px": "boxes"}
"""The column of `Instances` behind each stored key."""


class StoredShot(NamedTuple):
    """A crop in model pixels, its labels, and the id of the one among them that is the shot."""

    pixels: Pixels
    instances: Instances
    id: int


def write_shots(model_directory: Path, shots: Iterable[StoredShot]) -> None:
    """Write `shots` into the directory of a model that is being built."""
    (model_directory / "shots").mkdir()
    entries = []
    for index, shot in enumerate(shots):
        names = _list_file_names(index, shot.pixels.shape[2])
        for name, image in zip(names, split_channels(shot.pixels), strict=True):
            image.save(model_directory / name, compress_level=1)
        columns = {key: getattr(shot.instances, name).tolist() for key, name in _COLUMNS.items()}
        if shot.instances.polygons:
            columns["segmentation"] = shot.instances.polygons.to_coco()
        entries.append({"id": shot.id, "boxes": columns})
    (model_directory / SHOT_INDEX).write_text(json.dumps(entries), encoding="utf-8")


def read_shots(model: Artifact) -> list[StoredShot]:
    """Return the shots of the fine-tuned `model`."""
    shots = []
    channel_count = read_card(model).channel_count
    with report_corruption(model.path / "shots", "directory of shots", Image.DecompressionBombError):
        for index, entry in enumerate(json.loads(model.file(SHOT_INDEX).read_bytes())):
            images: list[Image.Image] = []
            for name in _list_file_names(index, channel_count):
                with Image.open(model.file(name), formats=["PNG"]) as image:
                    images.append(image.convert("L" if images else "RGB"))
            columns = {name: entry["boxes"][key] for key, name in _COLUMNS.items()}
            instances = Instances.from_boxes(**columns)
            if "segmentation" in entry["boxes"]:
                polygons = Polygons.from_coco(entry["boxes"]["segmentation"])
                if len(polygons) != len(instances):
                    raise ValueError(f"shot {index} has {len(polygons)} polygons for {len(instances)} boxes")
                instances = replace(instances, polygons=polygons)
            shots.append(StoredShot(merge_channels(images), instances, entry["id"]))
    return shots


def _list_file_names(index: int, channel_count: int) -> list[str]:
    extra_names = [f"shots/{index}-channel{channel}.png" for channel in range(4, channel_count + 1)]
    return [f"shots/{index}.png", *extra_names]
