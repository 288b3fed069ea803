"""`ttl`: test-time learning from unlabelled images, by default the model's own test set."""

import logging
import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.detections import STREAM_FILE, write_detections
from fsodkit.artifacts.schemas.model_card import ModelCard, read_card
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.sources import fingerprint_sources
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError, format_list
from fsodkit.settings.predict import ScanSettings
from fsodkit.settings.ttl import TtlSettings
from fsodkit.stages.hardware import resolve_hardware
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Runner
lazy from fsodkit.artifacts.schemas.shots import SHOT_INDEX, read_shots
lazy from fsodkit.data.leakage import shares_content
lazy from fsodkit.data.lineage import add_scenes, collect_scene_records
lazy from fsodkit.data.reader import ImageReader
lazy from fsodkit.data.scene_records import write_scene_records
lazy from fsodkit.detector.dense.model import DenseDetector
lazy from fsodkit.detector.model import Detector
lazy from fsodkit.detector.runner import BatchRunner
lazy from fsodkit.inference.model_loader import combine_detectors, load_detector, load_two_stage_detector
lazy from fsodkit.inference.stream import StreamRecorder
lazy from fsodkit.methods.dense_ttl import build_self_training, find_absent_labels
lazy from fsodkit.methods.ps_ttl import PsTtl
lazy from fsodkit.runtime.device import Runtime
lazy from fsodkit.scenes.sources import find_scenes, list_scene_files
lazy from fsodkit.stages.model_files import prepend_groups, write_model
lazy from fsodkit.stages.monitoring import TrainingRun
lazy from fsodkit.training.images import LabelledImage, Shot
lazy from fsodkit.training.loop import Trainer

log = logging.getLogger(__name__)

REVISION = 9
_MAX_WINDOW_COUNT = 360
"""By default, on a CPU with bf16."""
_DENSE_WINDOW_PX = 448
_MAX_DENSE_WINDOW_COUNT = 50
"""About the area that the dense detector embeds for self-training."""


