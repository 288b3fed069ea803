"""`finetune`: learn the novel classes from K objects each."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

lazy import torch

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError, format_list
from fsodkit.methods.registry import get_method_class, get_settings_class, list_source_files
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.predict import ScanSettings
from fsodkit.stages.distributed import divide_batch, produce_distributed
from fsodkit.stages.hardware import resolve_hardware
from fsodkit.stages.inputs import (
    FinetuneInputs,
    check_strides,
    resolve_finetune_inputs,
    resolve_pretrained_weights,
    resolve_weights_file,
)
from fsodkit.stages.shapes import list_local_model_files
lazy from fsodkit.data.complete_areas import read_complete_polygons
lazy from fsodkit.data.examples import read_rejects
lazy from fsodkit.data.finetune_data import FewShotData, fit_scale_to_shots, select_scale
lazy from fsodkit.data.lineage import add_training_scenes, check_test_scenes, collect_scene_records
lazy from fsodkit.data.reader import ImageReader
lazy from fsodkit.data.scene_records import write_scene_records
lazy from fsodkit.data.shots import select_shots, write_shot_list
lazy from fsodkit.data.training_set import (
    apply_data_bands,
    create_card,
    find_oriented_labels,
    inherit_extra_bands,
    measure_objects,
    read_training_set,
    restrict_labels,
    restrict_polygons,
)
lazy from fsodkit.detector.model import Detector
lazy from fsodkit.detector.rescoring import DiscriminantRescorer
lazy from fsodkit.formats.shot_lists import find_shot_list_files
lazy from fsodkit.inference.model_loader import load_two_stage_detector
lazy from fsodkit.inference.planning import compute_overlap
lazy from fsodkit.methods.novel_pretraining import pretrain_novel_rows
lazy from fsodkit.methods.pseudo_labels import count_pseudo_labels
lazy from fsodkit.methods.supervised import initialize_neck
lazy from fsodkit.runtime.device import Runtime
lazy from fsodkit.stages.from_examples import train_from_examples
lazy from fsodkit.stages.model_files import prepend_groups, write_model
lazy from fsodkit.stages.monitoring import TrainingRun
lazy from fsodkit.structures.instances import Instances
lazy from fsodkit.training.loop import Trainer

log = logging.getLogger(__name__)

REVISION = 14


def finetune(
    *,
    settings: FinetuneSettings,
    model: Ref = None,
    data: Ref = None,
    shot_list: str | Path | None = None,
    weights: str | Path | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Fine-tune on `settings.shots` objects of each novel class, and return the `model` artifact.

    Args:
        model: Any model, to which the classes that it lacks are added; by default, the latest base model of
            `data`. With "none", or by default for data that has no base classes, training starts from the
            pretrained backbone.
        data: Splits or tiles; by default, those of a base `model` if they exist, else the latest.
        shot_list: A published list or a label file that fixes the shots instead of drawing them.
        weights: A local file of the backbone's pretrained weights.
        force: Train even if the workspace holds this result or a checkpoint of it.
        tag: A name for the result, as in `model:TAG`.
    """
    workspace = Workspace.open(workspace)
    settings_class = get_settings_class({"method": settings.method})
    settings = settings_class.model_validate(
        settings.model_dump(exclude_unset=True) | {"method": settings.method}
    )
    weights = resolve_weights_file(weights)
    inputs = resolve_finetune_inputs(workspace, model, data, settings.keep_classes)
    settings = settings.adapt_to_inputs(inputs.base_model is not None, bool(inputs.base_classes))
    if inputs.base_model:
        weights = resolve_pretrained_weights(inputs.base_model, weights, settings)
    elif settings.detector:
        check_strides(settings.detector)
    sources = [weights] if weights else []
    if settings.mining_rounds or settings.learns_from_examples(bool(inputs.base_classes)):
        sources += list_local_model_files(settings.segmenter)
    shot_list = None if shot_list is None else Path(shot_list)
    if shot_list:
        if not shot_list.exists():
            raise InputError(f"There is no shot list at {shot_list}. Check the path.")
        if settings.shots == "all":
            raise InputError("A shot list fixes K objects a class. Give that K as --shots.")
        sources += find_shot_list_files(shot_list, settings.shots, settings.seed)
    settings = divide_batch(resolve_hardware(workspace, settings))
    input_artifacts = {"data": inputs.data}
    if inputs.base_model:
        input_artifacts["model"] = inputs.base_model
    if inputs.adds_group:  # so that `evaluate` never takes an ancestor's test set for this model's
        input_artifacts["splits"] = inputs.splits
    return produce_distributed(
        workspace,
        "model",
        stage="finetune",
        revision=REVISION,
        settings=settings,
        build=partial(_build_model, workspace, inputs, shot_list, weights, settings),
        inputs=input_artifacts,
        sources=[*sources, *list_source_files(settings.method)],
        force=force,
        tag=tag,
    )


