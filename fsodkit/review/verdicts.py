"""Which detections a reviewer's features have settled, and the objects that result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import shapely

from fsodkit.review.features import Feature, Role, stack_boxes
from fsodkit.structures.boxes import Flags, Floats, Ints, compute_centres, compute_iou, compute_sizes
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.spatial_index import compute_group_argmax

_MATCH_IOU = 0.5
_MAX_POINT_OFFSET = 0.3
"""The distance of a matching point from a box's centre, as a fraction of the box's size."""


class SceneDetections:
    """The detections of one scene, with a spatial index."""

    def __init__(self, instances: Instances) -> None:
        self.instances = instances

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self.instances.boxes.T))

    def find_reviewed(self, features: Sequence[Feature]) -> Flags:
        """Return the (N,) mask of the detections that no longer need a verdict.

        These match an example or a reject among `features`, or are centred in a complete area.
        The examples that `find` copied to its result need none either: `features` has their present state.
        """
        is_reviewed = self.instances.origin == Origin.EXAMPLE
        objects = [feature for feature in features if feature.role in (Role.EXAMPLES, Role.REJECTS)]
        polygons = [feature.geometry for feature in features if feature.role == Role.COMPLETE]
        if objects:
            is_reviewed[self.match_boxes(stack_boxes(objects))[1]] = True
        if polygons:
            polygon_rows, rows = self._tree.query(polygons)
            centres = compute_centres(self.instances.boxes[rows])
            is_reviewed[rows[shapely.intersects_xy(np.array(polygons)[polygon_rows], centres)]] = True
        return is_reviewed

    def match_boxes(self, boxes: Floats) -> tuple[Ints, Ints]:
        """Return pairs of indices into the (M, 4) `boxes`, which may be points, and into the detections.

        A box matches only its best detection of each class, so that an adjacent object keeps its own.
        """
        box_rows, rows = self._tree.query(shapely.box(*boxes.T))
        queries = boxes[box_rows]
        candidates = self.instances[rows]
        offsets = np.abs(compute_centres(queries) - compute_centres(candidates.boxes))
        relative_offsets = (offsets / compute_sizes(candidates.boxes).clip(1e-6)).max(1)
        ious = compute_iou(queries, candidates.boxes)
        is_point = ~compute_sizes(queries).any(1)
        pairs = np.flatnonzero(np.where(is_point, relative_offsets <= _MAX_POINT_OFFSET, ious > _MATCH_IOU))
        affinities = np.where(is_point, candidates.scores * (1 - relative_offsets), ious)
        groups = box_rows * (candidates.labels.max(initial=0) + 1) + candidates.labels
        best_pairs = pairs[compute_group_argmax(affinities[pairs], groups[pairs])]
        return box_rows[best_pairs], rows[best_pairs]


def expand_points(objects: Instances, detections: SceneDetections, typical_sizes: Floats) -> Instances:
    """Return `objects` with a box for each point: its matching detection's, else one of the typical size.

    A detection that another object matches too gives its box to no point.

    Args:
        objects: Boxes and points on the scene of `detections`.
        typical_sizes: (class count, 2) width and height in pixels.
    """
    boxes = objects.boxes.copy()
    point_rows = np.flatnonzero(~compute_sizes(boxes).any(1))
    if len(point_rows):
        object_rows, rows = detections.match_boxes(boxes)
        is_exclusive = np.isin(object_rows, point_rows) & (np.bincount(rows)[rows] == 1)
        object_rows = object_rows[is_exclusive]
        rows = rows[is_exclusive]
        half_sizes = typical_sizes[objects.labels[point_rows]] / 2
        boxes[point_rows] += np.hstack([-half_sizes, half_sizes])
        order = np.argsort(detections.instances.scores[rows])  # the last assignment, the best, is kept
        boxes[object_rows[order]] = detections.instances.boxes[rows[order]]
    return replace(objects, boxes=boxes, areas=compute_sizes(boxes).prod(1))


def compute_typical_sizes(instances: Instances, class_count: int) -> Floats:
    """Return the (class_count, 2) median width and height of each class; of all classes if it has no box."""
    sizes = compute_sizes(instances.boxes)
    is_box = sizes.all(1)
    typical_sizes = np.ones((class_count, 2))
    for label in range(class_count if is_box.any() else 0):
        is_selected = is_box & (instances.labels == label)
        typical_sizes[label] = np.median(sizes[is_selected if is_selected.any() else is_box], axis=0)
    return typical_sizes
