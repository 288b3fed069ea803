"""`prepare-splits`: a dataset's scenes split into train and test, and its classes into base and novel."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.splits import write_splits
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.data.splits import SceneSplit
from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_layout
from fsodkit.formats.presets import find_preset
from fsodkit.formats.raw_annotations import WarningCounter, format_quoted_list
from fsodkit.process import pause_garbage_collection
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.structures.dataset import Dataset, normalize_class_name

log = logging.getLogger(__name__)

REVISION = 3


def prepare_splits(
    sources: Sequence[str | Path] | str | Path,
    *,
    labels: str | Path | None = None,
    test_list: str | Path | None = None,
    settings: PrepareSplitsSettings | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Split a dataset's scenes and classes, and return the `splits` artifact.

    Args:
        sources: A dataset directory, or image files, directories or URLs.
        labels: A label file or directory; by default, the labels are discovered in `sources`.
        test_list: The test scenes: a directory, a text file with one name per line, or a COCO file.
        force: Rebuild the artifact even if the workspace holds it.
        tag: A name for the result, as in `splits:TAG`.
    """
    settings = settings or PrepareSplitsSettings()
    preset = find_preset(settings.preset) if settings.preset else None
    if not sources:
        raise InputError("prepare-splits needs images. Give a dataset directory, or images and --labels.")
    layout = discover_layout(
        [sources] if isinstance(sources, str | Path) else sources, labels, settings.label_format
    )
    split = SceneSplit.plan(layout, preset, Path(test_list) if test_list else None, settings)

    @pause_garbage_collection()
    def build(staging: StagingDirectory) -> dict[str, Any]:
        data = read_layout(
            layout, settings.label_field, settings.unlabelled, not settings.ignore_declared_size
        )
        dataset = preset.apply(data.dataset) if preset else data.dataset
        requested = preset.novel if preset else settings.novel
        dataset = replace(dataset, novel=_resolve_novel_classes(dataset.classes, requested))
        warning_counter = WarningCounter()
        dataset = split.apply(dataset, layout, data, warning_counter)
        counts = _count_objects(dataset)
        required_classes = dataset.classes if preset else dataset.novel
        _check_counts(counts, () if settings.allow_empty_classes else required_classes, warning_counter)
        warning_counter.log()
        write_splits(staging.path, dataset)
        subsets = [image.subset for image in dataset.images]
        return {
            "format": data.format,
            "protocol": preset.protocol if preset else None,
            "unit": preset.unit if preset else "scene",
            "base": [name for name in dataset.classes if name not in dataset.novel],
            "novel": list(dataset.novel),
            "scenes": {name: subsets.count(name) for name in ("train", "test")},
            "objects": {name: sum(count[name] for count in counts.values()) for name in ("train", "test")},
            "counts": counts,
            "notes": {**data.warning_counts, **warning_counter.counts},
            "first_places": {**data.warning_locations, **warning_counter.locations},
        }

    return Workspace.open(workspace).produce(
        "splits",
        stage="prepare-splits",
        revision=REVISION,
        settings=settings,
        build=build,
        sources=split.list_sources(layout),
        force=force,
        tag=tag,
    )


def _resolve_novel_classes(classes: tuple[str, ...], requested: Sequence[str]) -> tuple[str, ...]:
    """Return the `requested` classes, in the dataset's spelling and order."""
    if not classes:
        raise InputError("The labels hold no objects. Check that this is the right label file.")
    if unknown := [
        name for name in requested if normalize_class_name(name) not in map(normalize_class_name, classes)
    ]:
        raise InputError(
            f"Unknown class {format_quoted_list(unknown)}. "
            f"Choose --novel from {format_quoted_list(classes, 100)}."
        )
    if not requested:
        log.warning("No class is novel. Give --novel or --preset to reserve classes for finetune.")
    return tuple(
        name for name in classes if normalize_class_name(name) in map(normalize_class_name, requested)
    )


def _count_objects(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Return the object count by class and subset, excluding ignore regions."""
    instances = dataset.instances[~dataset.instances.ignore]
    is_test = np.array([image.subset == "test" for image in dataset.images])[instances.image_indices]
    train = instances[~is_test].count_by_class(dataset.classes)
    test = instances[is_test].count_by_class(dataset.classes)
    return {name: {"train": train[name], "test": test[name]} for name in dataset.classes}


def _check_counts(
    counts: dict[str, dict[str, int]], required_classes: Sequence[str], warning_counter: WarningCounter
) -> None:
    if absent := [name for name in required_classes if not any(counts[name].values())]:
        raise InputError(
            f"The scenes hold no object of {format_quoted_list(absent, 20)}. "
            "Check that the images and label files are "
            "complete; for a sample of a dataset, add --allow-empty-classes."
        )
    if untrained := [name for name in required_classes if not counts[name]["train"]]:
        raise InputError(
            f"Every object of {format_quoted_list(untrained, 20)} is in a test scene, "
            "so none is left for training. "
            "Choose other test scenes, with another --seed, a lower --test-fraction or a --test-list."
        )
    for subset in ("train", "test"):
        empty = [name for name, count in counts.items() if not count[subset]]
        warning_counter.add(f"classes with no {subset} object", len(empty), empty)