def _build_model(
    workspace: Workspace,
    inputs: FinetuneInputs,
    shot_list: Path | None,
    weights: Path | None,
    settings: FinetuneSettings,
    staging: StagingDirectory,
) -> dict[str, Any]:
    source = inputs.base_model
    records = collect_scene_records(workspace, source)
    learned_from_test = bool(source and check_test_scenes(workspace, source, records, inputs.splits))
    if source and inputs.adds_group:
        log.info("Adding %s to the classes of %s", format_list(inputs.novel_classes, 5), source.id)
    summary, needs_source_group = _train_group(workspace, inputs, shot_list, weights, settings, staging)
    group_count = len(read_card(source).list_groups()) if source and needs_source_group else 0
    card = prepend_groups(staging.path, source, group_count, learned_from_test)
    write_scene_records(staging.path, add_training_scenes(workspace, records, inputs.splits))
    return summary | {"classes": card.classes, "added": inputs.novel_classes}


def _train_group(
    workspace: Workspace,
    inputs: FinetuneInputs,
    shot_list: Path | None,
    weights: Path | None,
    settings: FinetuneSettings,
    staging: StagingDirectory,
) -> tuple[dict[str, Any], bool]:
    """Write a model of one class group into `staging`.

    Returns:
        Its summary, and whether the classes of `inputs.base_model` need that model's own groups.
    """
    runtime = Runtime.select(settings.device, settings.precision)
    source_card = None
    if inputs.base_model:
        source_card = read_card(inputs.base_model).list_groups()[inputs.source_group_index]
    base_card = source_card if inputs.base_classes else None
    if settings.overhead is None:
        settings = settings.model_copy(update={"overhead": base_card.overhead if base_card else True})
    with_polygons = settings.oriented and settings.is_overhead
    scenes = read_training_set(workspace, inputs.splits, with_polygons)
    base_classes = inputs.base_classes
    classes = [*base_classes, *inputs.novel_classes]
    labelled_base = [name for name in base_classes if name in scenes.classes and name not in scenes.novel]
    labelled = [*labelled_base, *inputs.novel_classes]
    scenes = replace(scenes, novel=inputs.novel_classes)
    shot_ids, shot_list_messages = select_shots(scenes, labelled, settings.shots, settings.seed, shot_list)
    # From here on, no novel label is in reach but those of the shots.
    fully_labelled = (
        labelled if settings.shots == "all" else labelled_base if settings.balanced_sampling else []
    )
    scenes = restrict_labels(scenes, classes, fully_labelled, shot_ids)
    oriented_labels = find_oriented_labels(scenes.instances)
    scenes = restrict_polygons(scenes, oriented_labels)
    images = scenes
    if inputs.data.kind == "tiles":
        images = read_training_set(workspace, inputs.data, bool(oriented_labels))
        images = restrict_polygons(
            restrict_labels(images, classes, fully_labelled, shot_ids), oriented_labels
        )

    torch.manual_seed(settings.training_seed)
    write_shot_list(staging.path / "shots.csv", scenes, shot_ids)
    create_data = partial(
        FewShotData,
        scenes=scenes,
        images=images,
        shot_ids=shot_ids,
        rejects=read_rejects(inputs.splits),
        complete_areas=read_complete_polygons(inputs.splits),
    )
    run = TrainingRun.create(workspace, "finetune", staging, inputs.splits)
    if settings.learns_from_examples(bool(base_classes)):
        summary = train_from_examples(inputs, scenes, create_data, weights, settings, runtime, staging, run)
        return summary | {"shot_list": shot_list_messages}, inputs.adds_group

    detector = _build_detector(inputs, weights, settings)
    detector.branch.set_oriented_labels(oriented_labels)

    if base_card:
        card = apply_data_bands(base_card, images, inputs.data, settings.bands)
    else:
        card = create_card(scenes, detector.branch.settings, inputs.data, settings.bands)
        card = inherit_extra_bands(card, source_card)
    _resize_stem(detector, card.channel_count)
    data = create_data(ImageReader(card))
    if not base_classes:
        card = card.model_copy(update={"scale": select_scale(data.crop_shots(0))})
    elif base_card and inputs.adds_group:
        resolution_m = create_card(scenes, card.detector, inputs.data, settings.bands).resolution_m
        card = fit_scale_to_shots(card, resolution_m, data, len(base_classes))
    data = replace(data, reader=ImageReader(card))
    if not base_card or card.scale != base_card.scale:
        log.info("Working at %.2g times the scenes' resolution, to suit the objects' size", card.scale)

    method = get_method_class(settings)(detector, runtime, settings, data)
    if not source_card or source_card.dense:
        initialize_neck(method, method.build_sampler(), settings.training_seed)
    if settings.novel_steps:
        pretrain_novel_rows(method, staging.scratch / "novel")
    trainer = Trainer(method, settings, settings.training_seed)
    card = card.model_copy(update={"classes": tuple(classes), "novel": scenes.novel})
    monitor = run.build_monitor(trainer, detector, card, method.crop_size)
    summary = trainer.train(staging.scratch, monitor=monitor)

    changes: dict[str, Any] = measure_objects(
        Instances.concatenate([shot.image.instances for shot in data.crop_shots(0)])
    ) | {
        "detector": detector.branch.settings,
        "base_heads": detector.base_branch and detector.base_branch.settings,
        "second_opinion": settings.second_opinion,
        "overhead": settings.overhead,
    }
    card = card.model_copy(update=changes | method.finalize())
    needs_source_group = inputs.adds_group
    if base_card and card.scale == base_card.scale:
        card = card.model_copy(update={"largest_px": max(card.largest_px, base_card.largest_px)})
        if compute_overlap(card, ScanSettings()) == compute_overlap(base_card, ScanSettings()):
            card = card.model_copy(update={"largest_px": base_card.largest_px})
        elif detector.base_branch and card.input_spec == base_card.input_spec:
            # Larger objects need other windows, in which the base branch would give other detections.
            needs_source_group = True
    write_model(staging.path, detector, card, trainer.history, method.shots)
    summary |= {
        "crop": method.crop_size,
        "shots": len(method.shots),
        "shot_list": shot_list_messages,
        "mined": count_pseudo_labels(method.label_images()),
    }
    return summary, needs_source_group


