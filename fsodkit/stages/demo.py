"""`demo`: run every stage on synthetic scenes."""

import json
import logging
import tempfile
from pathlib import Path

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.report.drawing import draw_boxes
from fsodkit.report.page import REPORT_FILE
from fsodkit.scenes.reader import Scene
from fsodkit.settings.base_train import BaseTrainSettings
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.geometry import NO_SEGMENTER
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.settings.ttl import TtlSettings
from fsodkit.stages.base_train import base_train
from fsodkit.stages.evaluate import evaluate
from fsodkit.stages.finetune import finetune
from fsodkit.stages.predict import predict
from fsodkit.stages.prepare_splits import prepare_splits
from fsodkit.stages.tile import tile
from fsodkit.stages.ttl import ttl
from fsodkit.structures.dataset import Dataset
from fsodkit.synthetic.scenes import RARE_CLASSES, write_synthetic_dataset
lazy from fsodkit.runtime.device import Runtime

log = logging.getLogger(__name__)

SCENE_COUNT = 16
SCENE_PX = 768
SHOT_COUNT = 5
_STEPS = 500
_DATASET_NAME = "synthetic"


def demo(
    folder: str | Path,
    *,
    steps: int | None = None,
    detector: DetectorSettings | None = None,
    weights: Path | None = None,
    device: str = "auto",
) -> Artifact:
    """Run every stage on synthetic scenes, and return the `evaluation` artifact.

    Args:
        folder: The output directory for the scenes, the workspace, the scores, a vector layer and a preview
            image. It must be new, empty or the output of an earlier demo.
        steps: Base training steps; fine-tuning runs half as many. By default, derived from the device.
        weights: A local file of backbone weights.
    """
    folder = Path(folder)
    steps = steps or round(_STEPS * min(Runtime.select(device).work_budget, 1))
    dataset_directory = _ensure_synthetic_dataset(folder)
    workspace = Workspace(folder / "workspace")
    log.info("The scenes are synthetic, so these scores say nothing about real imagery.")
    split_settings = PrepareSplitsSettings(novel=RARE_CLASSES)
    splits = prepare_splits(
        dataset_directory / "images",
        labels=dataset_directory / "labels.json",
        settings=split_settings,
        workspace=workspace,
    )
    tiles = tile(data=splits, workspace=workspace)
    base_settings = BaseTrainSettings(
        steps=steps, crop=256, detector=detector or DetectorSettings(), device=device
    )
    model = base_train(data=tiles, weights=weights, settings=base_settings, workspace=workspace)
    finetune_settings = FinetuneSettings(
        shots=SHOT_COUNT, steps=max(1, steps // 2), crop=256, segmenter=NO_SEGMENTER, device=device
    )
    model = finetune(model=model, settings=finetune_settings, workspace=workspace)
    model = ttl(model=model, settings=TtlSettings(device=device), workspace=workspace)
    evaluation = evaluate(model=model, device=device, workspace=workspace)

    test_paths = [image.path for image in read_splits(splits.path).filter_subset("test").images]
    predictions = predict(
        test_paths, model=model, output=folder / "found.gpkg", device=device, workspace=workspace
    )
    detections = read_detections(predictions.file(DETECTIONS_FILE))
    _draw_first_scene(detections, read_card(model).min_score, folder / "found.png")
    scores = json.dumps(evaluation.manifest.summary["metrics"], indent=1)
    (folder / "scores.json").write_text(scores, encoding="utf-8")
    log.info("See found.png, found.gpkg and scores.json in %s, and %s", folder, evaluation.path / REPORT_FILE)
    return evaluation


def ensure_demo_scene(directory: Path) -> Path:
    """Return the first synthetic scene of the demo in `directory`, generating the scenes if necessary."""
    return min((_ensure_synthetic_dataset(directory) / "images").glob("*.tif"))


def _ensure_synthetic_dataset(directory: Path) -> Path:
    dataset_directory = directory / _DATASET_NAME
    if not (dataset_directory / "labels.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        if any(not path.name.startswith(".") for path in directory.iterdir()):
            raise InputError(f"{directory} holds other files. Give the demo a new or empty directory.")
        log.info("Generating %d synthetic scenes in %s", SCENE_COUNT, dataset_directory)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging:
            write_synthetic_dataset(Path(staging) / _DATASET_NAME, scenes=SCENE_COUNT, size=SCENE_PX, seed=0)
            (Path(staging) / _DATASET_NAME).rename(dataset_directory)
    return dataset_directory


def _draw_first_scene(detections: Dataset, min_score: float, path: Path) -> None:
    instances = detections.instances
    instances = instances[(instances.image_indices == 0) & (instances.scores >= min_score)]
    with Scene(detections.images[0].path) as scene:
        rgb, _ = scene.picture((0, 0, scene.width, scene.height))
    draw_boxes(rgb, instances.boxes, instances.labels, detections.classes, instances.scores).save(path)
