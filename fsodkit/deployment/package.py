"""Writing a model as a zip file that holds no path of this machine and, by default, no imagery."""

import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsodkit.artifacts.archive import write_archive
from fsodkit.artifacts.files import list_file_names
from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.manifest import FileRecord, Manifest, write_manifest
from fsodkit.artifacts.schemas.model_card import CARD_FILE, read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.data.scene_records import (
    SCENES_FILE,
    UNREAD_SIGNATURE,
    SceneRecords,
    read_scene_records,
    write_scene_records,
)
from fsodkit.deployment.provenance import PRETRAINED_KEY
from fsodkit.inference.model_loader import get_weights_name

_LOSSES_FILE = "losses.csv"
_SHOTS_PREFIX = "shots/"
_README_FILE = "README.txt"
_ABSOLUTE_PATH_START = re.compile(r"""(^|[\s'"(=])([/\\]|~\w*[/\\]|[A-Za-z]:[/\\]|\w+://)\S""")
_README = """A detection model, written by `fsodkit export`.

    fsodkit predict SCENE --model MODEL.zip -o found.gpkg

Classes: {classes}
Crops and thumbnails of the training imagery: {imagery}

It derives from these pretrained models, whose terms may apply to it:

{records}

The terms of the imagery and labels that it was trained on may also apply.
"""


def write_package(path: Path, model: Artifact, card: dict[str, Any], include_imagery: bool) -> None:
    """Write `model` to the zip file `path`, as an artifact with a digest of its own.

    Args:
        card: The content of its card, with the pretrained models under `PRETRAINED_KEY`.
        include_imagery: Whether to keep the crops of its shots and the signatures of its training scenes.
    """
    shot_names = [name for name in model.manifest.files if name.startswith(_SHOTS_PREFIX)]
    group_count = len(read_card(model).list_groups())
    # Any other file may hold paths or imagery.
    names = [*(get_weights_name(index, group_count) for index in range(group_count)), _LOSSES_FILE]
    names += [SCENES_FILE, *shot_names] if include_imagery else []
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
        directory = Path(temporary)
        for name in model.manifest.files.keys() & names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.file(name), directory / name)
        if SCENES_FILE in model.manifest.files and not include_imagery:
            write_scene_records(directory, _remove_signatures(read_scene_records(model)))
        (directory / CARD_FILE).write_text(json.dumps(card, indent=1), encoding="utf-8")
        (directory / _README_FILE).write_text(_format_readme(card, include_imagery), encoding="utf-8")
        write_manifest(directory, _build_manifest(model.manifest, directory, card[PRETRAINED_KEY]))
        write_archive(path, directory)


def _remove_signatures(records: SceneRecords) -> SceneRecords:
    """Return `records` without thumbnails, keypoints and georeferences. File hashes still match copies."""
    scenes = tuple(replace(scene, signature=UNREAD_SIGNATURE) for scene in records.scenes)
    return SceneRecords(scenes, is_complete=records.is_complete and not scenes)


def _build_manifest(original: Manifest, directory: Path, pretrained: list[dict[str, str]]) -> Manifest:
    """Return `original` for the files in `directory`. Its inputs keep the digests that identify them."""
    paths = {name: directory / name for name in list_file_names(directory)}
    # A base model's source is its backbone's weights file, which `finetune` then asks for by name.
    sources = original.sources if original.stage == "base-train" else {}
    summary = {key: value for key, value in original.summary.items() if key != PRETRAINED_KEY}
    manifest = original.model_copy(
        update={
            "settings": _remove_directories(original.settings),
            "summary": _remove_directories(summary) | {PRETRAINED_KEY: pretrained},
            "sources": _remove_directories(sources),
            "inputs": {
                name: link.model_copy(update={"id": _remove_directories(link.id)})
                for name, link in original.inputs.items()
            },
            "files": {name: FileRecord(path.stat().st_size, hash_file(path)) for name, path in paths.items()},
        }
    )
    return manifest.model_copy(update=manifest.compute_hashes())


def _remove_directories(value: Any) -> Any:
    """Return the JSON `value` with each string that has an absolute path or URL cut to its last component."""
    if isinstance(value, dict):
        return {_remove_directories(key): _remove_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_remove_directories(item) for item in value]
    if isinstance(value, str) and _ABSOLUTE_PATH_START.search(value):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value


def _format_readme(card: dict[str, Any], include_imagery: bool) -> str:
    records = (
        "\n".join(f"{key.replace('_', ' ') + ':':<15}{value}" for key, value in record.items() if value)
        for record in card[PRETRAINED_KEY]
    )
    return _README.format(
        classes=", ".join(card["classes"]),
        imagery=f"any in {_SHOTS_PREFIX} and {SCENES_FILE}" if include_imagery else "none",
        records="\n\n".join(records),
    )
