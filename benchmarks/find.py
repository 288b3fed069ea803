"""`python -m benchmarks.find`: the accuracy of `fsodkit find` with a few random examples per class.

Metrics are area-under-curve AP50 and F1, with the examples ignored, and the count at the automatic threshold,
with the examples included. Each run is a separate process, and prints a line of JSON. A line with `seeds`
has a case's means.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from benchmarks.find_cases import TEST, VALIDATION
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.schemas.model_card import ModelCard, read_card
from fsodkit.artifacts.store import Workspace
from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.pairing import match_class_indices, remap_indices
from fsodkit.formats.writers.tables import write_csv
from fsodkit.structures.boxes import compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.spatial_index import find_overlapping

EXAMPLE_COUNT = 10
COMPLETE_OBJECT_COUNT = 30


@dataclass(frozen=True)
class UserInput:
    """What a simulated user gives to `find`."""

    example_ids: np.ndarray
    rejects: Instances
    complete_areas: Instances
    as_points: bool
    """The examples and the rejects are given as the centres of their boxes."""


def draw_examples(
    ground_truth: Dataset, candidate_mask: np.ndarray, rng: np.random.Generator, count: int = EXAMPLE_COUNT
) -> np.ndarray:
    """Return the ids of up to `count` random objects per class, among the (N,) `candidate_mask`."""
    instances = ground_truth.instances
    usable = instances[candidate_mask & ~instances.ignore & ~instances.difficult]
    ids_by_class = [usable.ids[usable.labels == label] for label in range(len(ground_truth.classes))]
    return np.concatenate([rng.permutation(ids)[:count] for ids in ids_by_class])


def draw_complete_areas(
    ground_truth: Dataset, rng: np.random.Generator, count: int
) -> tuple[Instances, np.ndarray]:
    """Return a square around a random object that holds about `count` object centres, and those objects' ids.

    A scene with too few objects is taken whole, and the remainder is drawn from other scenes.
    """
    instances = ground_truth.instances[~ground_truth.instances.ignore]
    areas = []
    ids: list[int] = []
    while len(ids) < count and len(instances):
        seed_row = rng.integers(len(instances))
        image_index = instances.image_indices[seed_row]
        image = ground_truth.images[image_index]
        centre = compute_centres(instances.boxes[seed_row])
        members = instances[instances.image_indices == image_index]
        distances = np.abs(compute_centres(members.boxes) - centre).max(1)
        remaining_count = count - len(ids)
        radius = np.r_[np.sort(distances), np.full(count, np.inf)][remaining_count - 1 :][:2].mean() + 0.01
        box = np.r_[centre - radius, centre + radius].clip(0, [image.width, image.height] * 2)
        areas.append(Instances.from_boxes(box, image_indices=image_index))
        ids += members.ids[distances < radius].tolist()
        instances = instances[instances.image_indices != image_index]
    return Instances.concatenate(areas), np.array(ids)


def score_detections(
    detections: Instances, ground_truth: Dataset, example_ids: np.ndarray, min_score: float
) -> dict[str, float]:
    """Return AP50 and F1 of `detections`, with the objects in `example_ids` ignored."""
    scored_instances = replace(
        ground_truth.instances,
        difficult=ground_truth.instances.difficult | np.isin(ground_truth.instances.ids, example_ids),
    )
    detections = detections[detections.origin != Origin.EXAMPLE]
    metrics = evaluate_detections(
        detections, replace(ground_truth, instances=scored_instances), "voc12", min_score=min_score
    ).metrics
    return {name: metrics["all"][name] for name in ("ap50", "f1", "best_f1", "best_f1_score")}


def write_input(ground_truth: Dataset, user_input: UserInput, directory: Path) -> list[str]:
    """Write the files of `user_input` to `directory`, and return the flags that name them."""
    examples = ground_truth.instances[np.isin(ground_truth.instances.ids, user_input.example_ids)]
    flags = []
    for name, instances in {"examples": examples, "rejects": user_input.rejects}.items():
        if len(instances):
            boxes = np.tile(compute_centres(instances.boxes), 2) if user_input.as_points else instances.boxes
            path = directory / f"{name}.csv"
            write_csv(path, replace(ground_truth, instances=replace(instances, boxes=boxes, polygons=None)))
            flags += [f"--{name}", str(path)]
    areas = user_input.complete_areas
    if len(areas):
        # `bounds_imcoords` gives a box in pixels, whether or not its scene is georeferenced.
        features = [
            {
                "type": "Feature",
                "geometry": shapely.geometry.mapping(shapely.box(*box)),
                "properties": {
                    "image": ground_truth.images[index].path,
                    "bounds_imcoords": ",".join(map(str, box)),
                },
            }
            for index, box in zip(areas.image_indices, areas.boxes.tolist(), strict=True)
        ]
        path = directory / "complete.geojson"
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        flags += ["--complete", str(path)]
    return flags


def run_find(
    ground_truth: Dataset, user_input: UserInput, directory: Path, flags: list[str]
) -> tuple[Instances, str, dict[str, float]]:
    """Run `fsodkit find`. Return its detections indexed like `ground_truth`, its model and its metrics."""
    paths = [image.path for image in ground_truth.images]
    command = [sys.executable, "-m", "fsodkit", "find", *paths, *flags]
    command += write_input(ground_truth, user_input, directory)
    command += ["-w", str(directory / "workspace"), "--json", "--force"]
    started = time.perf_counter()
    output = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - started
    dataset = read_detections(Path(output["artifact"], DETECTIONS_FILE))
    image_indices = np.array([paths.index(image.path) for image in dataset.images])
    class_indices = match_class_indices(dataset.classes, ground_truth.classes)
    detections = remap_indices(dataset.instances, image_indices, class_indices)
    min_score = output["summary"]["min_score"]
    metrics = score_detections(detections, ground_truth, user_input.example_ids, min_score) | {
        "count": int((detections.scores >= min_score).sum()),
        "true_count": int((~ground_truth.instances.ignore).sum()),
        "examples": len(user_input.example_ids),
        "min_score": min_score,
        "seconds": seconds,
    }
    return detections, output["summary"]["model"], metrics


def load_result(directory: Path, ground_truth: Dataset) -> tuple[Instances, ModelCard]:
    """Return the latest detections in a case's `directory`, indexed like `ground_truth`, and their model."""
    workspace = Workspace(directory / "workspace")
    artifact = workspace.resolve(None, ("detections",), hint="Run benchmarks.find first.")
    found = read_detections(artifact.file(DETECTIONS_FILE))
    names = [Path(image.path).name for image in ground_truth.images]
    image_indices = np.array([names.index(Path(image.path).name) for image in found.images])
    class_indices = match_class_indices(found.classes, ground_truth.classes)
    card = read_card(workspace.find_ancestor(artifact, "model"))
    return remap_indices(found.instances, image_indices, class_indices), card


