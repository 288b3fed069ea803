"""`python -m benchmarks.geometry`: the accuracy and the cost of `--geometry`, with ten examples.

| Measurement | Metrics |
|---|---|
| `learned` | box AP50 and oriented AP50 of one run of `find` on oriented examples |
| `oriented`, `polygon` | mean IoU of the true positives' shapes, from axis-aligned examples |
| `marina` | the seconds that `--geometry polygon` adds to `predict` |

A true positive is matched by its box, at the automatic threshold. Examples are not scored. Each run prints a
line of JSON.

With `--found`, nothing is trained: the detections that `benchmarks.find` left in `--work` are segmented.
"""

import argparse
import csv
import json
import logging
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio.shutil
import shapely
from rasterio.transform import Affine

from benchmarks.find import UserInput, draw_examples, load_result, run_find
from benchmarks.find_cases import TEST
from fsodkit.evaluation.matching import VocMatcher
from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.overlap import OverlapMeasure
from fsodkit.formats.writers.tables import write_csv
from fsodkit.inference.shapes import ShapeFitter
from fsodkit.process import tune_process
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.geometry import Geometry, GeometrySettings
from fsodkit.structures.boxes import compute_sizes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.oriented_boxes import compute_oriented_boxes
from fsodkit.structures.shapes import build_geometries
from fsodkit.structures.spatial_index import find_overlapping

CASES = {
    "learned": ("boats", "trucks", "planes"),
    "oriented": ("boats", "trucks", "planes"),
    "polygon": ("roofs", "sar-ships", "buildings"),
    "marina": ("marina",),
}
RESOLUTION_M = 0.25
JITTER = 0.05
"""The standard deviation of each side of a true box, as a fraction of its size."""
MAX_TRUE_BOXES = 150
_NO_INSTANCES = Instances.from_boxes()


def add_georeference(ground_truth: Dataset, directory: Path) -> Dataset:
    """Return `ground_truth` on GeoTIFF copies of its scenes, 10 km apart on a UTM zone's central meridian."""
    images = []
    for index, image in enumerate(ground_truth.images):
        path = directory / f"{image.id}.tif"
        rasterio.shutil.copy(image.path, path, driver="GTiff")
        with rasterio.open(path, "r+") as raster:
            raster.crs = "EPSG:32631"
            raster.transform = Affine(RESOLUTION_M, 0, 500_000, 0, -RESOLUTION_M, 5e6 + 1e4 * index)
        images.append(replace(image, path=str(path)))
    return replace(ground_truth, images=tuple(images))


def find_objects(
    ground_truth: Dataset, example_geometry: Geometry, seed: int, directory: Path, flags: list[str]
) -> tuple[Instances, Dataset, str, float]:
    """Run `find` on examples drawn as `example_geometry`.

    Returns:
        Its detections, the ground truth with the examples marked difficult, its model and its threshold.
    """
    objects = ground_truth.instances
    example_ids = draw_examples(ground_truth, np.ones(len(objects), bool), np.random.default_rng(seed))
    is_example = np.isin(objects.ids, example_ids)
    path = directory / "drawn.csv"
    write_csv(path, replace(ground_truth, instances=objects[is_example]), geometry=example_geometry)
    no_input = UserInput(example_ids[:0], _NO_INSTANCES, _NO_INSTANCES, as_points=False)
    flags = [*flags, "--examples", str(path), "--seed", str(seed)]
    detections, model, metrics = run_find(ground_truth, no_input, directory, flags)
    scored = replace(ground_truth, instances=replace(objects, difficult=objects.difficult | is_example))
    return detections, scored, model, metrics["min_score"]


