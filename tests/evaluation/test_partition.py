import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsodkit.evaluation import partition
from fsodkit.evaluation.coco import compute_coco_ap
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import label_connected_components


def sample_boxes(rng, count, **columns):
    """Return dense boxes on a coarse grid, so that IoUs tie and detections compete for objects."""
    corners = 2 * rng.integers(0, 8, (count, 2))
    boxes = np.hstack([corners, corners + 2 * rng.integers(3, 6, (count, 2))])
    return Instances.from_boxes(
        boxes, image_indices=rng.integers(0, 2, count), labels=rng.integers(0, 2, count), **columns
    )


@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
@settings(max_examples=15)
@given(seed=st.integers(0, 10_000))
def test_partitioning_preserves_ap(engine, seed):
    rng = np.random.default_rng(seed)
    detections = sample_boxes(rng, 120, scores=rng.integers(1, 6, 120) / 5)
    objects = sample_boxes(rng, 30, ignore=rng.random(30) < 0.1)
    expected = compute_coco_ap(detections, objects, 2, None, "pycocotools")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition, "MAX_PAIR_COUNT", 0)
        patch.setattr(partition, "ROWS_PER_PART", 4)
        assert len(np.unique(partition.partition_images(detections, objects)[0].image_indices)) > 4
        assert compute_coco_ap(detections, objects, 2, None, engine) == pytest.approx(expected, abs=1e-9)


def test_partitioning_bounds_iou_matrix_size_for_20_000_objects():
    corners = 20 * np.stack(np.divmod(np.arange(20_000), 150), 1)
    objects = Instances.from_boxes(np.hstack([corners, corners + 16]))
    detections = Instances.from_boxes(np.repeat(objects.boxes, 2, 0), scores=[0.9, 0.5] * 20_000)
    partitioned_detections, partitioned_objects = partition.partition_images(detections, objects)
    detection_counts = np.bincount(partitioned_detections.image_indices)
    object_counts = np.bincount(partitioned_objects.image_indices)
    assert (detection_counts * object_counts).max() < 300_000
    assert compute_coco_ap(detections, objects, 1, None, "hotcoco").tolist() == [[1] * 10]


def test_connected_components_are_labelled_with_their_lowest_node():
    first = np.array([5, 3, 6, 1, 2])
    second = np.array([3, 6, 1, 5, 4])
    assert label_connected_components(7, first, second).tolist() == [0, 1, 2, 1, 2, 1, 1]