def add_corrections(
    ground_truth: Dataset, user_input: UserInput, detections: Instances, rng: np.random.Generator
) -> UserInput:
    """Simulate a user who rejects the ten highest-scoring false positives and adds ten false negatives."""
    instances = ground_truth.instances
    detections = detections[detections.origin != Origin.EXAMPLE]
    is_missed = ~find_overlapping(instances, detections) & ~np.isin(instances.ids, user_input.example_ids)
    new_ids = rng.permutation(draw_examples(ground_truth, is_missed, rng))[:EXAMPLE_COUNT]
    false_positives = detections[~find_overlapping(detections, instances)]
    rejects = false_positives[np.argsort(-false_positives.scores)[:EXAMPLE_COUNT]]
    return replace(user_input, example_ids=np.r_[user_input.example_ids, new_ids], rejects=rejects)


def measure_case(
    ground_truth: Dataset, seed: int, directory: Path, flags: list[str], args: argparse.Namespace
) -> dict[str, Any]:
    """Return the metrics of one seed, with the options `args` of `main`."""
    rng = np.random.default_rng(seed)
    flags = [*flags, "--seed", str(seed)]
    if args.complete:
        areas, example_ids = draw_complete_areas(ground_truth, rng, args.examples or COMPLETE_OBJECT_COUNT)
    else:
        areas = Instances.from_boxes()
        candidate_mask = np.ones(len(ground_truth.instances), bool)
        example_ids = draw_examples(ground_truth, candidate_mask, rng, args.examples or EXAMPLE_COUNT)
    user_input = UserInput(example_ids, Instances.from_boxes(), areas, args.points)
    detections, model, result = run_find(ground_truth, user_input, directory, flags)
    if args.again:
        min_score = result["min_score"]
        corrected = add_corrections(ground_truth, user_input, detections[detections.scores >= min_score], rng)
        _, _, refined = run_find(ground_truth, corrected, directory, [*flags, "--model", model])
        result["ap50_before"] = score_detections(detections, ground_truth, corrected.example_ids, min_score)[
            "ap50"
        ]
        result |= {f"{key}_after": refined[key] for key in ("ap50", "count", "seconds")}
    return result


def main() -> None:
    cases = TEST | VALIDATION
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `fsodkit find`.", allow_abbrev=False
    )
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(TEST))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--examples",
        type=int,
        metavar="N",
        help=f"examples per class ({EXAMPLE_COUNT}), or in the complete area ({COMPLETE_OBJECT_COUNT})",
    )
    parser.add_argument("--points", action="store_true", help="give examples and rejects as their centres")
    parser.add_argument("--complete", action="store_true", help="give every object in one square area")
    parser.add_argument("--again", action="store_true", help="add a round with rejects and more examples")
    parser.add_argument("--work", type=Path, required=True, help="a directory outside the checkout")
    args, flags = parser.parse_known_args()
    logging.disable(logging.WARNING)
    for name in args.cases:
        directory = args.work.resolve() / name
        directory.mkdir(parents=True, exist_ok=True)
        ground_truth = cases[name](directory)
        runs = []
        for seed in args.seeds:
            run = measure_case(ground_truth, seed, directory, flags, args)
            runs.append(run)
            rounded = {key: value and round(value, 3) for key, value in run.items()}
            print(json.dumps({"case": name, "seed": seed, **rounded}), flush=True)
        if len(runs) > 1:
            means = {key: round(float(np.mean([run[key] or 0 for run in runs])), 3) for key in runs[0]}
            print(json.dumps({"case": name, "seeds": args.seeds, **means}), flush=True)


if __name__ == "__main__":
    main()
