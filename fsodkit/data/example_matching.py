"""Removing the detections that the user has marked: as examples, as rejects, or in a complete area."""

from dataclasses import replace

import numpy as np

from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.store import Artifact
from fsodkit.data.complete_areas import find_in_complete_areas, read_complete_polygons
from fsodkit.data.examples import read_points, read_rejects
from fsodkit.structures.boxes import Floats, compute_centres, compute_iou
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import compute_group_argmax, find_intersecting_pairs

_MATCH_IOU = 0.5
_ANY_LABEL = -1


def remove_marked_detections(detections: Dataset, splits: Artifact, min_score: float) -> Instances:
    """Return the instances of `detections` that are not marked in the `splits` artifact of `find`.

    A point marks the detection that holds it and whose centre is nearest. Detections from `min_score` up,
    which the user sees, come first.
    """
    rejects = read_rejects(splits)
    rejects = replace(rejects, labels=np.full(len(rejects), _ANY_LABEL))
    marked = Instances.concatenate([read_splits(splits.path).instances, rejects])
    instances = detections.instances
    if (points := read_points(splits)) is not None:
        marked = _snap_to_detections(marked, points, instances, min_score)
    instances = _remove_best_matches(instances, marked[~marked.ignore], len(detections.classes))
    areas = read_complete_polygons(splits)
    return instances[~find_in_complete_areas(replace(detections, instances=instances), areas)]


def _snap_to_detections(
    marked: Instances, points: Floats, detections: Instances, min_score: float
) -> Instances:
    """Return `marked` with the box of the detection, if any, that each of its (N, 2) `points` marks."""
    boxes = marked.boxes.copy()
    point_rows = np.flatnonzero(~np.isnan(points[:, 0]))
    for indices, detection_rows in find_intersecting_pairs(
        np.tile(points[point_rows], 2),
        detections.boxes,
        marked.image_indices[point_rows],
        detections.image_indices,
    ):
        rows = point_rows[indices]
        labels = marked.labels[rows]
        is_candidate = (labels == _ANY_LABEL) | (labels == detections.labels[detection_rows])
        rows = rows[is_candidate]
        candidates = detections[detection_rows[is_candidate]]
        distances = np.linalg.norm(compute_centres(candidates.boxes) - points[rows], axis=1)
        best_pairs = compute_group_argmax((candidates.scores >= min_score) + 1 / (2 + distances), rows)
        boxes[rows[best_pairs]] = candidates.boxes[best_pairs]
    return replace(marked, boxes=boxes)


def _remove_best_matches(detections: Instances, annotated: Instances, class_count: int) -> Instances:
    """Return `detections` without the best match, in each class, of each `annotated` box.

    Only the best match is removed, so the detection of an adjacent object is kept.
    """
    keep = np.ones(len(detections), bool)
    for annotated_rows, detection_rows in find_intersecting_pairs(
        annotated.boxes, detections.boxes, annotated.image_indices, detections.image_indices
    ):
        ious = compute_iou(annotated.boxes[annotated_rows], detections.boxes[detection_rows])
        best_pairs = compute_group_argmax(
            ious, annotated_rows * class_count + detections.labels[detection_rows]
        )
        matched_pairs = best_pairs[ious[best_pairs] > _MATCH_IOU]
        keep[detection_rows[matched_pairs]] = False
    return detections[keep]
