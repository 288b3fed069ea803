import numpy as np
import pytest
import torch

from fsodkit.detector.targets import Targets
from fsodkit.methods import mask_refinement
from fsodkit.methods.mining import add_pseudo_labels
from fsodkit.methods.outlines import UNIT_CIRCLE, stretch_to_boxes
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from tests.tiny_model import draw_squares


@pytest.fixture
def refine(monkeypatch):
    """Refines the candidates of one image, whose every mask is the nearer of two ellipses."""
    objects = np.array([[0.0, 0, 40, 20], [60, 60, 90, 90]])

    def segment_hulls(segmenter, images, boxes, image_indices):
        masks = objects[np.abs(boxes[:, None] - objects).sum(2).argmin(1)]
        return stretch_to_boxes(np.stack([UNIT_CIRCLE] * len(boxes)), masks)

    def run(boxes, scores, labels=0, work_budget=1):
        candidates = [Instances.from_boxes(boxes, scores=scores, labels=labels)]
        return mask_refinement.refine_candidates(
            None, [draw_squares()], candidates, {0: 1, 1: 1}, work_budget
        )[0]

    monkeypatch.setattr("fsodkit.methods.outlines.segment_hulls", segment_hulls)
    return run


def test_the_two_halves_of_an_object_become_one_box(refine):
    refined = refine([[0, 0, 20, 20], [20, 0, 40, 20]], [0.9, 0.8])
    assert refined.boxes.tolist() == [[0, 0, 36, 20]]
    assert refined.scores == pytest.approx([0.9 * 0.9])


def test_a_candidate_without_an_agreeing_mask_is_demoted_unless_its_class_is_not_segmented(refine):
    boxes = [[0, 40, 10, 50], [0, 0, 36, 20], [60, 60, 88, 88]]
    refined = refine(boxes, [0.9, 0.45, 0.8], [0, 0, 2])
    scores = dict(zip(map(tuple, refined.boxes.tolist()), refined.scores, strict=True))
    assert [scores[tuple(box)] for box in boxes] == pytest.approx([0.3, 0.3, 0.8])


def test_each_class_gets_a_share_of_the_masks(refine):
    boxes = [[0, 0, 40, 20], [0, 1, 40, 20], [60, 60, 90, 90]]
    refined = refine(boxes, [0.8, 0.75, 0.6], [0, 0, 1], 2 / mask_refinement._MASKS_PER_ROUND)
    assert refined.scores == pytest.approx([0.96, 0.72])


def test_only_an_elongated_mask_trains_the_oriented_box(refine):
    image = add_pseudo_labels(
        draw_squares(), refine([[0, 0, 40, 20], [60, 60, 90, 90]], [0.8, 0.7]), np.zeros(1)
    )
    targets = Targets.from_samples([Sample(image.read(), image.instances)], 0, torch.device("cpu"))
    elongated, circular = targets.oriented_boxes[0]
    assert elongated[:2].tolist() == pytest.approx([20, 10]) and circular.isnan().all()