def ttl(
    images: Sequence[str | Path] | str | Path = (),
    *,
    model: Ref = None,
    settings: TtlSettings | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Adapt a fine-tuned model to unlabelled images, and return the new `model` artifact.

    Of a model to which classes were added, only the last addition is adapted.

    Args:
        images: Files, directories or URLs; by default, the test scenes of `model`.
        model: By default, the latest from `finetune`.
        force: Train even if the workspace holds this result or a checkpoint of it.
        tag: A name for the result, as in `model:TAG`.
    """
    workspace = Workspace.open(workspace)
    hint = "Run `fsodkit finetune --shots K` first."
    model = workspace.resolve(
        model, ("model",), predicate=lambda m: m.manifest.stage == "finetune", hint=hint
    )
    card = read_card(model).latest_group
    if not card.novel:
        raise InputError(f"{model.id} is a base model, which has no shots. {hint}")
    settings = settings or TtlSettings()
    if not card.dense:
        settings = settings.adapt_to_model(card.base_heads is not None, card.second_opinion)
    elif settings.mode == "stream" or settings.stop_at < 1:
        raise InputError(
            f"{model.id} learned {format_list(card.novel, 5)} with the dense detector, which adapts to all "
            "the images at once. Omit --mode stream and stop_at."
        )
    if SHOT_INDEX not in model.manifest.files:
        raise InputError(
            f"{model.id} was exported without its shots, which ttl trains on. "
            "Export it with `fsodkit export --include-imagery`."
        )
    splits = workspace.find_ancestor(model, "splits")
    test_scenes = read_splits(splits.path).filter_subset("test").images if splits else ()
    if not images:
        if not (splits and test_scenes):
            raise InputError(f"{model.id} has no test set in this workspace. Name the images to learn from.")
        workspace.check_sources(splits)
    scenes = find_scenes(images) if images else test_scenes
    has_test_content = not images or shares_content(scenes, test_scenes)
    inputs = {"model": model}
    if images and splits and has_test_content:  # which puts that fact in the reuse key
        inputs["splits"] = splits
    settings = resolve_hardware(workspace, settings)
    return workspace.produce(
        "model",
        stage="ttl",
        revision=REVISION,
        settings=settings,
        build=partial(_build_model, workspace, model, splits, scenes, has_test_content, settings),
        inputs=inputs,
        sources=list(list_scene_files(scenes)) if images else [],
        force=force,
        tag=tag,
    )


def _build_model(
    workspace: Workspace,
    model: Artifact,
    splits: Artifact | None,
    scenes: Sequence[Image],
    has_test_content: bool,
    settings: TtlSettings,
    staging: StagingDirectory,
) -> dict[str, Any]:
    runtime = Runtime.select(settings.device, settings.precision)
    groups = read_card(model).list_groups()
    if settings.overhead is None:
        settings = settings.model_copy(update={"overhead": groups[-1].overhead})
    shots = [
        Shot(LabelledImage.from_array(shot.pixels, shot.instances), shot.id) for shot in read_shots(model)
    ]
    run = TrainingRun.create(workspace, "ttl", staging, splits)
    adapt = _adapt_dense_detector if groups[-1].dense else _adapt_two_stage_detector
    summary, scene_indices = adapt(model, scenes, shots, settings, runtime, run, staging)
    is_adapted = summary["steps"] > 0
    learned_from_test = groups[-1].learned_from_test or (is_adapted and has_test_content)
    prepend_groups(staging.path, model, len(groups) - 1, learned_from_test)
    seen_scenes = [scenes[index] for index in sorted(scene_indices) if is_adapted]
    fingerprints = fingerprint_sources([scene.path for scene in seen_scenes], workspace.hashes)
    records = collect_scene_records(workspace, model)
    write_scene_records(
        staging.path, add_scenes(workspace, records, seen_scenes, fingerprints, is_training=False)
    )
    return summary | {"images": len(scenes)}


def _adapt_two_stage_detector(
    model: Artifact,
    scenes: Sequence[Image],
    shots: Sequence[Shot],
    settings: TtlSettings,
    runtime: Runtime,
    run: TrainingRun,
    staging: StagingDirectory,
) -> tuple[dict[str, Any], set[int]]:
    """Write the latest class group of `model` after PS-TTL. Return its summary and the scenes' indices."""
    whole_card = read_card(model)
    card = whole_card.latest_group
    rng = np.random.default_rng(settings.seed)
    # Shuffled, because files in name order often come one type of landscape at a time.
    order = rng.permutation(len(scenes)).tolist()
    windows = _split_scenes(card, scenes, order, settings.window)
    max_window_count = math.inf if runtime.device.type == "cuda" else _MAX_WINDOW_COUNT * runtime.work_budget
    step_count = settings.steps or math.ceil(min(len(windows), max_window_count) / settings.batch)
    windows = _sample_in_order(windows, step_count * settings.batch, rng)
    images = [window for _, window in windows]
    method = PsTtl(load_two_stage_detector(model), runtime, settings, shots, images, step_count)

    @cache
    def get_detector(group_index: int) -> Detector | DenseDetector:
        is_latest = group_index == len(whole_card.list_groups()) - 1
        return method.teacher if is_latest else load_detector(model, group_index).to(runtime.device)

    def build_runner(group_indices: tuple[int, ...]) -> Runner:
        return BatchRunner(
            combine_detectors(whole_card, {i: get_detector(i) for i in group_indices}), runtime
        )

    scan = ScanSettings(window=settings.window)
    recorder = StreamRecorder(
        build_runner, whole_card, scan, scenes, order, staging.scratch / f"stream-of-{step_count}"
    )

    def record_stream(step: int) -> None:
        if settings.mode == "stream":
            last_scene_index, _ = windows[min((step + 1) * settings.batch, len(windows)) - 1]
            recorder.predict_through(last_scene_index)

    stop_step = math.ceil(settings.stop_at * step_count)
    absent = [card.classes[label] for label in method.absent_classes]
    if len(absent) == len(card.novel):
        _warn_of_unchanged_model("No novel class is", len(windows))
        stop_step = 0
    elif absent:
        log.info(
            "Not clearly present in the windows to learn from, and so not learned: %s", format_list(absent, 5)
        )
    trainer = Trainer(method, settings, settings.seed)
    monitor = run.build_monitor(trainer, method.teacher, card, settings.window)
    summary = trainer.train(staging.scratch, stop_step=stop_step, before_step=record_stream, monitor=monitor)
    if settings.mode == "stream":
        write_detections(staging.path / STREAM_FILE, recorder.finish())
    write_model(staging.path, method.teacher, card, trainer.history, shots)
    return summary | {"windows": len(windows), "absent": absent}, {index for index, _ in windows}


def _adapt_dense_detector(
    model: Artifact,
    scenes: Sequence[Image],
    shots: Sequence[Shot],
    settings: TtlSettings,
    runtime: Runtime,
    run: TrainingRun,
    staging: StagingDirectory,
) -> tuple[dict[str, Any], set[int]]:
    """Do what `_adapt_two_stage_detector` does, by more rounds of the dense detector's self-training."""
    card = read_card(model).latest_group
    windows = _split_scenes(card, scenes, range(len(scenes)), _DENSE_WINDOW_PX)
    windows = _sample_in_order(windows, _MAX_DENSE_WINDOW_COUNT, np.random.default_rng(settings.seed))
    detector = load_detector(model)
    assert isinstance(detector, DenseDetector)
    images = [window for _, window in windows]
    absent = [card.classes[label] for label in find_absent_labels(detector, runtime, settings, images)]
    summary: dict[str, Any] = {"steps": 0}
    history = []
    if absent:
        _warn_of_unchanged_model(f"Not every class ({format_list(absent, 5)}) is", len(windows))
    else:
        method = build_self_training(detector, runtime, settings, shots, images)
        trainer = Trainer(method, method.settings, settings.seed)
        monitor = run.build_monitor(trainer, detector, card, method.crop_size)
        summary = trainer.train(staging.scratch, monitor=monitor)
        method.finalize()
        history = trainer.history
    write_model(staging.path, detector, card, history, shots)
    return summary | {"windows": len(windows), "absent": absent}, {index for index, _ in windows}


def _split_scenes(
    card: ModelCard, scenes: Sequence[Image], order: Sequence[int], window_px: int
) -> list[tuple[int, LabelledImage]]:
    """Return the windows of `scenes`, taken in `order`, each with its scene's index."""
    reader = ImageReader(card)
    return [
        (index, window)
        for index in order
        for window in reader.split_image(scenes[index], Instances.from_boxes(), window_px, window_px // 4)
    ]


def _sample_in_order[Item](items: Sequence[Item], max_count: int, rng: np.random.Generator) -> list[Item]:
    return [items[index] for index in np.sort(rng.permutation(len(items))[:max_count]).tolist()]


def _warn_of_unchanged_model(subject: str, window_count: int) -> None:
    log.warning(
        "%s clearly present in the %d window(s) to learn from, so the model is left as it was. "
        "Give more images or --steps, or --set sure=none to learn regardless.",
        subject,
        window_count,
    )
