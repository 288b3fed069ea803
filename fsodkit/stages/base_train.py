"""`base-train`: learn the base classes, with every novel label hidden."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

lazy import torch

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError
from fsodkit.settings.base_train import BaseTrainSettings
from fsodkit.stages.distributed import divide_batch, produce_distributed
from fsodkit.stages.hardware import resolve_hardware
from fsodkit.stages.inputs import check_strides, resolve_data, resolve_weights_file
lazy from fsodkit.data.lineage import add_training_scenes
lazy from fsodkit.data.reader import ImageReader
lazy from fsodkit.data.scene_records import SceneRecords, write_scene_records
lazy from fsodkit.data.scoring import compute_class_curves, sample_windows
lazy from fsodkit.data.training_set import (
    create_card,
    filter_labelled_scenes,
    find_oriented_labels,
    measure_objects,
    read_training_set,
    restrict_labels,
    restrict_polygons,
)
lazy from fsodkit.detector.model import Detector, build_detector
lazy from fsodkit.detector.postprocess import compute_odds_factor
lazy from fsodkit.detector.runner import BatchRunner
lazy from fsodkit.evaluation.threshold import select_threshold
lazy from fsodkit.methods.supervised import BaseTraining, initialize_neck
lazy from fsodkit.runtime.device import Runtime
lazy from fsodkit.stages.model_files import write_model
lazy from fsodkit.stages.monitoring import TrainingRun
lazy from fsodkit.structures.instances import Instances
lazy from fsodkit.training.images import LabelledImage
lazy from fsodkit.training.loop import Trainer

REVISION = 7

_CALIBRATION_AREA_FRACTION = 0.1
"""The area on which the scores are calibrated, as a fraction of the area of the training samples."""
_MAX_CALIBRATION_AREA_PX = 40e6


def base_train(
    *,
    data: Ref = None,
    weights: str | Path | None = None,
    settings: BaseTrainSettings | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Train a detector on the base classes, and return the `model` artifact.

    Args:
        data: Splits or labelled tiles; by default, the latest.
        weights: A local file of the backbone's pretrained weights, to use instead of downloading them.
        force: Train even if the workspace holds this result or a checkpoint of it.
        tag: A name for the result, as in `model:TAG`.
    """
    workspace = Workspace.open(workspace)
    settings = settings or BaseTrainSettings()
    check_strides(settings.detector)
    weights = resolve_weights_file(weights)
    data = resolve_data(workspace, data)
    settings = divide_batch(resolve_hardware(workspace, settings))
    return produce_distributed(
        workspace,
        "model",
        stage="base-train",
        revision=REVISION,
        settings=settings,
        build=partial(_build_model, workspace, data, weights, settings),
        inputs={"data": data},
        sources=[weights] if weights else [],
        force=force,
        tag=tag,
    )


def _build_model(
    workspace: Workspace,
    data: Artifact,
    weights: Path | None,
    settings: BaseTrainSettings,
    staging: StagingDirectory,
) -> dict[str, Any]:
    runtime = Runtime.select(settings.device, settings.precision)
    dataset = read_training_set(workspace, data, with_polygons=settings.oriented and settings.is_overhead)
    classes = [name for name in dataset.classes if name not in dataset.novel]
    dataset = restrict_labels(dataset, classes, fully_labelled=classes)
    object_count = len(set(dataset.instances.ids[~dataset.instances.ignore].tolist()))
    if not object_count:
        raise InputError(
            f"{data.id} has no training object of a base class. If every class is novel, go straight to "
            "`fsodkit finetune`; if it has no labels, make it again with --labels."
        )
    oriented_labels = find_oriented_labels(dataset.instances)
    dataset = restrict_polygons(dataset, oriented_labels)
    architecture = settings.detector.model_copy(update={"oriented_labels": oriented_labels, "odds_factor": 1})
    torch.manual_seed(settings.seed)
    card = create_card(dataset, architecture, data, settings.bands)
    detector = build_detector(
        architecture, len(classes), 0, channel_count=card.channel_count, backbone_weights=weights or True
    )
    if dataset.novel:  # a scene with no base label may be full of novel objects
        dataset = filter_labelled_scenes(dataset)
    windows = ImageReader(card).split_dataset(dataset)
    method = BaseTraining(detector, runtime, settings, windows, object_count)
    initialize_neck(method, method.draw_small_samples, settings.seed)
    trainer = Trainer(method, settings, settings.seed)
    run = TrainingRun.create(workspace, "base-train", staging, workspace.find_ancestor(data, "splits"))
    monitor = run.build_monitor(trainer, detector, card, method.crop_size)
    summary = trainer.train(staging.scratch, monitor=monitor)
    object_sizes = measure_objects(Instances.concatenate([window.instances for window in windows]))
    training_px = method.step_count * settings.batch * method.crop_groups.mean_size**2
    sample = sample_windows(windows, min(_CALIBRATION_AREA_FRACTION * training_px, _MAX_CALIBRATION_AREA_PX))
    odds_factor = _fit_odds_factor(detector, runtime, sample, card.min_score)
    architecture = architecture.model_copy(update={"odds_factor": odds_factor})
    changes = {"detector": architecture, "overhead": settings.is_overhead}
    card = card.model_copy(update=object_sizes | changes)
    write_model(staging.path, detector, card, trainer.history)
    write_scene_records(staging.path, add_training_scenes(workspace, SceneRecords(), data, base_only=True))
    return summary | {"classes": classes, "objects": object_count, "crop": method.crop_size}


def _fit_odds_factor(
    detector: Detector, runtime: Runtime, windows: Sequence[LabelledImage], min_score: float
) -> float:
    """Return the factor that moves the best threshold on the labelled `windows` to `min_score`.

    Scores are lower where the objects are harder or the schedule is shorter.
    """
    runner = BatchRunner(detector, runtime)
    curves = compute_class_curves(runner, windows, detector.class_count)
    return compute_odds_factor(select_threshold(curves.values(), min_score), min_score)
