"""`finetune` on data with no base classes, as `find` runs it: training the dense detector."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsodkit.artifacts.artifact import Artifact, StagingDirectory
from fsodkit.artifacts.schemas.model_card import ModelCard, read_card
from fsodkit.data.finetune_data import FewShotData
from fsodkit.data.reader import ImageReader
from fsodkit.data.training_set import create_card, find_oriented_labels, inherit_extra_bands, measure_objects
from fsodkit.detector.backbone import Backbone
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.inference.model_loader import load_detector
from fsodkit.methods.from_examples.method import FromExamples
from fsodkit.methods.from_examples.scale import select_dense_scale
from fsodkit.methods.outlines import ShotMasks, load_segmenter, measure_widths, segment_shots
from fsodkit.methods.pseudo_labels import count_pseudo_labels
from fsodkit.runtime.device import Runtime
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.stages.inputs import FinetuneInputs
from fsodkit.stages.model_files import write_model
from fsodkit.stages.monitoring import TrainingRun
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.training.loop import Trainer

log = logging.getLogger(__name__)

_CONTEXT_PX = 48


def train_from_examples(
    inputs: FinetuneInputs,
    scenes: Dataset,
    create_data: Callable[[ImageReader], FewShotData],
    weights: Path | None,
    settings: FinetuneSettings,
    runtime: Runtime,
    staging: StagingDirectory,
    run: TrainingRun,
) -> dict[str, Any]:
    """Write a dense model into `staging`, and return its summary.

    Args:
        scenes: The training scenes, with the labels of the shots alone.
        create_data: Returns the training data at the resolution of a reader.
        weights: A local file of the backbone's pretrained weights.
    """
    source_card = read_card(inputs.base_model).latest_group if inputs.base_model else None
    architecture = source_card.detector if source_card else settings.detector or DetectorSettings()
    architecture = architecture.model_copy(update={"oriented_labels": find_oriented_labels(scenes.instances)})
    card = create_card(scenes, architecture, inputs.data, settings.bands)
    card = inherit_extra_bands(card, source_card)
    continued_card = source_card if source_card and _can_continue(source_card, card) else None
    shots = create_data(ImageReader(card)).crop_shots(_CONTEXT_PX)
    segmenter = load_segmenter(runtime, settings.segmenter)
    shot_masks = segment_shots(shots, segmenter) if segmenter else ShotMasks({}, {})
    area_px = sum(image.width * image.height for image in scenes.images)
    if continued_card:
        card = card.model_copy(update=continued_card.model_dump(include={"scale", "resolution_m"}))
        log.info("Continuing from the training of the given model")
    else:
        widths_px = measure_widths(shots, shot_masks.outlines)
        scale = select_dense_scale(shots, widths_px, settings.object_px, area_px)
        card = card.model_copy(update={"scale": scale})
    log.info("Working at %.2g times the scenes' resolution, to suit the objects' size", card.scale)
    data = create_data(ImageReader(card))
    detector = _build_detector(card, inputs.base_model, weights, continued_card is not None)

    method = FromExamples(
        detector, runtime, settings, data, segmenter, shot_masks, is_trained=continued_card is not None
    )
    trainer = Trainer(method, settings, settings.training_seed)
    card = card.model_copy(update={"novel": scenes.novel})
    monitor = run.build_monitor(trainer, detector, card, method.crop_size)
    summary = trainer.train(staging.scratch, monitor=monitor)

    changes = measure_objects(Instances.concatenate([shot.image.instances for shot in data.crop_shots(0)]))
    changes |= {"dense": True, "overhead": settings.is_overhead, "min_score": 0.5}
    agreement = method.finalize(area_px * card.scale**2)
    write_model(staging.path, detector, card.model_copy(update=changes), trainer.history, method.shots)
    return summary | {
        "crop": method.crop_size,
        "shots": len(method.shots),
        "mined": count_pseudo_labels(method.label_images()),
        "agreement": dict(zip(card.classes, agreement.round(3).tolist(), strict=True)),
    }


def _can_continue(source: ModelCard, card: ModelCard) -> bool:
    """Return whether the head of the model `source` suits the classes and bands of `card`."""
    return source.dense and (source.classes, source.bands) == (card.classes, card.bands)


def _build_detector(
    card: ModelCard, source: Artifact | None, weights: Path | None, keeps_head: bool
) -> DenseDetector:
    """Return the detector of `card`, with the backbone of `source`, or else the pretrained one."""
    source_detector = load_detector(source) if source else None
    if source_detector:
        backbone = source_detector.backbone
        backbone.set_channel_count(3)
    else:
        backbone = Backbone(card.detector.backbone, weights or True)
    detector = DenseDetector(card.detector, backbone, len(card.classes), card.channel_count)
    if source_detector and keeps_head:
        detector.load_state_dict(source_detector.state_dict())
    return detector
