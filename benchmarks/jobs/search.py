"""Large scenes with few objects: `predict` against YOLO11n, and `find`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from benchmarks.find import draw_examples
from benchmarks.harness import Bench, JobUnavailableError
from benchmarks.inputs.imagery import CRS, GRID
from benchmarks.inputs.models import get_default_model, get_detector_options
from benchmarks.inputs.sparse_scene import compute_occupied_fraction, write_sparse_scene
from benchmarks.jobs.predict import time_predict, time_yolo
from benchmarks.results import Run
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Artifact
from fsodkit.formats.labels import read_labels
from fsodkit.formats.writers.tables import write_csv
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Origin
from fsodkit.structures.spatial_index import find_overlapping


def _get_scene(bench: Bench, objects: Path, size_px: int, object_px: int = 0) -> tuple[Path, Dataset]:
    """Return the scene that holds images of the dataset `objects`, and its ground truth."""
    if bench.options.dota is None or not objects.exists():
        raise JobUnavailableError(f"It needs {objects}, and DOTA v1.0's validation set as --dota.")
    directory = bench.get_input(
        write_sparse_scene, bench.options.dota, objects, size_px=size_px, object_px=object_px
    )
    ground_truth = read_labels([directory / "scene.tif"], directory / "labels.csv").dataset
    fraction = compute_occupied_fraction(ground_truth.instances.boxes, size_px)
    bench.add_note(
        f"{size_px:,} px, with {len(ground_truth.instances)} objects in {fraction:.1%} of the tiles."
    )
    return directory / "scene.tif", ground_truth


def _measure_recall(artifact: Path, ground_truth: Dataset, min_score: float) -> float:
    """Return the percentage of the objects that a detection of any class matches."""
    detections = read_detections(artifact / DETECTIONS_FILE).instances
    detections = detections[(detections.scores >= min_score) & (detections.origin != Origin.EXAMPLE)]
    return 100 * float(find_overlapping(ground_truth.instances, detections).mean())


def _compare_recall(bench: Bench, run: Run, model: Path, ground_truth: Dataset, *options: str) -> None:
    """Compare `run` with fp32 and no screen, in the windows that touch an object. Others add no recall."""
    min_score = run.output["min_score"]
    recall = _measure_recall(Path(run.output["artifact"]), ground_truth, min_score)
    run.note += "; " * bool(run.note)
    run.note += f"{sum(run.output['objects'].values()):,} from the threshold up; recall {recall:.1f}%"
    scene = ground_truth.images[0]
    aoi = bench.scratch / "objects.geojson"
    objects_px = shapely.union_all(shapely.box(*ground_truth.instances.boxes.T))
    geometry = shapely.geometry.mapping(shapely.affinity.affine_transform(objects_px, GRID.to_shapely()))
    layer = {"type": "FeatureCollection", "crs": {"type": "name", "properties": {"name": CRS}}}
    aoi.write_text(json.dumps(layer | {"features": [{"type": "Feature", "geometry": geometry}]}))
    options += "--set=precision=fp32", "--set=miss_tolerance=0", f"--aoi={aoi}"
    reference = bench.build_artifact("predict", scene.path, "--model", model, *options)
    lost = _measure_recall(reference, ground_truth, min_score) - recall
    bench.add_metric("recall lost", lost, " points", max_value=1)


def compare_with_yolo(bench: Bench) -> None:
    """A 20,000 px scene with objects in under a tenth of its tiles, against YOLO11n, bare and in SAHI."""
    path, ground_truth = _get_scene(bench, bench.nwpu, bench.select_size(20_000, smoke=2000))
    model = get_default_model(bench)
    sahi_seconds = time_yolo(bench, "sahi", path)
    run = time_predict(bench, "fsodkit predict", path, model)
    bench.add_ratio("speed, against YOLO11n in SAHI", sahi_seconds, run.seconds, min_value=2)
    _compare_recall(bench, run, model, ground_truth, "--scale=1")


def time_find(bench: Bench) -> None:
    """`find`, from ten of the 12 px objects in a 10,000 px scene."""
    size_px = bench.select_size(10_000, smoke=1000)
    path, ground_truth = _get_scene(bench, bench.options.data / "find-cases" / "trucks", size_px, 12)
    instances = ground_truth.instances
    example_ids = draw_examples(ground_truth, np.ones(len(instances), bool), np.random.default_rng(0))
    is_example = np.isin(instances.ids, example_ids)
    examples = bench.scratch / "examples.csv"
    write_csv(examples, replace(ground_truth, instances=instances[is_example]))
    options = [*get_detector_options(bench), "--steps=2", "--segmenter=none"] if bench.smoke else []
    workspace = bench.scratch / "workspace"
    run = bench.time_stage(
        "fsodkit find", "find", path, "--examples", examples, *options, workspace=workspace
    )
    bench.add_metric("time", run.seconds, " s", max_value=300)
    bench.add_metric("peak memory", run.peak_mb, " MB", max_value=2000)
    model = Artifact.open(workspace / run.output["model"].replace(":", "/")).path
    _compare_recall(bench, run, model, replace(ground_truth, instances=instances[~is_example]))