def score_shapes(
    detections: Instances, ground_truth: Dataset, geometry: Geometry, lengths_m: np.ndarray | None = None
) -> dict[str, float]:
    """Return the mean IoU of the true positives as `geometry`, and the median error of their `lengths_m`."""
    numbered = replace(detections, ids=np.arange(len(detections)))[detections.origin != Origin.EXAMPLE]
    matcher = VocMatcher(numbered, ground_truth.instances, len(ground_truth.classes))
    is_true_positive, _ = matcher.classify_detections(0.5)
    true_positives = matcher.detections[is_true_positive]
    objects = matcher.ground_truth[matcher.same_class.object_indices[is_true_positive]]
    if not len(objects):
        return {"true_positives": 0}

    def compute_mean_iou(detection_geometry: Geometry) -> float:
        pair = build_geometries(true_positives, detection_geometry), build_geometries(objects, geometry)
        return np.mean(shapely.area(shapely.intersection(*pair)) / shapely.area(shapely.union(*pair)))

    metrics = {
        "true_positives": len(objects),
        "mean_iou": compute_mean_iou(geometry),
        "mean_iou_of_boxes": compute_mean_iou("box"),
        "fallback_fraction": np.mean(true_positives.shape_sources == ShapeSource.BOX),
    }
    if lengths_m is not None:
        true_lengths_m = compute_oriented_boxes(objects)[:, 2:4].max(1) * RESOLUTION_M
        metrics["median_length_error"] = np.median(abs(lengths_m[true_positives.ids] / true_lengths_m - 1))
    return metrics


def measure_learned(ground_truth: Dataset, seed: int, directory: Path, flags: list[str]) -> dict[str, float]:
    flags = [*flags, "--geometry", "oriented", "--min-score", "0"]
    detections, scored, _, _ = find_objects(ground_truth, "oriented", seed, directory, flags)
    detections = detections[detections.origin != Origin.EXAMPLE]
    metrics = {"learned_fraction": np.mean(detections.shape_sources == ShapeSource.DETECTOR)}
    for geometry in ("box", "oriented"):
        result = evaluate_detections(
            detections, scored, "voc12", min_score=0, measure=OverlapMeasure(geometry)
        )
        metrics[f"{geometry}_ap50"] = result.metrics["all"]["ap50"]
    return metrics


def measure_segmented(
    ground_truth: Dataset, geometry: Geometry, seed: int, directory: Path, flags: list[str]
) -> dict[str, float]:
    output = directory / "found.csv"
    flags = [*flags, "--geometry", geometry, "-o", str(output), "--overwrite"]
    if geometry == "oriented":
        ground_truth = add_georeference(ground_truth, directory)
    detections, scored, _, min_score = find_objects(ground_truth, "box", seed, directory, flags)
    lengths_m = None
    if geometry == "oriented":
        with output.open(encoding="utf-8", newline="") as file:
            lengths_m = np.array([float(row["length_m"]) for row in csv.DictReader(file)])
    return score_shapes(detections[detections.scores >= min_score], scored, geometry, lengths_m)


def measure_marina(ground_truth: Dataset, seed: int, directory: Path, flags: list[str]) -> dict[str, float]:
    detections, _, model, min_score = find_objects(ground_truth, "box", seed, directory, flags)
    command = [sys.executable, "-m", "fsodkit", "predict", ground_truth.images[0].path, "--model", model]
    command += [
        "-w",
        str(directory / "workspace"),
        "-o",
        str(directory / "found.csv"),
        "--overwrite",
        "--force",
    ]
    seconds = {}
    for geometry in ("box", "polygon"):
        started = time.perf_counter()
        subprocess.run([*command, "--geometry", geometry], stdout=subprocess.DEVNULL, check=True)
        seconds[geometry] = time.perf_counter() - started
    return {
        "count": int((detections.scores >= min_score).sum()),
        "added_seconds": seconds["polygon"] - seconds["box"],
    }


