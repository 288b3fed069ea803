"""Excluding `find`'s examples, and everything outside an area of interest, from scoring."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from fsodkit.evaluation.matching import VocMatcher
from fsodkit.evaluation.overlap import BOX_OVERLAP, OverlapMeasure
from fsodkit.structures.boxes import Flags, compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.spatial_index import compute_group_argmax

_MATCH_IOU = 0.5


def exclude_examples(
    detections: Instances, ground_truth: Dataset, measure: OverlapMeasure = BOX_OVERLAP
) -> tuple[Instances, Dataset]:
    """Return both without the examples among `detections`, their objects, and other detections of those."""
    examples = detections[detections.origin == Origin.EXAMPLE]
    if not len(examples):
        return detections, ground_truth
    objects = ground_truth.instances
    is_object_scored = np.ones(len(objects), bool)
    # An example may have been drawn as a box, whatever shape it has now.
    example_measure = measure if measure.geometry == "point" else BOX_OVERLAP
    for example_rows, object_rows, iou, _ in example_measure.find_overlaps(examples, objects):
        iou[objects.ignore[object_rows]] = 0
        best = compute_group_argmax(iou, example_rows)
        is_object_scored[object_rows[best[iou[best] >= _MATCH_IOU]]] = False
    outputs = detections[detections.origin != Origin.EXAMPLE]
    return _apply_masks(outputs, np.ones(len(outputs), bool), ground_truth, is_object_scored, measure)


def restrict_to_aoi(
    detections: Instances,
    ground_truth: Dataset,
    aois_px: Sequence[shapely.Geometry],
    measure: OverlapMeasure = BOX_OVERLAP,
) -> tuple[Instances, Dataset]:
    """Return both with only what is centred in `aois_px`, which has a geometry for each image."""
    geometries = np.array(aois_px, object)
    shapely.prepare(geometries)

    def is_inside(instances: Instances) -> Flags:
        centres = compute_centres(instances.boxes)
        return shapely.intersects_xy(geometries[instances.image_indices], centres)

    objects = ground_truth.instances
    return _apply_masks(
        detections, is_inside(detections), ground_truth, is_inside(objects) | objects.ignore, measure
    )


def _apply_masks(
    detections: Instances,
    is_detection_scored: Flags,
    ground_truth: Dataset,
    is_object_scored: Flags,
    measure: OverlapMeasure,
) -> tuple[Instances, Dataset]:
    """Apply the two masks. A detection that matches an object follows it, so no pair is separated."""
    numbered = replace(detections, ids=np.arange(len(detections)))
    matcher = VocMatcher(numbered, ground_truth.instances, len(ground_truth.classes), measure)
    is_matched = matcher.same_class.iou >= _MATCH_IOU
    is_scored = is_detection_scored.copy()
    object_indices = matcher.same_class.object_indices[is_matched]
    is_match_scored = is_object_scored[~ground_truth.instances.ignore][object_indices]
    is_scored[matcher.detections.ids[is_matched]] = is_match_scored
    return detections[is_scored], replace(ground_truth, instances=ground_truth.instances[is_object_scored])
