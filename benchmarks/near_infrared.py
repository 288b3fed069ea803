"""`python -m benchmarks.near_infrared`: `fsodkit find` with RGB against RGB plus near-infrared.

The scenes are the NAIP chips of `urban-trees`, whose trees are labelled as points. Both band selections get
the same ten random points, which are not scored. Detections are matched to trees by centre distance.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.find import draw_examples
from benchmarks.find_cases import DATA
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.overlap import OverlapMeasure
from fsodkit.evaluation.pairing import remap_indices
from fsodkit.scenes.reader import Scene
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances

BAND_SELECTIONS = ("1,2,3", "1,2,3,4")
RESOLUTION_M = 0.6


def load_trees(directory: Path) -> tuple[Dataset, dict[str, Any]]:
    """Return the trees as boxes of zero size, and as one GeoJSON layer with a feature for each row."""
    images: list[Image] = []
    features = []
    points_px = []
    image_indices = []
    for path in sorted(directory.glob("*.tif")):
        layer = json.loads(path.with_suffix(".json").read_bytes())
        with Scene(path) as scene:
            for feature in layer["features"]:
                features.append(feature)
                points_px.append(~scene.raster.transform * feature["geometry"]["coordinates"][:2])
                image_indices.append(len(images))
            images.append(Image(path.stem, str(path), scene.width, scene.height))
    if not images:
        raise SystemExit(f"{directory} holds no scene. Set FSODKIT_TEST_DATA.")
    instances = Instances.from_boxes(np.tile(points_px, 2), image_indices=image_indices)
    return Dataset(tuple(images), ("tree",), instances), layer | {"features": features}


def score_points(
    detections: Dataset, trees: Dataset, example_ids: np.ndarray, min_score: float, max_distance_m: float
) -> dict[str, float]:
    """Return the metrics of `detections` by centre distance, with the trees in `example_ids` ignored."""
    paths = [image.path for image in trees.images]
    image_indices = np.array([paths.index(image.path) for image in detections.images])
    instances = remap_indices(detections.instances, image_indices, np.zeros(1, int))
    objects = replace(trees.instances, difficult=np.isin(trees.instances.ids, example_ids))
    measure = OverlapMeasure("point", max_distances_px=np.full(len(paths), max_distance_m / RESOLUTION_M))
    metrics = evaluate_detections(
        instances, replace(trees, instances=objects), "voc12", min_score=min_score, measure=measure
    ).metrics["all"]
    return {name: metrics[name] or 0 for name in ("ap50", "precision", "recall", "f1", "best_f1")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `fsodkit find`.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--object-size", default="7m", help="the size of a tree crown")
    parser.add_argument("--max-distance", type=float, default=6, help="of a true positive, in metres")
    parser.add_argument("--work", type=Path, required=True, help="a directory outside the checkout")
    args, flags = parser.parse_known_args()
    args.work.mkdir(parents=True, exist_ok=True)
    trees, layer = load_trees(DATA / "urban-trees")
    examples_path = args.work / "examples.geojson"
    command = [sys.executable, "-m", "fsodkit", "find", *(image.path for image in trees.images), *flags]
    command += ["--examples", str(examples_path), "--object-size", args.object_size]
    command += ["-w", str(args.work / "workspace"), "--json", "--force"]

    def measure_run(bands: str, seed: int) -> dict[str, float]:
        example_ids = draw_examples(trees, np.ones(len(trees.instances), bool), np.random.default_rng(seed))
        examples = [layer["features"][example_id - 1] for example_id in example_ids]
        examples_path.write_text(json.dumps(layer | {"features": examples}))
        started = time.perf_counter()
        stdout = subprocess.check_output([*command, "--bands", bands, "--seed", str(seed)])
        seconds = time.perf_counter() - started
        output = json.loads(stdout)
        detections = read_detections(Path(output["artifact"], DETECTIONS_FILE))
        min_score = output["summary"]["min_score"]
        return score_points(detections, trees, example_ids, min_score, args.max_distance) | {
            "seconds": seconds
        }

    for bands in BAND_SELECTIONS:
        runs = [measure_run(bands, seed) for seed in args.seeds]
        means = {key: round(float(np.mean([run[key] for run in runs])), 3) for key in runs[0]}
        each_ap50 = [round(run["ap50"], 3) for run in runs]
        print(json.dumps({"bands": bands, "seeds": args.seeds, **means, "each_ap50": each_ap50}), flush=True)


if __name__ == "__main__":
    main()
