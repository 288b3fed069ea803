"""Dividing crowded images so that a COCO evaluator's dense IoU matrices stay small, with the same result."""

from dataclasses import replace

import numpy as np

from fsodkit.structures.boxes import Ints, compute_iou
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_intersecting_pairs, label_connected_components

MAX_PAIR_COUNT = 4_000_000
"""Detections times objects in one image, above which the images are divided."""
ROWS_PER_PART = 1000
_MIN_MATCH_IOU = 0.499
"""Just under the lowest threshold, whatever the evaluator's rounding."""


def partition_images(detections: Instances, objects: Instances) -> tuple[Instances, Instances]:
    """Return both with each image divided into parts, as new images, that no possible match crosses.

    Scores become ranks, so that ties keep their order across the parts. A crowd region, which any number of
    detections may match, is copied to every part that it touches.
    """
    image_count = 1 + max(detections.image_indices.max(initial=0), objects.image_indices.max(initial=0))
    detection_counts = np.bincount(detections.image_indices, minlength=image_count)
    object_counts = np.bincount(objects.image_indices, minlength=image_count)
    if (detection_counts * object_counts).max() <= MAX_PAIR_COUNT:
        return detections, objects
    crowds = objects[objects.ignore]
    objects = objects[~objects.ignore]

    components = _find_components(detections, objects)
    images = np.concatenate([detections.image_indices, objects.image_indices])
    _, first_rows, component_indices, sizes = np.unique(
        images * len(images) + components, return_index=True, return_inverse=True, return_counts=True
    )
    # Consecutive components of one image share a part. The image's index keeps images apart.
    parts = ((sizes.cumsum() - sizes) // ROWS_PER_PART + images[first_rows])[component_indices]
    detection_parts = parts[: len(detections)]

    touching = [
        np.column_stack([crowd_rows, detection_parts[detection_rows]])
        for detection_rows, crowd_rows in find_intersecting_pairs(
            detections.boxes, crowds.boxes, detections.image_indices, crowds.image_indices
        )
    ]
    crowd_rows, crowd_parts = np.unique(np.concatenate(touching), axis=0).T
    ranks = np.argsort(np.lexsort((detections.image_indices, -detections.scores)))
    return (
        replace(detections, image_indices=detection_parts, scores=1 - ranks / len(ranks)),
        Instances.concatenate(
            [
                replace(objects, image_indices=parts[len(detections) :]),
                replace(crowds[crowd_rows], image_indices=crowd_parts),
            ]
        ),
    )


def _find_components(detections: Instances, objects: Instances) -> Ints:
    """Return a component for each detection and then each object, in the graph of their possible matches."""
    edges = []
    for detection_rows, object_rows in find_intersecting_pairs(
        detections.boxes, objects.boxes, detections.image_indices, objects.image_indices
    ):
        may_match = (
            compute_iou(detections.boxes[detection_rows], objects.boxes[object_rows]) >= _MIN_MATCH_IOU
        )
        edges.append(np.column_stack([detection_rows, len(detections) + object_rows])[may_match])
    first, second = np.concatenate(edges).T
    return label_connected_components(len(detections) + len(objects), first, second)
