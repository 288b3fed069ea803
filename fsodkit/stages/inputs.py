"""Resolving and validating the inputs of stages, without loading any of them."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError, format_list
from fsodkit.formats.writers.output_ledger import find_output_origin
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.dataset import normalize_class_name

log = logging.getLogger(__name__)

_DATA_HINT = "Run `fsodkit prepare-splits` first."


class FinetuneInputs(NamedTuple):
    """The artifacts that `finetune` reads."""

    base_model: Artifact | None
    """None to start from the pretrained backbone."""
    data: Artifact
    """Splits or tiles."""
    splits: Artifact
    """`data`, or the splits that it was cut from."""
    base_classes: tuple[str, ...]
    """The first labels of the detector that trains. Those that `splits` has are in its spelling."""
    novel_classes: tuple[str, ...]
    """The classes that are learned from K shots."""
    source_group_index: int = -1
    """The class group of `base_model` that the detector starts from."""
    adds_group: bool = False
    """Whether the result keeps every class group of `base_model`, ahead of the one that trains."""


def resolve_data(workspace: Workspace, data: Ref) -> Artifact:
    """Return the splits or tiles that `data` names; by default, the latest that have a class split."""

    def is_training_data(candidate: Artifact) -> bool:
        return _has_splits(candidate) and candidate.manifest.settings.get("subset") != "test"

    return workspace.resolve(data, ("splits", "tiles"), predicate=is_training_data, hint=_DATA_HINT)


def names_detections_artifact(detections: Artifact | str | Path) -> bool:
    """Whether `detections` is an artifact, its path or a reference, as opposed to a file of detections."""
    path = Path(detections)
    is_reference = not path.exists() and str(detections).startswith(("detections:", "model:"))
    return isinstance(detections, Artifact) or is_reference or (path / DETECTIONS_FILE).is_file()


def find_exported_detections(workspace: Workspace, path: Path) -> tuple[Artifact, float] | None:
    """Return the artifact that the unedited file `path` was exported from, and the export's minimum score."""
    if origin := find_output_origin(workspace.root, path):
        with suppress(InputError, OSError):  # pruned since
            artifact = workspace.resolve(origin.artifact_id, ("detections",), hint="")
            if hash_file(artifact.file(DETECTIONS_FILE)) == origin.detections_sha256:
                return artifact, origin.min_score
    return None


def resolve_weights_file(weights: str | Path | None) -> Path | None:
    """Return the absolute path of the backbone's `weights` file, which must exist if it is given."""
    if weights is None:
        return None
    if not Path(weights).is_file():
        raise InputError(f"There is no weights file at {weights}. Check the path.")
    return Path(weights).resolve()


def check_strides(detector: DetectorSettings) -> None:
    """Refuse to train a new pyramid whose stride-64 level, which subsamples the one below, would be finer."""
    if len(detector.strides) > 1 and detector.strides[-1] == 64 and detector.strides[-2] != 32:
        raise InputError(
            f"detector.strides = {list(detector.strides)}: "
            f"the stride-64 level subsamples the stride-32 level. "
            "Add 32, or remove 64."
        )


def resolve_pretrained_weights(
    base_model: Artifact, weights: Path | None, settings: FinetuneSettings
) -> Path | None:
    """Return `weights`, or else the file that `base_model` started from,
    if it had one and a rescorer needs it."""
    is_needed = settings.calibration or settings.second_opinion
    requested = settings.detector.model_dump(exclude_unset=True) if settings.detector else {}
    is_same = all(getattr(read_card(base_model).detector, name) == value for name, value in requested.items())
    if (weights or settings.detector) and not (weights and is_needed and is_same):
        raise InputError(
            f"{base_model.id} already has its detector and backbone. To choose them, give --model none."
        )
    if weights or not is_needed or base_model.manifest.stage != "base-train":
        return weights
    path = next(map(Path, base_model.manifest.sources), None)
    if path and not path.is_file():
        raise InputError(
            f"Fine-tuning needs the pretrained backbone that {base_model.id} started from, "
            f"and {path} is gone. "
            "Give its new path as --backbone."
        )
    return path


