"""Which scenes a model has trained on, through its whole lineage, and whether a test set is among them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.schemas.tiles import read_training_scenes
from fsodkit.artifacts.sources import find_changed_sources
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.data.leakage import find_recorded_scenes
from fsodkit.data.scene_records import (
    SCENES_FILE,
    UNREAD_SIGNATURE,
    SceneRecord,
    SceneRecords,
    compute_signatures,
    hash_fingerprint,
    read_scene_records,
)
from fsodkit.data.training_set import filter_labelled_scenes
from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.scenes.files import is_url
from fsodkit.structures.dataset import Image

log = logging.getLogger(__name__)


def add_scenes(
    workspace: Workspace,
    records: SceneRecords,
    images: Sequence[Image],
    fingerprints: Mapping[str, str],
    is_training: bool = True,
) -> SceneRecords:
    """Return `records` with those of `images` that it lacks.

    Args:
        fingerprints: By path, as of training. A file that has changed since then is recorded by that alone.
        is_training: False for the images of `ttl`.
    """
    known_hashes = {s.file_hash for s in records.scenes if s.file_hash and s.is_training >= is_training}
    images = [image for image in images if hash_fingerprint(fingerprints.get(image.path)) not in known_hashes]
    local_paths = {image.path for image in images if not is_url(image.path)} & fingerprints.keys()
    changed_paths = find_changed_sources({path: fingerprints[path] for path in local_paths}, workspace.hashes)
    readable = [image for image in images if image.path not in changed_paths]
    signatures = dict(zip(readable, compute_signatures(readable), strict=True))
    added = [
        SceneRecord(
            hash_fingerprint(fingerprints.get(image.path)),
            image.width,
            image.height,
            signatures.get(image, UNREAD_SIGNATURE),
            is_training,
        )
        for image in images
    ]
    is_complete = all(scene.file_hash or scene.signature is not UNREAD_SIGNATURE for scene in added)
    return SceneRecords((*records.scenes, *added), records.is_complete and is_complete)


def add_training_scenes(
    workspace: Workspace, records: SceneRecords, data: Artifact, base_only: bool = False
) -> SceneRecords:
    """Return `records` with the training scenes of the splits or tiles `data`.

    Args:
        base_only: As `base-train` does, omit the scenes without a base object if there are novel classes.
    """
    splits = workspace.find_ancestor(data, "splits")
    if splits is None:
        return add_scenes(workspace, records, read_training_scenes(data.path), data.manifest.sources)
    dataset = read_splits(splits.path).filter_subset("train")
    if base_only and dataset.novel:
        is_base = ~np.isin(dataset.classes, dataset.novel)[dataset.instances.labels]
        dataset = filter_labelled_scenes(replace(dataset, instances=dataset.instances[is_base]))
    return add_scenes(workspace, records, dataset.images, splits.manifest.sources)


def collect_scene_records(workspace: Workspace, model: Artifact | None) -> SceneRecords:
    """Return the scenes of `model` and its ancestors. If it stores none, its inputs are looked up."""
    if model is None:
        return SceneRecords()
    if SCENES_FILE in model.manifest.files:
        return read_scene_records(model)
    inputs = {name: workspace.resolve_link(model, link) for name, link in model.manifest.inputs.items()}
    records = collect_scene_records(workspace, inputs.get("model"))
    if data := inputs.get("data"):
        records = add_training_scenes(workspace, records, data, model.manifest.stage == "base-train")
    if read_card(model).learned_from_test and (splits := workspace.find_ancestor(model, "splits")):
        test_scenes = read_splits(splits.path).filter_subset("test").images
        records = add_scenes(workspace, records, test_scenes, splits.manifest.sources, is_training=False)
    return replace(records, is_complete=records.is_complete and all(inputs.values()))


def check_test_scenes(workspace: Workspace, model: Artifact, records: SceneRecords, splits: Artifact) -> bool:
    """Refuse `splits` if `model`, whose scenes are `records`, has trained on one of its test scenes.

    Returns:
        Whether `ttl` has seen any of them, which it does without labels.
    """
    dataset = read_splits(splits.path)
    test_images = dataset.filter_subset("test").images
    if not test_images:
        return False
    if not records.is_complete:
        log.warning(
            "%s has no record of some of its training scenes' content: its data is gone, or it was exported "
            "without imagery. If they are among the test scenes of %s, `evaluate` will overstate its scores.",
            model.id,
            splits.id,
        )
    fingerprints = splits.manifest.sources
    # `prepare-splits` has already compared these with the test scenes.
    train_hashes = {hash_fingerprint(fingerprints.get(i.path)) for i in dataset.filter_subset("train").images}
    scenes = [scene for scene in records.scenes if not scene.file_hash or scene.file_hash not in train_hashes]
    if not scenes:
        return False
    test_scenes = add_scenes(workspace, SceneRecords(), test_images, fingerprints).scenes
    is_leaked = find_recorded_scenes(test_scenes, [scene for scene in scenes if scene.is_training])
    if leaked_ids := [image.id for image in compress(test_images, is_leaked)]:
        raise InputError(
            f"{model.id} has trained on {len(leaked_ids)} of the {len(test_images)} test scenes of "
            f"{splits.id}, or on copies or parts of them: {format_quoted_list(leaked_ids)}. Run "
            "prepare-splits again with a --test-list of other scenes, such as the model's own test scenes, "
            "or with --test-fraction 0."
        )
    return any(find_recorded_scenes(test_scenes, [scene for scene in scenes if not scene.is_training]))
