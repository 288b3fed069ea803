"""`predict`: a model and scenes in, detections out."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsodkit.artifacts.schemas.detections import (
    DETECTIONS_FILE,
    PROPOSALS_FILE,
    write_detections,
    write_proposals,
)
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Ref, StagingDirectory, Workspace
from fsodkit.errors import InputError
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.formats.writers.output_ledger import get_ledger_directory
from fsodkit.runtime import distributed
from fsodkit.scenes.files import list_layer_files
from fsodkit.settings.geometry import Geometry
from fsodkit.settings.predict import PredictSettings, ScanSettings
from fsodkit.stages.detection_summary import log_detection_summary, write_detection_overview
from fsodkit.stages.distributed import produce_distributed
from fsodkit.stages.shapes import produce_shapes
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction
lazy from fsodkit.formats.readers.aoi import read_aoi
lazy from fsodkit.inference import model_loader
lazy from fsodkit.inference.checkpoint import ScanCheckpoint
lazy from fsodkit.inference.export import Export
lazy from fsodkit.inference.passes import ScanPass, combine_predictions, log_passes, plan_passes
lazy from fsodkit.inference.predictor import Predictor, merge_jobs, merge_windows
lazy from fsodkit.inference.screening import Search
lazy from fsodkit.scenes.sources import find_scenes, list_scene_files

log = logging.getLogger(__name__)

REVISION = 4


class _CacheInputs(ScanSettings):
    scene_list: str
    """A hash of the scenes' paths, which tells a scene from a file that is only part of one."""


