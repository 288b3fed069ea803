"""`python -m benchmarks.count`: the bias and interval coverage of `fsodkit count`, by simulation.

Plots are drawn repeatedly, and checked against the ground truth. `benchmarks.count_scale` times the command.
"""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from benchmarks.find import load_result
from benchmarks.find_cases import DATA, TEST, VALIDATION
from fsodkit.counting.estimation import SampleWeights, estimate_totals
from fsodkit.counting.sampling import build_frame
from fsodkit.formats.labels import read_labels
from fsodkit.settings.count import CountSettings
from fsodkit.structures.boxes import compute_areas, compute_centres
from fsodkit.structures.dataset import Dataset

DRAWS_PER_DETECTOR = 20


class Population(NamedTuple):
    """Scenes side by side in one plane, and the centres of their objects or detections."""

    extents: np.ndarray
    """(S, 4) of the scenes."""
    centres: np.ndarray
    labels: np.ndarray
    object_size: float


class DetectorModel(NamedTuple):
    recall: float
    false_positive_rate: float
    """False positives per object."""
    clustering: float
    """The standard deviation, over space, of the log-odds of being detected."""


DETECTORS = {
    "good": DetectorModel(0.97, 0.02, 1.5),
    "independent": DetectorModel(2 / 3, 1 / 15, 0),
    "clustered": DetectorModel(2 / 3, 1 / 15, 1.5),
    "poor": DetectorModel(0.5, 1, 1.5),
}


def generate_clusters(rng: np.random.Generator, object_count: int = 3000, size: int = 6000) -> Population:
    """Return 20 px objects in Gaussian clusters of about 250, in a scene of `size` px a side."""
    cluster_count = object_count // 250
    means = rng.uniform(400, size - 400, (cluster_count, 2))
    deviations = rng.uniform(100, 250, (cluster_count, 1))
    clusters = rng.integers(cluster_count, size=object_count)
    centres = means[clusters] + deviations[clusters] * rng.normal(size=(object_count, 2))
    return Population(np.array([[0, 0, size, size]]), centres % size, np.zeros(object_count, int), 20)


def arrange_scenes(dataset: Dataset) -> Population:
    """Return the instances of `dataset`, with its images side by side."""
    sizes = np.array([(image.width, image.height) for image in dataset.images])
    origins = np.outer(np.arange(len(sizes)), (3 * sizes.max(), 0))
    instances = dataset.instances[~dataset.instances.ignore]
    centres = compute_centres(instances.boxes) + origins[instances.image_indices]
    object_size = float(np.median(np.sqrt(compute_areas(instances.boxes))))
    return Population(np.hstack([origins, origins + sizes]), centres, instances.labels, object_size)