def measure_true_boxes(ground_truth: Dataset, geometry: Geometry, seed: int, count: int) -> dict[str, float]:
    """Return the metrics of the segmenter alone, on the jittered boxes of the first `count` objects."""
    objects = ground_truth.instances[~ground_truth.instances.ignore][:count]
    noise = np.random.default_rng(seed).normal(0, JITTER, objects.boxes.shape)
    boxes = objects.boxes + noise * np.tile(compute_sizes(objects.boxes), 2)
    prompts = Instances.from_boxes(boxes, labels=objects.labels, image_indices=objects.image_indices)
    return measure_prompts(prompts, ground_truth, geometry, InputSpec())


def measure_found(ground_truth: Dataset, geometry: Geometry, directory: Path) -> dict[str, float]:
    """Return the metrics of the segmenter on the latest detections in a `directory` of `benchmarks.find`."""
    detections, card = load_result(directory, ground_truth)
    is_example = detections.origin == Origin.EXAMPLE
    objects = ground_truth.instances
    is_difficult = objects.difficult | find_overlapping(objects, detections[is_example])
    scored = replace(ground_truth, instances=replace(objects, difficult=is_difficult))
    prompts = detections[~is_example & (detections.scores >= card.min_score)]
    return measure_prompts(prompts, scored, geometry, card.input_spec)


def measure_prompts(
    prompts: Instances, ground_truth: Dataset, geometry: Geometry, input_spec: InputSpec
) -> dict[str, float]:
    """Give `prompts` their shapes. Return the metrics of `score_shapes`, and the time taken."""
    started = time.perf_counter()
    cpu_started = time.process_time()
    shaped = ShapeFitter(GeometrySettings(geometry=geometry)).add_shapes(
        replace(ground_truth, instances=prompts), np.ones(len(prompts), bool), input_spec
    )
    cost = {
        "count": len(prompts),
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
    }
    lengths_m = compute_oriented_boxes(shaped.instances)[:, 2:4].max(1) * RESOLUTION_M
    return score_shapes(shaped.instances, ground_truth, geometry, lengths_m) | cost


def measure_case(
    measurement: str, name: str, seed: int, args: argparse.Namespace, flags: list[str]
) -> dict[str, float]:
    if args.found:
        directory = args.work.resolve() / name
        if measurement == "learned" or not (directory / "workspace").is_dir():
            return {}
        geometry: Geometry = "oriented" if measurement == "oriented" else "polygon"
        return measure_found(TEST[name](directory), geometry, directory)
    directory = args.work.resolve() / f"{measurement}-{name}"
    directory.mkdir(parents=True, exist_ok=True)
    ground_truth = TEST[name](directory)
    match measurement, args.true_boxes:
        case "learned", False:
            return measure_learned(ground_truth, seed, directory, flags)
        case "marina", False:
            return measure_marina(ground_truth, seed, directory, flags)
        case "marina", True:
            return measure_true_boxes(ground_truth, "polygon", seed, len(ground_truth.instances))
        case "oriented" | "polygon" as geometry, False:
            return measure_segmented(ground_truth, geometry, seed, directory, flags)
        case "oriented" | "polygon" as geometry, True:
            return measure_true_boxes(ground_truth, geometry, seed, MAX_TRUE_BOXES)
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags are passed to `fsodkit find`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--measurements", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cases", nargs="+", choices=TEST, default=list(TEST))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--true-boxes", action="store_true", help="segment jittered true boxes")
    prompts.add_argument("--found", action="store_true", help="segment the detections of benchmarks.find")
    parser.add_argument("--work", type=Path, required=True, help="a directory outside the checkout")
    args, flags = parser.parse_known_args()
    logging.disable(logging.WARNING)
    tune_process()
    for measurement in args.measurements:
        for name in filter(args.cases.__contains__, CASES[measurement]):
            for seed in args.seeds:
                if metrics := measure_case(measurement, name, seed, args, flags):
                    rounded = {key: round(value, 3) for key, value in metrics.items()}
                    print(
                        json.dumps({"measurement": measurement, "case": name, "seed": seed, **rounded}),
                        flush=True,
                    )


if __name__ == "__main__":
    main()
