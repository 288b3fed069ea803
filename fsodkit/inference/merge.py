"""Merging the detections of overlapping windows into one box for each object.

Two windows are comparable only within their intersection, so boxes are matched after clipping both to it:
there, a truncated box and the complete box of one object coincide. Matching is greedy, and an object takes
at most one box from each window, so boxes that one window distinguished are never merged. Detections
that have polygons are matched by those, so adjacent rotated objects, whose boxes overlap, stay apart.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from fsodkit.structures.boxes import (
    OUTWARD,
    Flags,
    Floats,
    Ints,
    compute_areas,
    compute_ioa,
    compute_iou,
    compute_sizes,
    intersect_boxes,
)
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import Geometries, convert_from_shapely, convert_to_shapely
from fsodkit.structures.shapes import build_shapes, find_quadrilaterals
from fsodkit.structures.spatial_index import compute_group_argmax, compute_group_max, find_intersecting_pairs

JITTER_PX = 2.0
"""Tolerance for the variation of a box coordinate between windows, in model pixels."""
EDGE_PX = 8.0
"""Maximum distance between a truncated box and the window's edge, in model pixels."""

_COMPLETE_MATCH_IOU = 0.5
_TRUNCATED_MATCH_IOU = 0.25  # lower, as a fragment of a rotated object has a narrower box than the object
_MIN_SCORE_RATIO = 0.3  # of the group's maximum score: a box below it does not determine the object's extent
_MIN_AREA_FRACTION = 0.7
_CONTAINMENT_IOA = 0.85
_UNMATCHED_SCORE_FACTOR = 0.5  # for a fragment that the adjacent window contained and did not detect


class MergedDetections(NamedTuple):
    """The result of `merge_detections`, with one row for each of M objects."""

    instances: Instances
    source_indices: Ints
    """(M,) index of the input detection that represents the object."""
    is_complete: Flags
    """(M,) whether that detection covers the whole object. If not, its shape is the union of fragments."""
    window_bounds_px: Floats
    """(M, 4) bounds of the windows that detected the object."""


def merge_detections(
    instances: Instances,
    window_indices: Ints,
    windows_px: Floats,
    scale: float = 1.0,
    has_nodata_border: bool = False,
) -> MergedDetections:
    """Merge the detections of each object across windows.

    Args:
        instances: N detections, in scene pixels.
        window_indices: (N,) index in `windows_px` of each detection's window.
        windows_px: (W, 4) window bounds, in scene pixels.
        scale: Model pixels per scene pixel.
        has_nodata_border: Whether a window's valid pixels may end anywhere within its bounds. A box that is
            contained in another window's box is then a fragment of it.
    """
    windows = windows_px[window_indices]
    first, second = _match_pairs(instances, window_indices, windows, scale, has_nodata_border)
    groups = _group_pairs(window_indices, first, second)
    scores = instances.scores
    outward_boxes = instances.boxes * OUTWARD  # the maximum of these is the union
    is_confident = scores >= _MIN_SCORE_RATIO * compute_group_max(scores, groups)
    confident_unions = compute_group_max(np.where(is_confident[:, None], outward_boxes, -np.inf), groups)
    extents = np.maximum(outward_boxes, confident_unions) * OUTWARD
    window_bounds = compute_group_max(windows * OUTWARD, groups) * OUTWARD

    is_complete = ~find_truncated_sides(extents, windows, window_bounds, scale).any(1)
    # A low-scoring box is complete only if it covers the confident fragments.
    is_complete &= is_confident | (compute_ioa(extents, instances.boxes) >= _MIN_AREA_FRACTION)
    areas = np.where(is_confident | is_complete, compute_areas(instances.boxes), 0)
    is_large = areas >= _MIN_AREA_FRACTION * compute_group_max(areas, groups)
    if has_nodata_border:
        is_complete &= is_large

    is_candidate = is_complete | is_large
    priorities = np.where(is_complete, scores + 2, scores)  # a complete box outranks every fragment
    sources = compute_group_argmax(np.where(is_candidate, priorities, -1), groups)
    unions = compute_group_max(outward_boxes, groups)
    merged_boxes = np.where(is_complete[:, None], outward_boxes, unions)[sources] * OUTWARD
    merged_scores = compute_group_max(np.where(is_candidate, scores, 0), groups)[sources]
    merged = replace(
        instances[sources], boxes=merged_boxes, scores=merged_scores, areas=compute_areas(merged_boxes)
    )
    if instances.polygons:
        shapes = convert_to_shapely(merged)
        rows = np.flatnonzero(~is_complete[sources] & ~shapely.is_missing(shapes))
        is_fragment = np.isin(groups, groups[sources[rows]]) & (is_confident | is_candidate)
        shapes[rows] = _unite_fragments(instances[is_fragment], groups[is_fragment], JITTER_PX / scale)
        merged = replace(merged, polygons=convert_from_shapely(shapes))
    return MergedDetections(merged, sources, is_complete[sources], window_bounds[sources])


