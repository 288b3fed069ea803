"""Box intersection queries, and the group reductions and connected components over their results."""

from collections.abc import Iterator

import numpy as np
import shapely
from numpy.typing import NDArray

from fsodkit.structures.boxes import Flags, Floats, Ints, compute_iou
from fsodkit.structures.instances import Instances

_QUERY_BATCH_SIZE = 2048


def find_intersecting_pairs(
    first_boxes: Floats, second_boxes: Floats, first_groups: Ints, second_groups: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """Yield batches of index pairs of boxes that are in the same group and intersect or touch.

    There is always at least one batch, and all the pairs of one first box are in the same batch.

    Args:
        first_boxes: (N, 4) boxes, which the first array of each batch indexes.
        second_boxes: (M, 4) boxes, which the second array indexes.
        first_groups: (N,) group of each first box, such as its image index or its class index.
        second_groups: (M,) group of each second box.
    """
    # Each group is offset along x, so that one spatial index holds them all.
    group_stride = np.ptp(np.concatenate([first_boxes.ravel(), second_boxes.ravel(), [0]])) + 1

    def build_polygons(boxes: Floats, groups: Ints) -> NDArray[np.object_]:
        offsets = groups * group_stride
        return shapely.box(boxes[:, 0] + offsets, boxes[:, 1], boxes[:, 2] + offsets, boxes[:, 3])

    tree = shapely.STRtree(build_polygons(second_boxes, second_groups))
    for start in range(0, max(len(first_boxes), 1), _QUERY_BATCH_SIZE):
        rows = slice(start, start + _QUERY_BATCH_SIZE)
        first_indices, second_indices = tree.query(build_polygons(first_boxes[rows], first_groups[rows]))
        yield first_indices + start, second_indices


def find_overlapping(instances: Instances, others: Instances) -> Flags:
    """Return the (N,) mask of `instances` whose IoU with one of `others` in the same image exceeds 0.5."""
    is_overlapping = np.zeros(len(instances), bool)
    for rows, other_rows in find_intersecting_pairs(
        instances.boxes, others.boxes, instances.image_indices, others.image_indices
    ):
        iou = compute_iou(instances.boxes[rows], others.boxes[other_rows])
        is_overlapping[rows[iou > 0.5]] = True
    return is_overlapping


def compute_group_max(values: Floats, groups: Ints) -> Floats:
    """Return, for each row of the (N, ...) `values`, the maximum of its group. (N,) `groups` are below N."""
    maxima = np.full(values.shape, -np.inf)
    np.maximum.at(maxima, groups, values)
    return maxima[groups]


def compute_group_argmax(values: Floats, groups: Ints) -> Ints:
    """Return the index of each group's maximum in the (N,) `values`, sorted by group. Ties take the first."""
    order = np.lexsort((-values, groups))
    _, group_starts = np.unique(groups[order], return_index=True)
    return order[group_starts]


def label_connected_components(node_count: int, first: Ints, second: Ints) -> Ints:
    """Return the (node_count,) lowest node index in each node's connected component.

    `first` and `second` are the (E,) endpoints of the undirected edges.
    """
    roots = np.arange(node_count)
    while (roots[first] != roots[second]).any():
        endpoint_roots = np.stack([roots[first], roots[second]])
        np.minimum.at(roots, endpoint_roots.max(0), endpoint_roots.min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
