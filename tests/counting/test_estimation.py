from itertools import permutations

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.count import DETECTORS, locate_points, simulate_case
from fsodkit.counting.estimation import SampleWeights, estimate_totals
from fsodkit.counting.sampling import build_frame, clip_windows


@pytest.mark.parametrize("plot_count", [2, 3, 4])
def test_total_and_its_variance_are_unbiased_over_every_possible_draw(plot_count):
    probabilities = np.array([0.6, 0.25, 0.1, 0.049, 0.001])
    values = np.array([7.0, -2, 0, 5, 1])
    outcomes = []
    for order in map(list, permutations(range(5), plot_count)):
        drawn = probabilities[order]
        sample = SampleWeights.from_probabilities(drawn, 5)
        likelihood = np.prod(drawn / (1 - np.cumsum(drawn) + drawn))
        outcomes.append((likelihood, sample.weights @ values[order], sample.compute_variance(values[order])))
    likelihoods, totals, variances = np.transpose(outcomes)
    assert likelihoods @ totals == pytest.approx(11, rel=1e-4)
    assert likelihoods @ variances == pytest.approx(likelihoods @ (totals - 11) ** 2, rel=1e-3)


@pytest.mark.parametrize(("plot_count", "frame_size"), [(2, 10), (30, 900), (1000, 100_000), (999, 1000)])
def test_equal_probabilities_give_the_weights_of_simple_random_sampling(plot_count, frame_size):
    sample = SampleWeights.from_probabilities(np.full(plot_count, 1 / frame_size), frame_size)
    assert sample.weights == pytest.approx(frame_size / plot_count, rel=1e-4)


@given(st.integers(0, 400), st.integers(1, 30), st.integers(0, 100))
def test_plots_partition_the_region_and_all_can_be_drawn(detection_count, max_detections, seed):
    region = shapely.Polygon([(0, 0), (999, 3), (500, 801)])
    centres = np.random.default_rng(seed).normal((500, 200), 40, (detection_count, 2))
    frame = build_frame(np.array([region]), centres, np.zeros(detection_count, int), 4, max_detections)
    plots = clip_windows(frame.windows, np.full(len(frame.windows), region))
    assert shapely.area(plots).sum() == pytest.approx(region.area)
    assert shapely.union_all(plots).area == pytest.approx(region.area)
    assert (
        np.bincount(locate_points(centres, frame.windows), minlength=len(plots)) == frame.detection_counts
    ).all()
    sides = (frame.windows[:, 2:] - frame.windows[:, :2]).max(1)
    assert ((frame.detection_counts <= max_detections) | (sides < 16)).all()
    assert sides.max() <= 160
    assert frame.probabilities.min() > 0
    assert frame.probabilities.sum() == pytest.approx(1)


def test_interval_of_ten_plots_allows_for_heavy_tailed_errors():
    sample = SampleWeights.from_probabilities(np.full(10, 0.01), 100)
    counts = np.full((10, 1, 1), 10.0)
    estimate = estimate_totals(sample, counts, counts, np.array([[1000]]), np.ones(1))
    # The variance is that of three errors, 3 * 9 * 10. Student's t is 2.83 at 3.83 degrees of freedom.
    assert (estimate.total - estimate.low).item() == pytest.approx(2.83 * 270**0.5, rel=2e-3)


def test_one_more_detection_gives_an_independent_draw_with_the_same_seed():
    regions = np.array([shapely.box(0, 0, 5000, 5000)])
    centres = np.random.default_rng(0).uniform(0, 5000, (301, 2))
    frames = (build_frame(regions, centres[:count], np.zeros(count, int), 4, 24) for count in (300, 301))
    first, second = (set(frame.draw_plots(30, 0)) for frame in frames)
    assert len(first & second) < 8


def test_thirty_plots_count_3000_clustered_objects_within_15_percent():
    outcomes = simulate_case(None, DETECTORS["independent"], 30, 300)
    means = {key: np.mean([outcome[key] for outcome in outcomes]) for key in outcomes[0]}
    assert abs(means["bias"]) < 0.01
    assert min(means["coverage"], means["zone_coverage"]) >= 0.9
    assert means["half_width"] < 0.15
    assert means["checked"] < 0.25