def rescore_unmatched_fragments(
    merged: MergedDetections, scene_px: Floats, overlap_px: float, scale: float = 1.0
) -> Floats:
    """Return the (M,) scores of `merged`, lowered for truncated boxes that the adjacent window did not match.

    This applies to a fragment within the overlap, which the adjacent window contains with more context. If
    that window has a box of the same class over the fragment, and the fragment's own window has no other box
    for that object, the score is 0. Otherwise it is halved.

    Args:
        scene_px: (4,) scene bounds, in scene pixels.
        overlap_px: Overlap between adjacent windows, in scene pixels.
        scale: Model pixels per scene pixel.
    """
    instances = merged.instances
    boxes = instances.boxes
    window_bounds = merged.window_bounds_px
    is_within_overlap = np.tile(compute_sizes(boxes), 2) <= overlap_px - EDGE_PX / scale
    is_truncated = find_truncated_sides(boxes, window_bounds, scene_px, scale)
    is_fragment = np.asarray((is_truncated & is_within_overlap).any(1))
    scores = np.where(is_fragment, instances.scores * _UNMATCHED_SCORE_FACTOR, instances.scores)
    fragments = np.flatnonzero(is_fragment)
    padded_boxes = boxes + OUTWARD * JITTER_PX / scale
    shapes = convert_to_shapely(instances)
    for fragment_indices, other_rows in find_intersecting_pairs(
        boxes[fragments], padded_boxes, instances.labels[fragments], instances.labels
    ):
        rows = fragments[fragment_indices]
        is_other_window = compute_ioa(window_bounds[rows], window_bounds[other_rows]) < 1
        is_covered = compute_ioa(boxes[rows], padded_boxes[other_rows]) >= _MIN_AREA_FRACTION
        pairs = is_covered & is_other_window & _has_shapes(shapes, rows, other_rows)
        fragment_shapes = shapely.intersection(shapes[rows[pairs]], shapely.box(*boxes[rows[pairs]].T))
        _, ioa, _ = _compare_shapes(
            fragment_shapes, _pad_shapes(shapes[other_rows[pairs]], JITTER_PX / scale)
        )
        is_covered[pairs] = ioa >= _MIN_AREA_FRACTION
        is_outscored = instances.scores[other_rows] >= _UNMATCHED_SCORE_FACTOR * instances.scores[rows]
        scores[rows[is_other_window & is_covered & is_outscored & ~is_fragment[other_rows]]] = 0
    return scores


def find_truncated_sides(
    boxes: Floats, windows: Floats | Ints, outer_bounds: Floats | Ints, scale: float
) -> Flags:
    """Return the (N, 4) mask of box sides at a window edge that `outer_bounds` extends beyond."""
    is_at_edge = (windows - boxes) * OUTWARD <= EDGE_PX / scale
    is_interior_edge = (outer_bounds - windows) * OUTWARD > 0
    return is_at_edge & is_interior_edge


