import torch

from fsodkit.detector.postprocess import apply_oriented_box_nms
from fsodkit.structures.instances import Instances


def test_slanted_neighbours_survive_but_one_box_with_two_angles_does_not():
    boxes = torch.tensor([[0.0, 0, 60, 60], [8, 8, 68, 68], [1, 0, 61, 60]])
    oriented_boxes = torch.tensor([[30.0, 30, 74, 11, 45], [38, 38, 74, 11, 45], [31, 30, 74, 11, -45]])
    candidates = Instances.from_tensors(boxes, scores=torch.tensor([0.9, 0.8, 0.7]))
    assert apply_oriented_box_nms(candidates, oriented_boxes, 1).boxes[:, 0].tolist() == [0, 8]


def test_a_duplicate_whose_angle_is_20_degrees_off_is_suppressed():
    boxes = torch.tensor([[0.0, 0, 60, 12], [0, -9, 60, 21]])
    oriented_boxes = torch.tensor([[30.0, 6, 60, 12, 0], [30, 6, 60, 12, 20]])
    candidates = Instances.from_tensors(boxes, scores=torch.tensor([0.8, 0.9]))
    assert apply_oriented_box_nms(candidates, oriented_boxes, 1).boxes.tolist() == [[0, -9, 60, 21]]