def predict(
    images: str | Path | Sequence[str | Path],
    *,
    model: Ref = None,
    output: str | Path | None = None,
    output_format: str | None = None,
    overwrite: bool = False,
    aoi: str | Path | None = None,
    coco_ids: str | Path | None = None,
    settings: PredictSettings | None = None,
    device: str = "auto",
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Detect objects, and return the `detections` artifact, which keeps every score.

    Args:
        images: One file, directory or URL, or a sequence of them.
        model: By default, the latest.
        output: A file for the detections from `settings.min_score` up, in the format of its suffix.
        output_format: `dota` or `yolo-obb`, for text in the directory or `.txt` file `output`.
        overwrite: Replace `output` even if it was edited.
        aoi: A layer of polygons to stay within.
        coco_ids: A COCO file whose image and category ids a `.json` output takes.
    """
    workspace = Workspace.open(workspace)
    settings = settings or PredictSettings()
    if not images:
        raise InputError("There is no image to predict. Name files, directories or URLs.")
    if coco_ids and Path(output or "").suffix.lower() != ".json":
        raise InputError("--coco-ids numbers a COCO results file. Add -o FILE.json.")
    check_output_format(output, output_format)
    scenes = find_scenes(images)
    aoi = Path(aoi) if aoi else None
    model = resolve_model(workspace, model)
    card = read_card(model)
    export = None
    if output is not None and distributed.is_main_process():
        id_files = [Path(coco_ids)] if coco_ids else []
        inputs = [*list_source_files(scenes, aoi), *id_files, *model.list_paths()]
        export = plan_export(
            workspace,
            output,
            overwrite,
            inputs,
            scenes,
            card.classes,
            Path(coco_ids) if coco_ids else None,
            geometry=settings.geometry,
            output_format=output_format,
        )
    artifact = detect_objects(
        workspace,
        model,
        scenes,
        settings.scan,
        aoi=aoi,
        device=device,
        force=force,
        tag=tag if settings.geometry == "box" else None,
    )
    min_score = card.min_score if settings.min_score is None else settings.min_score
    artifact = produce_shapes(
        workspace,
        artifact,
        card.input_spec,
        settings,
        settings.scan,
        min_score,
        aoi=aoi,
        device=device,
        force=force,
        tag=tag,
    )
    log_detection_summary(
        workspace, artifact, min_score, export.write(artifact, min_score) if export else None
    )
    return artifact


def check_output_format(output: str | Path | None, output_format: str | None) -> None:
    """Raise `InputError` if there is an `output_format` and no `output`."""
    if output_format and output is None:
        raise InputError("--output-format is the format of -o. Add -o DIRECTORY.")


def plan_export(
    workspace: Workspace,
    output: str | Path,
    overwrite: bool,
    inputs: Sequence[str | Path],
    scenes: Sequence[Image],
    classes: Sequence[str],
    coco_ids: Path | None = None,
    *,
    geometry: Geometry = "box",
    output_format: str | None = None,
) -> Export:
    """Return the writer of `output`, having checked that it can be written and is none of `inputs`."""
    file = OutputFile(Path(output).expanduser(), get_ledger_directory(workspace.root), inputs, overwrite)
    return Export(file, scenes, classes, coco_ids, geometry, output_format)


def resolve_model(workspace: Workspace, model: Ref) -> Artifact:
    """Return the model that `model` names; by default, the latest."""
    return workspace.resolve(
        model, ("model",), hint="Train one with `fsodkit base-train`, or name one with --model."
    )


def list_source_files(scenes: Sequence[Image], aoi: Path | None) -> list[str | Path]:
    """Return every file that `scenes` and the layer `aoi` consist of."""
    if aoi and not aoi.is_file():
        raise InputError(f"{aoi}: no such file. Give --aoi a GeoPackage, GeoJSON or Shapefile of polygons.")
    return [*list_scene_files(scenes), *(list_layer_files(aoi) if aoi else ())]


def detect_objects(
    workspace: Workspace,
    model: Artifact,
    scenes: Sequence[Image],
    settings: ScanSettings,
    *,
    aoi: Path | None = None,
    device: str = "auto",
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Return the `detections` artifact of `scenes`,
    in their order. `predict`, `find` and `evaluate` share it."""
    paths = repr([scene.path for scene in scenes]).encode()
    return produce_distributed(
        workspace,
        "detections",
        stage="predict",
        revision=REVISION,
        settings=_CacheInputs(**settings.model_dump(), scene_list=hashlib.sha256(paths).hexdigest()),
        build=partial(_build_detections, model, scenes, settings, aoi, device),
        inputs={"model": model},
        sources=list_source_files(scenes, aoi),
        force=force,
        tag=tag,
    )


def _build_detections(
    model: Artifact,
    scenes: Sequence[Image],
    settings: ScanSettings,
    aoi: Path | None,
    device: str,
    staging: StagingDirectory,
) -> dict[str, Any]:
    card = read_card(model)
    paths = [scene.path for scene in scenes]
    aois_px = read_aoi(aoi, paths) if aoi else {}
    # Every scene is planned first, so that a bad one is refused before any is scanned.
    passes = plan_passes(paths, card, settings, [aois_px.get(path) for path in paths])
    log_passes(passes, card, settings)
    results = [_run_pass(model, scan_pass, settings, device, staging.scratch) for scan_pass in passes]
    if not distributed.is_main_process():
        return {}

    predictions = [
        combine_predictions([result.predictions[index] for result in results if index in result.predictions])
        for index in range(len(scenes))
    ]
    scene_records = [_describe_scan(index, passes, results) for index in range(len(scenes))]
    window_count = sum(record["windows"] for record in scene_records)
    windows_per_second = sum(r.scanned_count for r in results) / sum(r.seconds for r in results)
    instances = Instances.concatenate(
        [
            replace(detections, image_indices=np.full(len(detections), index))
            for index, (detections, _) in enumerate(predictions)
        ]
    )
    dataset = Dataset(tuple(scenes), card.classes, instances, card.novel)
    write_detections(staging.path / DETECTIONS_FILE, dataset)
    write_detection_overview(staging.path, dataset, card.min_score, aoi)
    write_proposals(staging.path / PROPOSALS_FILE, [prediction.proposals for prediction in predictions])
    log.info("Scanned %d windows, %.1f a second", window_count, windows_per_second)
    return {
        "images": len(scenes),
        "windows": window_count,
        "windows_per_second": round(windows_per_second, 3) or None,
        "detections": len(instances),
        "min_score": card.min_score,
        "objects": instances[instances.scores >= card.min_score].count_by_class(card.classes),
        "scenes": scene_records,
    }


class _PassResult(NamedTuple):
    predictions: dict[int, Prediction]
    """By scene index; empty except in the main process."""
    screened: dict[int, Search]
    """By scene index, for the scenes that were searched with a screen."""
    scanned_count: int
    """The windows, less those that the checkpoint of the unscreened scenes held."""
    seconds: float


def _run_pass(
    model: Artifact, scan_pass: ScanPass, settings: ScanSettings, device: str, scratch: Path
) -> _PassResult:
    runner = model_loader.load_runner(model, device, settings, scan_pass.group_indices)
    predictor = Predictor(runner, read_card(model), settings)
    started = time.perf_counter()
    name = f"group-{scan_pass.group_indices[0]}"
    screened = {}
    for index, job in scan_pass.jobs.items():
        if predictor.can_screen(job.plan) and distributed.get_world_size() == 1:
            (scratch / name).mkdir(parents=True, exist_ok=True)
            screened[index] = predictor.search(job, scratch / name)
    jobs = {index: job for index, job in scan_pass.jobs.items() if index not in screened}
    shard = distributed.get_shard(range(sum(len(job.plan.windows_px) for job in jobs.values())))
    # The scenes that are screened depend on the device, which a resumed run may change.
    checkpoint = ScanCheckpoint(scratch / f"{name}-{len(jobs)}-scenes-{shard.start}-to-{shard.stop}")
    pending_count = len(shard) - len(checkpoint.predictions)
    predictor.scan_windows(list(jobs.values()), shard, checkpoint)
    shards = distributed.all_gather((checkpoint.predictions, pending_count))
    predictions = {
        index: merge_windows(search.predictions, search.plan) for index, search in screened.items()
    }
    if distributed.is_main_process():
        merged = merge_jobs([prediction for part, _ in shards for prediction in part], list(jobs.values()))
        predictions |= zip(jobs, merged, strict=True)
    scanned_count = sum(count for _, count in shards) + sum(len(s.predictions) for s in screened.values())
    return _PassResult(predictions, screened, scanned_count, time.perf_counter() - started)


def _describe_scan(
    scene_index: int, passes: Sequence[ScanPass], results: Sequence[_PassResult]
) -> dict[str, Any]:
    """Return a scene's summary record: the scale and radiometry of its first pass, and all its windows."""
    searches = [
        result.screened.get(scene_index) or Search(scan_pass.jobs[scene_index].plan, [], 1)
        for scan_pass, result in zip(passes, results, strict=True)
        if scene_index in scan_pass.jobs
    ]
    first_plan = searches[0].plan
    return {
        "image": first_plan.path,
        "resolution_m": first_plan.resolution_m,
        "scale": first_plan.scale,
        "windows": sum(len(search.plan.windows_px) for search in searches),
        "searched_fraction": round(min(search.searched_fraction for search in searches), 3),
        "radiometry": next(p.radiometry[scene_index] for p in passes if scene_index in p.jobs).model_dump(),
    }
