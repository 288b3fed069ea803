import pytest
import torch

from fsodkit.detector.dense.head import DenseOutput
from fsodkit.detector.dense.peaks import compute_radii, find_peaks
from fsodkit.detector.dense.projection import PrincipalComponents
from fsodkit.detector.oriented_box_coder import encode_oriented_boxes


def create_output(*peaks):
    """Return a 16 × 16 output of 32 px boxes, with a bump at each (row, column, heat)."""
    heat = torch.full((1, 16, 16, 1), 1e-3)
    for row, column, value in peaks:
        heat[0, row - 1 : row + 2, column - 1 : column + 2] = value * 5 / 8
        heat[0, row, column] = value
    return DenseOutput(heat.logit(), torch.zeros(1, 16, 16, 4), torch.zeros(1, 16, 16, 7))


def test_a_bump_gives_one_box_around_its_cell():
    peaks = find_peaks(create_output((5, 7, 0.8)), 0, (64, 64))
    assert peaks.boxes[0].tolist() == pytest.approx([14, 6, 46, 38])
    assert peaks.scores.tolist() == pytest.approx([0.8])


def test_padding_and_an_empty_heatmap_give_no_peak():
    assert len(find_peaks(create_output((12, 12, 0.8)), 0, (40, 40)).boxes) == 0
    assert len(find_peaks(create_output(), 0, (64, 64)).boxes) == 0


def test_a_peak_inside_a_better_one_decays_unless_both_are_narrow():
    output = create_output((5, 5, 0.8), (5, 8, 0.6))
    assert find_peaks(output, 0, (64, 64)).scores[1] == pytest.approx(0.6 * (12 / 16 / 1.1) ** 2)
    slanted = encode_oriented_boxes(torch.tensor([16.0, 16, 38, 7, 45]), torch.tensor([0.0, 0, 32, 32]))
    output.oriented_deltas[:] = slanted
    assert find_peaks(output, 0, (64, 64)).scores[1] == pytest.approx(0.6)


def test_radii_follow_a_counter_clockwise_angle():
    points = torch.tensor([[3.0, -3], [3, 3]])
    radii = compute_radii(points, torch.tensor([[0, 0, 6 * 2**0.5, 2 * 2**0.5, 45]]))
    assert radii[:, 0].tolist() == pytest.approx([1, 3])


def test_principal_components_keep_the_direction_of_most_variance():
    vectors = torch.tensor([[8.0, 1], [-2, 1], [3, 2], [3, 0]])
    components = PrincipalComponents(2, 1, norm=1)
    components.fit(vectors)
    assert components(vectors).abs()[:, 0].tolist() == pytest.approx([2**0.5, 2**0.5, 0, 0], abs=1e-5)
    components.fit(torch.ones(4, 2))
    assert components(torch.ones(1, 2)).tolist() == [[0]]
