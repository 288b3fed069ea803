import numpy as np
import pytest

from fsodkit.review.proposals import compute_uncertainty, propose_areas
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances

IMAGES = [Image("a", "a.png", 1000, 1000), Image("b", "b.png", 80, 60)]
NO_AREAS = Instances.from_boxes()


def create_cluster(x, y, count, score, **columns):
    """Return `count` detections of 20 px, for which an area is 100 px, in the 50 px grid cell at `x`, `y`."""
    return Instances.from_boxes([(x + 10, y + 10, x + 30, y + 30)] * count, scores=score, **columns)


def propose(*clusters, checked=NO_AREAS, **arguments):
    return propose_areas(Instances.concatenate(clusters), IMAGES, checked, 0.5, **arguments)


def test_uncertainty_peaks_at_the_threshold():
    assert compute_uncertainty(np.array([0, 0.2, 0.5, 1]), 0.2) == pytest.approx([0, 1, 0.64**2, 0])


def test_uncertain_areas_come_first_and_do_not_overlap():
    clusters = (
        create_cluster(800, 800, 9, 0.99),
        create_cluster(200, 200, 3, 0.5),
        create_cluster(500, 200, 30, 0.03),
    )
    assert propose(*clusters, count=9).boxes[:, :2].tolist() == [[150, 150], [500, 150], [750, 750]]


def test_area_near_a_checked_one_is_discounted():
    clusters = create_cluster(200, 200, 4, 0.5), create_cluster(800, 800, 3, 0.5)
    assert propose(*clusters).boxes[0, 0] == 150
    assert propose(*clusters, checked=Instances.from_boxes([(0, 150, 140, 300)])).boxes[0, 0] == 750


def test_excluded_box_is_never_overlapped():
    cluster = create_cluster(200, 200, 4, 0.5)
    assert propose(cluster, excluded=Instances.from_boxes([(0, 0, 1000, 151)])).boxes[0, 1] == 200
    assert len(propose(cluster, excluded=Instances.from_boxes([(210, 210, 211, 211)]))) == 0


def test_rare_class_is_weighted_up():
    common = [create_cluster(x, 100, 4, 0.5) for x in range(100, 1000, 200)]
    assert propose(*common, create_cluster(500, 800, 3, 0.5, labels=1)).boxes[0, 1] == 750


def test_area_is_clipped_to_a_small_image():
    areas = propose(create_cluster(0, 0, 1, 0.5, image_indices=1), count=2)
    assert (areas.image_indices.tolist(), areas.boxes.tolist()) == ([1], [[0, 0, 80, 60]])


def test_no_detections_give_no_area():
    assert len(propose()) == 0
