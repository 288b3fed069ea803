import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.detector.oriented_box_coder import decode_oriented_boxes, encode_oriented_boxes
from tests.structures.test_oriented_boxes import compute_shape_iou, convert_to_shapes, draw_oriented_boxes


def encode(oriented_boxes):
    boxes = torch.tensor(shapely.bounds(convert_to_shapes(oriented_boxes))).float()
    return encode_oriented_boxes(torch.tensor(oriented_boxes).float(), boxes), boxes


@given(st.integers(0, 10_000))
def test_decoding_inverts_encoding(seed):
    oriented_boxes = draw_oriented_boxes(np.random.default_rng(seed), 20)
    oriented_boxes[:5, 3] = oriented_boxes[:5, 2]
    decoded = decode_oriented_boxes(*encode(oriented_boxes))
    assert compute_shape_iou(convert_to_shapes(decoded), convert_to_shapes(oriented_boxes)).min() > 0.999


@pytest.mark.parametrize("height", [5, 20])
def test_deltas_are_continuous_and_independent_of_the_parametrization(height):
    angles = np.arange(0, 361.0)
    deltas, _ = encode(np.array([[0, 0, 20, height, angle] for angle in angles]))
    swapped, _ = encode(np.array([[0, 0, height, 20, angle + 90] for angle in angles]))
    torch.testing.assert_close(deltas, swapped, atol=1e-4, rtol=0)
    assert deltas.diff(dim=0).abs().max() < 0.08


def test_zero_deltas_give_the_box():
    decoded = decode_oriented_boxes(torch.zeros(2, 7), torch.tensor([[0.0, 0, 4, 10], [0, 0, 6, 6]]))
    torch.testing.assert_close(decoded, torch.tensor([[2.0, 5, 4, 10, 0], [3, 3, 6, 6, 0]]))
