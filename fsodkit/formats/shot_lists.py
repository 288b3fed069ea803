"""Predefined K-shot samples: the published lists of images, or exact boxes in any annotation format."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.image_sets import read_image_set
from fsodkit.formats.labels import read_labels
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.scenes.files import list_input_files
from fsodkit.structures.boxes import compute_iou
from fsodkit.structures.dataset import Dataset, normalize_class_name

log = logging.getLogger(__name__)

_PUBLISHED_NAME = re.compile(r"(?:full_)?box_(?P<k>\d+)shot_(?P<name>.+)_train(?:val)?\.(?:txt|json)")
_SAME_BOX_IOU = 0.5
"""Low enough to match a small box that another tool wrote with 1-based coordinates."""


def find_shot_list_files(path: str | Path, k: int, seed: int) -> list[Path]:
    """Return the files under `path` that define the `k` shots. `seed` selects among `seed1/`, `seed2/`..."""
    files = list_input_files(path)
    shot_counts = {file: int(match["k"]) for file in files if (match := _PUBLISHED_NAME.fullmatch(file.name))}
    if not shot_counts:
        return list(discover_layout((), path).files)
    directories = {file.parent for file, shots in shot_counts.items() if shots == k}
    if not directories:
        raise InputError(
            f"{path} has no {k}-shot list. Set --shots to one of {sorted(set(shot_counts.values()))}, "
            "or omit --shot-list to sample the shots."
        )
    if len(directories) > 1:
        unseeded = {folder for folder in directories if not re.fullmatch(r"seed\d+", folder.name)}
        selected = {candidate for candidate in directories if candidate.name == f"seed{seed}"} or (
            unseeded if seed == 0 else set()
        )
        if len(selected) != 1:
            raise InputError(
                f"{path} has {k}-shot lists in {format_quoted_list(sorted(directories))}. Name one of them."
            )
        directories = selected
    return [file for file, shots in shot_counts.items() if shots == k and file.parent in directories]


def read_shot_list(
    path: str | Path, train: Dataset, k: int, classes: Sequence[str], seed: int
) -> tuple[NDArray[np.int64], list[str]]:
    """Return the sorted ids in `train` of up to `k` objects of each of `classes`, and the logged warnings.

    If the list at `path` has more than `k` objects of a class, `seed` selects `k`. If it has fewer, all are
    returned.
    """
    matcher = ImageMatcher.from_images(train.images)
    class_keys = set(map(normalize_class_name, classes))
    rows: defaultdict[str, set[int]] = defaultdict(set)
    for file in find_shot_list_files(path, k, seed):
        name_match = _PUBLISHED_NAME.fullmatch(file.name)
        if name_match and normalize_class_name(name_match["name"]) not in class_keys:
            continue
        if name_match and file.suffix == ".txt":
            listed_rows = _match_image_list(file, normalize_class_name(name_match["name"]), train, matcher)
        else:
            listed_rows = _match_box_list(file, class_keys, train, matcher)
        for row in listed_rows:
            rows[normalize_class_name(train.classes[train.instances.labels[row]])].add(row)
    if not rows:
        raise InputError(
            f"{path} contains no shot of {format_quoted_list(classes)}. Give a list made for this dataset."
        )

    def hash_row(row: int) -> bytes:
        identity = train.images[train.instances.image_indices[row]].id, train.instances.boxes[row].tolist()
        return hashlib.sha256(f"{seed} {identity}".encode()).digest()

    selected = []
    notes = []
    for name in classes:
        candidates = sorted(rows[normalize_class_name(name)], key=hash_row)
        selected += candidates[:k]
        if len(candidates) > k:
            notes.append(f"{name}: the shot list holds {len(candidates)} objects; the seed picked {k}")
        elif len(candidates) < k:
            count = f"only {len(candidates)}" if candidates else "none"
            notes.append(f"{name}: the shot list holds {count} of {k} objects")
    for note in notes:
        log.warning("%s", note)
    return np.sort(train.instances.ids[selected]), notes


def _create_unknown_image_error(file: Path, unknown: Sequence[str]) -> InputError:
    return InputError(
        f"{file} names {format_quoted_list(unknown)}, not among the training scenes. "
        f"Run prepare-splits with the preset "
        "or --test-list that this shot list was made for."
    )


def _find_class_rows(key: str, train: Dataset) -> NDArray[np.intp]:
    labels = [label for label, name in enumerate(train.classes) if normalize_class_name(name) == key]
    return np.flatnonzero(np.isin(train.instances.labels, labels) & ~train.instances.ignore)


def _match_image_list(file: Path, key: str, train: Dataset, matcher: ImageMatcher) -> list[int]:
    images, unknown = read_image_set(file, matcher)
    if unknown:
        raise _create_unknown_image_error(file, unknown)
    rows = _find_class_rows(key, train)
    return rows[np.isin(train.instances.image_indices[rows], list(images))].tolist()


def _match_box_list(file: Path, class_keys: set[str], train: Dataset, matcher: ImageMatcher) -> list[int]:
    sources = matcher.paths if discover_layout((), file).needs_images else ()
    shots = read_labels(sources, file, unlabelled="skip").dataset
    rows_by_class = {
        key: _find_class_rows(key, train)
        for key in class_keys.intersection(map(normalize_class_name, shots.classes))
    }
    rows = []
    for shot in np.flatnonzero(~shots.instances.ignore):
        name = shots.classes[shots.instances.labels[shot]]
        image = shots.images[shots.instances.image_indices[shot]]
        if (class_rows := rows_by_class.get(normalize_class_name(name))) is None:
            continue
        if (match := matcher.match(image.path, file)) is None:
            raise _create_unknown_image_error(file, [image.path])
        image_rows = class_rows[train.instances.image_indices[class_rows] == match.image_index]
        box = shots.instances.boxes[shot]
        ious = compute_iou(box, train.instances.boxes[image_rows])
        if ious.max(initial=0) < _SAME_BOX_IOU:
            raise InputError(
                f"{file}: {image.path} has no labelled {name} at {box.round(2).tolist()}. A shot must be a "
                "training label: correct the list, or label the object and run prepare-splits again."
            )
        rows.append(int(image_rows[ious.argmax()]))
    return rows