def resolve_finetune_inputs(
    workspace: Workspace, model: Ref, data: Ref, keep_classes: bool = True
) -> FinetuneInputs:
    """Return the artifacts that `model` and `data` name or imply, and the classes to learn."""
    hint = (
        "Run `fsodkit base-train` on this data first, name a model to add its classes to with --model, "
        "or give --model none to start from the backbone."
    )
    source = None if model in (None, "none") else workspace.resolve(model, ("model",), hint=hint)
    if source and data is None and source.manifest.stage == "base-train":
        link = source.manifest.inputs.get("data")
        data = workspace.resolve_link(source, link) if link else None
    data = resolve_data(workspace, data)
    if not _has_splits(data):
        raise InputError(f"{data.id} was cut from loose scenes, so it has no novel classes. {_DATA_HINT}")
    splits = data if data.kind == "splits" else workspace.get_input(data, "splits")
    summary = splits.manifest.summary
    inputs = FinetuneInputs(source, data, splits, tuple(summary["base"]), tuple(summary["novel"]))

    def is_trained_on_splits(candidate: Artifact) -> bool:
        ancestor = (
            workspace.find_ancestor(candidate, "splits") if candidate.manifest.stage == "base-train" else None
        )
        return ancestor is not None and ancestor.digest == splits.digest

    if source and not is_trained_on_splits(source) and (keep_classes or inputs.base_classes):
        return _plan_added_classes(source, inputs)
    if not inputs.novel_classes:
        raise InputError(f"{splits.id} has no novel classes. Run prepare-splits with --novel or --preset.")
    if model is None and inputs.base_classes:
        source = workspace.resolve(None, ("model",), predicate=is_trained_on_splits, hint=hint)
    return inputs._replace(base_model=source)


def _plan_added_classes(model: Artifact, inputs: FinetuneInputs) -> FinetuneInputs:
    """Return `inputs`, which has the classes of its splits, as those of a new class group of `model`."""
    card = read_card(model)
    known_keys = set(map(normalize_class_name, card.classes))
    candidates = inputs.novel_classes or inputs.base_classes
    new_classes = tuple(name for name in candidates if normalize_class_name(name) not in known_keys)
    if not new_classes:
        if not inputs.base_classes and len(candidates) == len(known_keys):
            return inputs  # the same classes, which are all trained again
        raise InputError(
            f"{model.id} already detects {format_list(candidates, 5)}, so {inputs.splits.id} has no novel "
            "class to add. Name another class in `prepare-splits --novel`. To learn these again, give the "
            "model that they were added to as --model"
            + ("." if inputs.base_classes else ", or --set keep_classes=false to drop the other classes.")
        )
    inputs = inputs._replace(novel_classes=new_classes, adds_group=True)
    spellings = {normalize_class_name(name): name for name in inputs.base_classes if name not in new_classes}
    if omitted := [name for key, name in spellings.items() if key not in known_keys]:
        log.warning(
            "Not added, as they are not among the novel classes of %s: %s",
            inputs.splits.id,
            format_list(omitted, 5),
        )
    # A copy of the oldest two-stage heads can learn the new classes only against objects that they know.
    for index, group in enumerate(card.list_groups()):
        head_classes = [name for name in group.classes if not (group.base_heads and name in group.novel)]
        if not group.dense and spellings.keys() & map(normalize_class_name, head_classes):
            base_classes = tuple(spellings.get(normalize_class_name(name), name) for name in head_classes)
            return inputs._replace(base_classes=base_classes, source_group_index=index)
    return inputs._replace(base_classes=())


def _has_splits(data: Artifact) -> bool:
    return data.kind == "splits" or "splits" in data.manifest.inputs