def _match_pairs(
    instances: Instances, window_indices: Ints, windows: Floats, scale: float, has_nodata_border: bool
) -> tuple[Ints, Ints]:
    """Return the index pairs of detections that may be one object, by descending confidence."""
    padding = OUTWARD * JITTER_PX / scale
    boxes = instances.boxes + padding
    shapes = convert_to_shapely(instances)
    batches = []
    for first, second in find_intersecting_pairs(boxes, boxes, instances.labels, instances.labels):
        is_cross_window = window_indices[first] < window_indices[second]
        first = first[is_cross_window]
        second = second[is_cross_window]
        overlaps = intersect_boxes(windows[first], windows[second]) + padding
        first_boxes = intersect_boxes(boxes[first], overlaps)
        second_boxes = intersect_boxes(boxes[second], overlaps)
        iou = compute_iou(first_boxes, second_boxes)
        ioa = np.maximum(compute_ioa(first_boxes, second_boxes), compute_ioa(second_boxes, first_boxes))
        pairs = _has_shapes(shapes, first, second)
        first_shapes, second_shapes = (
            shapely.intersection(
                _pad_shapes(shapes[rows[pairs]], JITTER_PX / scale), shapely.box(*overlaps[pairs].T)
            )
            for rows in (first, second)
        )
        iou[pairs], first_ioa, second_ioa = _compare_shapes(first_shapes, second_shapes)
        ioa[pairs] = np.maximum(first_ioa, second_ioa)
        is_truncated = find_truncated_sides(instances.boxes[first], windows[first], windows[second], scale)
        is_truncated |= find_truncated_sides(instances.boxes[second], windows[second], windows[first], scale)
        is_match = iou >= np.where(is_truncated.any(1), _TRUNCATED_MATCH_IOU, _COMPLETE_MATCH_IOU)
        if has_nodata_border:
            is_match |= ioa >= _CONTAINMENT_IOA
        confidences = iou * np.minimum(instances.scores[first], instances.scores[second])
        areas = compute_areas(first_boxes)
        batches.append([column[is_match] for column in (first, second, confidences, areas)])
    first, second, confidences, areas = map(np.concatenate, zip(*batches, strict=True))
    order = np.lexsort((second, first, -areas, -confidences))
    return first[order], second[order]


def _has_shapes(shapes: Geometries, first: Ints, second: Ints) -> Flags:
    return ~shapely.is_missing(shapes[first]) & ~shapely.is_missing(shapes[second])


def _pad_shapes(shapes: Geometries, distance: float) -> Geometries:
    return shapely.buffer(shapes, distance, join_style="mitre")


def _compare_shapes(first: Geometries, second: Geometries) -> tuple[Floats, Floats, Floats]:
    """Return the (P,) IoU of each pair, and its intersection over the area of `first` and of `second`."""
    intersections = shapely.area(shapely.intersection(first, second))
    first_areas = shapely.area(first).clip(1e-12)
    second_areas = shapely.area(second).clip(1e-12)
    iou = intersections / (first_areas + second_areas - intersections)
    return iou, intersections / first_areas, intersections / second_areas


def _unite_fragments(fragments: Instances, groups: Ints, gap_px: float) -> Geometries:
    """Return one shape for each of the (N,) `groups`, in ascending order.

    Oriented boxes give a minimum rectangle. Polygons give their union, with gaps up to `gap_px` closed.
    """
    order = np.lexsort((-compute_areas(fragments.boxes), groups))
    fragments = fragments[order]
    all_shapes = build_shapes(fragments)
    _, starts = np.unique(groups[order], return_index=True)
    united = all_shapes[starts]
    for index, rows in enumerate(np.split(np.arange(len(order)), starts)[1:]):
        shapes = all_shapes[rows]
        if not find_quadrilaterals(shapes).all():
            closed = _pad_shapes(shapely.union_all(_pad_shapes(shapes, gap_px)), -gap_px)
            united[index] = shapely.union_all([closed, *shapes]).simplify(gap_px / 8)
            continue
        # The angle of a small fragment is unreliable, so one counts only if it extends the larger ones.
        extents = np.maximum.accumulate(fragments.boxes[rows] * OUTWARD)
        is_needed = np.r_[True, np.diff(extents, axis=0).max(1) > gap_px]
        if is_needed.sum() > 1:
            visible = shapely.intersection(shapes, shapely.box(*fragments.boxes[rows].T))
            rectangle = shapely.oriented_envelope(shapely.union_all(visible[is_needed]))
            united[index] = rectangle if rectangle.area else united[index]
    return united


def _group_pairs(window_indices: Ints, first: Ints, second: Ints) -> Ints:
    """Return each detection's group, after merging in order each pair whose groups share no window."""
    windows = window_indices.tolist()
    groups = list(range(len(windows)))
    members: dict[int, dict[int, int]] = {}  # group -> window -> row
    for first_row, second_row in zip(first.tolist(), second.tolist(), strict=True):
        first_group = groups[first_row]
        second_group = groups[second_row]
        if first_group == second_group:
            continue
        first_members = members.get(first_group) or {windows[first_row]: first_row}
        second_members = members.get(second_group) or {windows[second_row]: second_row}
        if first_members.keys().isdisjoint(second_members):
            for row in second_members.values():
                groups[row] = first_group
            first_members.update(second_members)
            members[first_group] = first_members
            members.pop(second_group, None)
    return np.array(groups, np.int64)
