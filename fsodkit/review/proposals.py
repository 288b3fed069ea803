"""Where checking teaches the model most: small areas dense in uncertain detections, far from checked ones."""

from collections.abc import Sequence

import numpy as np

from fsodkit.structures.boxes import Floats, Ints, compute_areas, compute_centres, intersect_boxes
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_intersecting_pairs

AREA_SIZE_OBJECTS = 5
"""The side of a proposed area, in multiples of a typical object's size."""

_MIN_AREA_SIZE_PX = 48
_SIZE_SAMPLE_COUNT = 10
_MAX_CANDIDATES = 1000
_MAX_CHECKED_FRACTION = 0.1
_DIVERSITY_RADIUS_AREAS = 3
_CLASS_BALANCE_EXPONENT = 0.5


def compute_area_size(detections: Instances, min_score: float) -> float:
    """Return the side in pixels of an area to check, from the confident `detections`, or else the best."""
    if not len(detections):
        return _MIN_AREA_SIZE_PX
    count = max(_SIZE_SAMPLE_COUNT, int((detections.scores >= min_score).sum()))
    boxes = detections.boxes[np.argsort(-detections.scores)[:count]]
    return max(_MIN_AREA_SIZE_PX, AREA_SIZE_OBJECTS * float(np.sqrt(np.median(compute_areas(boxes)))))


def compute_uncertainty(scores: Floats, min_score: float) -> Floats:
    """Return a weight for each of the (N,) `scores`: 1 at the threshold `min_score`, and 0 at 0 and at 1.

    It is the squared variance of the verdict, with the odds scaled so that the threshold has even odds.
    The square keeps the many very low scores from outweighing the few near the threshold.
    """
    threshold = np.clip(min_score, 0.01, 0.99)
    positive = scores * (1 - threshold)
    probabilities = positive / (positive + (1 - scores) * threshold)
    return (4 * probabilities * (1 - probabilities)) ** 2


def propose_areas(
    detections: Instances,
    images: Sequence[Image],
    checked: Instances,
    min_score: float,
    count: int = 1,
    excluded: Instances | None = None,
) -> Instances:
    """Return up to `count` areas to check completely, the most informative first.

    An area's value is the uncertainty of its detections, with rare classes weighted up. It is discounted
    near the checked areas and the earlier proposals, which it would resemble.

    Args:
        detections: The detections that have no verdict, of every score.
        images: The images that `image_indices` refer to.
        checked: The areas that have been checked or skipped, as boxes.
        min_score: The score threshold.
        excluded: Boxes that no area may overlap at all, such as sample plots.
    """
    size_px = compute_area_size(detections, min_score)
    weights = compute_uncertainty(detections.scores, min_score)
    class_weights = np.bincount(detections.labels, weights).clip(1) ** -_CLASS_BALANCE_EXPONENT
    weights *= class_weights[detections.labels]
    candidates = _list_candidates(detections, weights, images, size_px)
    if excluded is not None:
        groups = candidates.image_indices, excluded.image_indices
        pairs = find_intersecting_pairs(candidates.boxes, excluded.boxes, *groups)
        candidates = candidates[~np.isin(range(len(candidates)), np.concatenate([rows for rows, _ in pairs]))]
    discounts = np.ones(len(candidates))
    for box, image_index in zip(checked.boxes, checked.image_indices, strict=True):
        discounts = np.minimum(discounts, _compute_discounts(candidates, box, image_index, size_px))
    rows: list[int] = []
    while len(rows) < count and (values := candidates.scores * discounts).any():
        row = int(values.argmax())
        rows.append(row)
        discounts = np.minimum(
            discounts,
            _compute_discounts(candidates, candidates.boxes[row], candidates.image_indices[row], size_px),
        )
    return candidates[np.array(rows, int)]


def _list_candidates(
    detections: Instances, weights: Floats, images: Sequence[Image], size_px: float
) -> Instances:
    """Return the heaviest squares of `size_px` on a grid of half that stride, scored by weight."""
    stride_px = size_px / 2
    image_sizes = np.array([(image.width, image.height) for image in images])
    shape = (len(images), *(image_sizes.max(0) // stride_px + 2).astype(int))
    cells = (compute_centres(detections.boxes) // stride_px).astype(int)
    # A square covers 2 × 2 cells and is identified by its last, so each cell is in four squares.
    keys = [
        np.ravel_multi_index((detections.image_indices, *(cells + offset).T), shape, mode="clip")
        for offset in ((0, 0), (0, 1), (1, 0), (1, 1))
    ]
    unique_keys, inverse = np.unique(np.concatenate(keys), return_inverse=True)
    totals = np.bincount(inverse, np.tile(weights, 4))
    best = np.argsort(-totals, kind="stable")[:_MAX_CANDIDATES]
    image_indices, *last_cells = np.unravel_index(unique_keys[best], shape)
    sizes = image_sizes[image_indices]
    corners = ((np.column_stack(last_cells) - 1) * stride_px).clip(0, (sizes - size_px).clip(0))
    boxes = np.hstack([corners, np.minimum(corners + size_px, sizes)]).round()
    return Instances.from_boxes(boxes, image_indices=image_indices, scores=totals[best])


def _compute_discounts(candidates: Instances, box: Floats, image_index: int | Ints, size_px: float) -> Floats:
    """Return a factor for each candidate: 0 if it overlaps `box`, and rising to 1 with its distance."""
    overlaps = compute_areas(intersect_boxes(candidates.boxes, box)) / compute_areas(candidates.boxes)
    centres = compute_centres(candidates.boxes)
    distances = np.hypot(*(centres - centres.clip(box[:2], box[2:])).T)
    factors = 0.5 + 0.5 * (distances / (_DIVERSITY_RADIUS_AREAS * size_px)).clip(max=1)
    factors[overlaps > _MAX_CHECKED_FRACTION] = 0
    return np.where(candidates.image_indices == image_index, factors, 1)
