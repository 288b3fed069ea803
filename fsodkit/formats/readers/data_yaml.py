"""A YOLO `data.yaml`: the class names, and the images of each split."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

lazy import yaml

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import format_quoted_list, read_lines, read_text
from fsodkit.scenes.files import is_image, list_input_files

log = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")
_SPLIT_BY_KEY = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NULLS = ("", "~", "null", "None")
_NAMES_KEY = re.compile(rb"""^\W*names["']?\s*:""", re.MULTILINE)


def find_data_yamls(files: Iterable[Path]) -> list[Path]:
    """Return the YAML files among `files` that have a `names` key."""
    candidates = (file for file in files if file.suffix.lower() in YAML_SUFFIXES and file.is_file())
    return [file for file in candidates if _NAMES_KEY.search(file.read_bytes())]


def load_data_yaml(file: Path) -> dict[str, Any]:
    """Parse `file`. Every scalar stays a string, so a class named `no` is not a boolean."""
    try:
        document = yaml.load(read_text(file, 1), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML ({error}). Correct that line.") from error
    if not isinstance(document, dict):
        raise InputError(f"{file} is not a YOLO data.yaml: expected the keys train, val and names.")
    return document


def read_split_images(file: Path) -> dict[str, list[str]]:
    """Return the absolute image paths of each split (`train`, `val`, `test`) that the data.yaml `file` lists.

    A split's entry is a directory, a text file of image paths, an image, or a list of these. Paths that do
    not exist are logged as a warning, and a split with no image is omitted.
    """
    document = load_data_yaml(file)
    roots = _list_roots(file, document.get("path"))
    splits: dict[str, list[str]] = {}
    missing: list[str] = []
    for key, split in _SPLIT_BY_KEY.items():
        value = document.get(key, "")
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise InputError(f"{file}: expected a path or a list of paths for {key!r}, found {entry!r}.")
            if entry not in _NULLS:
                splits.setdefault(split, []).extend(_list_images(entry, roots, missing))
    if missing:
        log.warning("%s lists paths that do not exist: %s.", file, format_quoted_list(missing, 3))
    return {split: list(dict.fromkeys(images)) for split, images in splits.items() if images}


def find_label_files(images: Iterable[str]) -> list[Path]:
    """Return each image's text file: under `labels` in place of the last `images`, else beside the image."""
    files = []
    for image in images:
        sibling = Path(image).with_suffix(".txt")
        prefix, separator, suffix = str(sibling).rpartition(f"{os.sep}images{os.sep}")
        candidates = [Path(prefix + os.sep, name, suffix) for name in ("labels", "labelTxt") if separator]
        if file := next(filter(Path.is_file, (*candidates, sibling)), None):
            files.append(file)
    return files


def _list_roots(file: Path, root: Any) -> list[Path]:
    """Return the directories that entries may be relative to. Trainers resolve `path` in different ways."""
    directory = file.absolute().parent
    if not isinstance(root, str) or root in _NULLS:
        return [directory]
    declared = Path(os.path.expanduser(root.replace("\\", "/")))  # noqa: PTH111
    return [directory / declared, directory, directory.parent / declared, directory / declared.name]


def _list_images(entry: str, roots: Sequence[Path], missing: list[str]) -> list[str]:
    """Return the images of one entry, and append the paths that do not exist to `missing`."""
    path = _resolve_path(entry, roots)
    if path is None:
        missing.append(entry)
        return []
    if path.is_dir() or is_image(path):
        return [str(file) for file in list_input_files(path) if is_image(file)]
    resolved = {line: _resolve_path(line, [path.parent, *roots]) for _, line in read_lines(path)}
    missing += [line for line, image in resolved.items() if image is None]
    return [str(image) for image in resolved.values() if image]


def _resolve_path(entry: str, roots: Sequence[Path]) -> Path | None:
    """Return the existing path that `entry` refers to, also after the dataset has moved."""
    entry = entry.replace("\\", "/")
    components = [component for component in entry.split("/") if component not in ("", ".", "..")]
    suffixes = ["/".join(components[start:]) for start in range(1, len(components))]
    # Roboflow writes `../train/images` for a directory beside data.yaml. A bare `images` identifies no split.
    for relative in (entry.removeprefix("../"), entry, *(name for name in suffixes if name != "images")):
        for root in roots:
            path = os.path.normpath(root / relative)
            if os.path.exists(path):  # noqa: PTH110
                return Path(path)
    return None
