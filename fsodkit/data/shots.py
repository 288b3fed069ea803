"""The K shots of each class: drawing them, and listing them."""

import csv
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from fsodkit.errors import InputError
from fsodkit.formats.shot_lists import read_shot_list
from fsodkit.formats.spreadsheet import escape_formula
from fsodkit.structures.boxes import Ints
from fsodkit.structures.dataset import Dataset, normalize_class_name

_MAX_SHOT_COUNT = 300
"""Of a class, with `shots=all`. The other objects are still labels wherever a sample holds them."""


def draw_shots(train: Dataset, class_name: str, shot_count: int | Literal["all"], seed: int) -> Ints:
    """Return the ids of `shot_count` whole objects of a class. A base class that has fewer gives them all.

    Each class is shuffled on its own, so the 3 shots are among the 10 and no class affects another.
    """
    instances = train.instances
    is_usable = (
        (instances.labels == train.classes.index(class_name)) & ~instances.ignore & ~instances.difficult
    )
    ids = np.sort(instances.ids[is_usable])
    if shot_count == "all":
        shot_count = int(np.clip(len(ids), 1, _MAX_SHOT_COUNT))
    if len(ids) < shot_count and class_name in train.novel:
        raise InputError(
            f"The training scenes hold {len(ids)} usable objects of '{class_name}', "
            f"fewer than the {shot_count} "
            "shots requested. Lower --shots, or label more."
        )
    class_seed = zlib.crc32(normalize_class_name(class_name).replace("-", "").encode())
    return np.random.default_rng([seed, class_seed]).permutation(ids)[:shot_count]


def select_shots(
    train: Dataset,
    classes: Sequence[str],
    shot_count: int | Literal["all"],
    seed: int,
    shot_list: Path | None,
) -> tuple[Ints, list[str]]:
    """Take the shots of `classes` from `shot_list`, and draw those of the base classes that it lacks.

    Returns:
        The shots' ids, and a message for each class of which the list does not hold `shot_count`.
    """
    listed_ids: Ints = np.empty(0, np.int64)
    messages: list[str] = []
    if shot_list and shot_count != "all":
        listed_ids, messages = read_shot_list(shot_list, train, shot_count, classes, seed)
    listed_labels = train.instances.labels[np.isin(train.instances.ids, listed_ids)]
    listed_classes = {train.classes[label] for label in listed_labels.tolist()}
    if shot_list and (missing := [name for name in train.novel if name not in listed_classes]):
        raise InputError(f"{shot_list} names no training object of {', '.join(missing)}. Add some to it.")
    drawn_ids = [draw_shots(train, name, shot_count, seed) for name in classes if name not in listed_classes]
    return np.concatenate([listed_ids, *drawn_ids]), messages


def write_shot_list(path: Path, train: Dataset, ids: Ints) -> None:
    """Write the exact boxes of the objects `ids` as a CSV that `--shot-list` reads."""
    shots = train.instances[np.isin(train.instances.ids, ids)]
    rows = zip(shots.image_indices.tolist(), shots.labels.tolist(), shots.boxes.tolist(), strict=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "xmin_px", "ymin_px", "xmax_px", "ymax_px"])
        for image_index, label, box in rows:
            writer.writerow(
                [escape_formula(train.images[image_index].path), escape_formula(train.classes[label]), *box]
            )