def simulate_detector(truth: Population, model: DetectorModel, rng: np.random.Generator) -> Population:
    """Return detections whose false negatives are correlated over about 15 object sizes.

    Half of the false positives are uniform, and half are in clusters of about 15.
    """
    frequencies = rng.normal(size=(2, 64)) / (15 * truth.object_size)
    field = np.cos(truth.centres @ frequencies + rng.uniform(0, 2 * np.pi, 64)).sum(1) / np.sqrt(32)
    priorities = model.clustering * field + rng.logistic(size=len(field))
    detected = np.argsort(priorities)[: round(model.recall * len(field))]
    count = round(model.false_positive_rate * len(field))
    areas = compute_areas(truth.extents)
    extents = truth.extents[rng.choice(len(areas), count, p=areas / areas.sum())]
    false_centres = rng.uniform(extents[:, :2], extents[:, 2:])
    parents = np.r_[np.arange(count // 2) // 15, np.arange(count // 2, count)]
    centres = np.vstack([truth.centres[detected], false_centres[parents]])
    centres[len(detected) :] += rng.normal(size=(count, 2)) * 3 * truth.object_size
    centres[: len(detected)] += rng.normal(size=(len(detected), 2)) * 0.1 * truth.object_size
    labels = np.r_[truth.labels[detected], rng.choice(truth.labels, count)]
    is_inside = locate_points(centres, truth.extents) >= 0
    return truth._replace(centres=centres[is_inside], labels=labels[is_inside])


def locate_points(points: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return the index of the window that holds each of the (N, 2) `points`, or -1."""
    rows, window_rows = shapely.STRtree(shapely.box(*windows.T)).query(shapely.points(points + 1e-6))
    indices = np.full(len(points), -1)
    indices[rows] = window_rows
    return indices


def simulate_draws(
    truth: Population, detections: Population, plot_count: int, seeds: range
) -> Iterator[dict]:
    """Yield the outcome of each seed. Zones 1 to 4 are strips that hold a quarter of the objects each."""
    frame = build_frame(
        shapely.box(*truth.extents.T),
        detections.centres,
        locate_points(detections.centres, truth.extents),
        detections.object_size,
        CountSettings().plot_detections,
    )
    edges = np.r_[-np.inf, np.quantile(truth.centres[:, 0], [0.25, 0.5, 0.75]), np.inf]

    def tabulate(population: Population) -> np.ndarray:
        table = np.zeros((len(frame.windows), 5, truth.labels.max() + 1))
        plots = locate_points(population.centres, frame.windows)
        np.add.at(table, (plots, np.searchsorted(edges, population.centres[:, 0]), population.labels), 1)
        table[:, 0] = table.sum(1)
        return table

    objects = tabulate(truth)
    detected = tabulate(detections)
    windows = frame.windows
    widths = np.diff(edges.clip(windows[:, :1], windows[:, 2:3]))
    areas = np.c_[widths.sum(1), widths] * (windows[:, 3:] - windows[:, 1:2])
    totals = objects.sum(0)
    for seed in seeds:
        plots = frame.draw_plots(plot_count, seed)
        sample = SampleWeights.from_probabilities(frame.probabilities[plots], len(windows))
        unchecked_areas = np.delete(areas, plots, 0).sum(0)
        estimate = estimate_totals(sample, objects[plots], detected[plots], detected.sum(0), unchecked_areas)
        is_covered = (estimate.low <= totals) & (totals <= estimate.high)
        yield {
            "objects": len(truth.centres),
            "detected": len(detections.centres),
            "bias": estimate.total[0].sum() / totals[0].sum() - 1,
            "coverage": is_covered[0].mean(),
            "half_width": (estimate.high - estimate.low)[0].sum() / 2 / totals[0].sum(),
            "checked": objects[plots, 0].sum() / totals[0].sum(),
            "zone_bias": estimate.total[1:].sum() / totals[1:].sum() - 1,
            "zone_coverage": is_covered[1:].mean(),
        }


def simulate_case(
    truth: Population | None, model: DetectorModel, plot_count: int, draw_count: int
) -> list[dict]:
    """Return the outcomes of `draw_count` draws. With no `truth`, each detector gets a new scene."""
    outcomes = []
    for seed in range(draw_count // DRAWS_PER_DETECTOR):
        rng = np.random.default_rng(seed)
        objects = truth or generate_clusters(rng)
        detections = simulate_detector(objects, model, rng)
        outcomes += simulate_draws(objects, detections, plot_count, range(DRAWS_PER_DETECTOR))
    return outcomes


def load_found(directory: Path, ground_truth: Dataset) -> Population:
    """Return the latest result of `find` in a case's `directory` of `benchmarks.find`, at its threshold."""
    instances, card = load_result(directory, ground_truth)
    return arrange_scenes(replace(ground_truth, instances=instances[instances.scores >= card.min_score]))


def print_row(name: str, detector: str, outcomes: list[dict]) -> None:
    means = {key: np.mean([outcome[key] for outcome in outcomes]) for key in outcomes[0]}
    cells = [
        f"{value:,.0f}" if key in ("objects", "detected") else f"{value:.1%}" for key, value in means.items()
    ]
    print("|", " | ".join([name, detector, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=int, default=30)
    parser.add_argument("--draws", type=int, default=1000, help="for each row")
    parser.add_argument(
        "--work", type=Path, help="use the real detections in this directory of benchmarks.find"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| Case | Detector | Objects | Detected | Bias | Coverage | Half-width | Checked "
        "| Zone bias | Zone coverage |"
    )
    print("|---" * 10 + "|")
    if args.work:
        for name, load_case in (TEST | VALIDATION).items():
            if (args.work / name / "workspace").is_dir():
                ground_truth = load_case(args.work / name)
                found = load_found(args.work / name, ground_truth)
                print_row(
                    name,
                    "find",
                    [*simulate_draws(arrange_scenes(ground_truth), found, args.plots, range(args.draws))],
                )
        return
    cases = {"synthetic": None} | {
        directory.name: arrange_scenes(read_labels([directory / "images"], directory / "truth.json").dataset)
        for directory in sorted(DATA.glob("find-cases/*/"))
    }
    for name, truth in cases.items():
        for detector, model in DETECTORS.items():
            print_row(name, detector, simulate_case(truth, model, args.plots, args.draws))


if __name__ == "__main__":
    main()