def _build_detector(inputs: FinetuneInputs, weights: Path | None, settings: FinetuneSettings) -> Detector:
    """Return the two-stage detector to train, which inherits from the source group if that is two-stage."""
    model = inputs.base_model
    groups = read_card(model).list_groups() if model else ()
    source = None
    rescorer_index = None
    if model and not groups[inputs.source_group_index].dense:
        source = load_two_stage_detector(model, inputs.source_group_index)
        if source.base_branch:
            source = Detector(source.backbone, [source.base_branch], [], source.base_class_count)
        if settings.second_opinion and not (weights or settings.calibration):
            # A stored rescorer holds the pretrained backbone, which then needs no file and no download.
            backbone_name = source.backbone.name
            has_backbone = [g.second_opinion and g.detector.backbone == backbone_name for g in groups]
            rescorer_index = has_backbone.index(True) if any(has_backbone) else None
    detector = get_method_class(settings).build_detector(
        settings,
        source,
        len(inputs.base_classes),
        len(inputs.novel_classes),
        weights or rescorer_index is None,
    )
    if model and rescorer_index is not None:
        stored = load_two_stage_detector(model, rescorer_index).get_rescorer(DiscriminantRescorer)
        if stored and (rescorer := detector.get_rescorer(DiscriminantRescorer)):
            rescorer.extractor.load_state_dict(stored.extractor.state_dict())
    return detector


def _resize_stem(detector: Detector, channel_count: int) -> None:
    """Make `detector` take `channel_count` channels, which its backbone must then learn to use."""
    backbone = detector.backbone
    is_frozen = not any(parameter.requires_grad for parameter in backbone.parameters())
    if is_frozen and detector.base_class_count and channel_count != backbone.channel_count:
        raise InputError(
            f"The base model takes {backbone.channel_count} bands, and {channel_count} are selected. Its "
            "backbone is frozen, so it cannot learn others. Run `fsodkit base-train` with the same --bands."
        )
    backbone.set_channel_count(channel_count)
