"""An addition to ST-FSOD: refining mined pseudo-labels with a segmenter's masks.

Trained on its own boxes, a detector drifts, until its boxes hold a part of an object or two halves. Masks do
not depend on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fsodkit.detector.segmenter import Segmenter
from fsodkit.methods.mining import MIN_CANDIDATE_SCORE, filter_candidates
from fsodkit.methods.outlines import (
    load_segmenter,
    segment_objects,
    segment_shots,
    snap_boxes,
    stretch_to_boxes,
)
from fsodkit.runtime.device import Runtime
from fsodkit.structures.boxes import Ints
from fsodkit.structures.instances import Instances, ShapeSource
from fsodkit.structures.oriented_boxes import compute_minimum_rectangles
from fsodkit.structures.polygons import Polygons
from fsodkit.training.images import LabelledImage, Shot

_MIN_SEGMENTED_SCORE = 0.5
_MASKS_PER_ROUND = 2000
"""On a CPU with bf16."""
_MIN_ELONGATION = 1.5
"""The minimum rectangle of a mask that is less elongated has no reliable angle."""


@dataclass(frozen=True)
class MaskRefiner:
    """Applies `refine_candidates` with the segmenter `weights`, which is loaded when it is first needed."""

    weights: str
    shots: Sequence[Shot]
    """Of the novel classes."""
    runtime: Runtime

    def refine(self, images: Sequence[LabelledImage], candidates: Sequence[Instances]) -> list[Instances]:
        """Return the refined `candidates` of each of `images`; with no segmenter, they are unchanged."""
        is_needed = any((part.scores >= _MIN_SEGMENTED_SCORE).any() for part in candidates)
        if not (is_needed and self._segmentation):
            return list(candidates)
        segmenter, box_ratios = self._segmentation
        return refine_candidates(segmenter, images, candidates, box_ratios, self.runtime.work_budget)

    @cached_property
    def _segmentation(self) -> tuple[Segmenter, dict[int, float]] | None:
        """The segmenter, and the `box_ratios` of the classes that it suits."""
        segmenter = load_segmenter(self.runtime, self.weights)
        return (segmenter, segment_shots(self.shots, segmenter).box_ratios) if segmenter else None


def refine_candidates(
    segmenter: Segmenter,
    images: Sequence[LabelledImage],
    candidates: Sequence[Instances],
    box_ratios: dict[int, float],
    work_budget: float,
) -> list[Instances]:
    """Return the `candidates` of each of `images`, with the best moved towards their masks.

    The others of the classes in `box_ratios`, and those whose masks disagree, get the lowest score.

    Args:
        box_ratios: As in `ShotMasks`. Other classes are unchanged.
    """
    merged = Instances.concatenate(candidates)
    image_indices = np.repeat(np.arange(len(images)), [len(part) for part in candidates])
    is_suited = np.isin(merged.labels, list(box_ratios))
    rows = np.flatnonzero(is_suited & (merged.scores >= _MIN_SEGMENTED_SCORE))
    rows = rows[_rank_by_class(merged[rows])[: round(_MASKS_PER_ROUND * work_budget)]]
    if not len(rows):
        return list(candidates)
    hulls = segment_objects(segmenter, images, merged[rows], image_indices[rows], box_ratios)
    boxes, agrees, factors = snap_boxes(merged.boxes[rows], hulls)
    rows = rows[agrees]
    outlines = Polygons.from_rings(stretch_to_boxes(hulls[agrees], boxes[agrees]))
    sides = compute_minimum_rectangles(outlines)[:, 2:4]
    snapped = Instances.from_boxes(
        boxes[agrees],
        outlines,
        scores=merged.scores[rows] * factors[agrees],
        labels=merged.labels[rows],
        image_indices=image_indices[rows],
        shape_sources=ShapeSource.SEGMENTER * (sides.max(1) >= _MIN_ELONGATION * sides.min(1)),
    )
    scores = np.where(is_suited, MIN_CANDIDATE_SCORE, merged.scores)
    others = replace(merged, scores=scores, image_indices=image_indices)
    refined = Instances.concatenate([snapped, others[np.delete(np.arange(len(others)), rows)]])
    return list(map(filter_candidates, refined.split_by_image(len(images)), images, strict=True))


def _rank_by_class(instances: Instances) -> Ints:
    """Return the rows of `instances`: each class's best, then each class's second best, and so on."""
    order = np.lexsort((-instances.scores, instances.labels))
    labels = instances.labels[order]
    return order[np.argsort(np.arange(len(order)) - labels.searchsorted(labels), kind="stable")]
