"""Outlines of objects that have only a box, from a segmenter's masks.

A rotated box cannot be derived from a box alone, so augmentation needs each example's shape. And ten boxes
cannot teach extent, so the pseudo-labels take theirs from masks.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fsodkit.detector.segmenter import ImageSource, Masks, Segmenter
from fsodkit.errors import InputError
from fsodkit.runtime.device import Runtime
from fsodkit.settings.geometry import NO_SEGMENTER
from fsodkit.structures.boxes import (
    Flags,
    Floats,
    Ints,
    compute_areas,
    compute_centres,
    compute_iou,
    compute_sizes,
)
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.oriented_boxes import compute_oriented_boxes
from fsodkit.structures.polygons import Polygons
from fsodkit.training.images import LabelledImage, Shot

log = logging.getLogger(__name__)

_VERTEX_COUNT = 16
_ANGLES = np.linspace(0, 2 * np.pi, _VERTEX_COUNT, endpoint=False)
UNIT_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
"""(16, 2) vertices, clockwise in the image."""
_MIN_MASK_IOU = 0.5
_MAX_SEGMENTED_SHOTS = 100
_MIN_AGREEMENT = 0.4
"""The IoU of a detection with its mask's box under which the mask is not used."""
_AGREEMENT_FACTORS = (0.3, 0.7), (0.6, 1.2)
"""Two such IoUs, and what they multiply the detection's score by."""
_MASK_WEIGHT = 0.8


class ShotMasks(NamedTuple):
    """What the segmenter makes of the examples."""

    outlines: dict[int, Floats]
    """The (16, 2) hull, by id, of each example that has no polygon and whose mask agrees with its box."""
    box_ratios: dict[int, float]
    """For each class whose masks mostly agree with their boxes, the median ratio of a box's side to its
    mask's: how loosely the user draws."""


def load_segmenter(runtime: Runtime, weights: str) -> Segmenter | None:
    """Return the segmenter `weights`, unless that is "none" or cannot be loaded."""
    try:
        return None if weights == NO_SEGMENTER else Segmenter(runtime, weights)
    except InputError as error:
        log.warning("%s Training continues with boxes alone, which is less accurate.", error)
        return None


def compute_bounds(vertices: Floats) -> Floats:
    """Return the (N, 4) bounding boxes of (N, V, 2) `vertices`."""
    return np.hstack([vertices.min(1), vertices.max(1)])


def stretch_to_boxes(vertices: Floats, boxes: Floats) -> Floats:
    """Return (N, V, 2) `vertices`, scaled and moved so that their bounds are the (N, 4) `boxes`."""
    bounds = compute_bounds(vertices)
    scales = compute_sizes(boxes) / compute_sizes(bounds).clip(1e-6)
    return (vertices - bounds[:, None, :2]) * scales[:, None] + boxes[:, None, :2]


def segment_hulls(
    segmenter: Segmenter, images: Sequence[LabelledImage], boxes: Floats, image_indices: Ints
) -> Floats:
    """Return the (N, 16, 2) extreme points of the mask of each of (N, 4) `boxes`; zeros for an empty mask.

    Only a mask's largest connected component counts.
    """
    sizes = np.array([(image.width, image.height) for image in images])
    source = ImageSource.from_loader(sizes, lambda index: images[index].read())
    masks = Masks.concatenate(list(segmenter.segment_boxes(source, boxes, image_indices)))
    hulls = np.zeros((len(boxes), _VERTEX_COUNT, 2))
    for hull, logits, window in zip(hulls, masks.logits[:, 0], masks.windows, strict=True):
        components, count = ndimage.label(logits > 0)
        if count:
            largest = 1 + np.bincount(components.ravel())[1:].argmax()
            cell_size = compute_sizes(window) / len(logits)
            points = window[:2] + cell_size * (np.argwhere(components == largest)[:, ::-1] + 0.5)
            hull[:] = points[(points @ UNIT_CIRCLE.T).argmax(0)] + UNIT_CIRCLE * cell_size / 2
    return hulls


def segment_objects(
    segmenter: Segmenter,
    images: Sequence[LabelledImage],
    objects: Instances,
    image_indices: Ints,
    box_ratios: dict[int, float],
) -> Floats:
    """Return `segment_hulls` of `objects`, each enlarged by its class's value in `box_ratios`."""
    hulls = segment_hulls(segmenter, images, objects.boxes, image_indices)
    centres = compute_centres(compute_bounds(hulls))[:, None]
    ratios = np.array([box_ratios[label] for label in objects.labels.tolist()])
    return centres + ratios[:, None, None] * (hulls - centres)


def snap_boxes(boxes: Floats, hulls: Floats) -> tuple[Floats, Flags, Floats]:
    """Compare the (N, 4) `boxes` of detections with the (N, 16, 2) `hulls` of their masks.

    Returns:
        The boxes, moved towards the masks that agree with them; an (N,) mask of those; and (N,) factors
        of the detections' scores, which grow with the agreement.
    """
    bounds = compute_bounds(hulls)
    agreement = compute_iou(bounds, boxes)
    agrees = agreement >= _MIN_AGREEMENT
    snapped = boxes + _MASK_WEIGHT * agrees[:, None] * (bounds - boxes)
    return snapped, agrees, np.interp(agreement, *_AGREEMENT_FACTORS)


def segment_shots(shots: Sequence[Shot], segmenter: Segmenter) -> ShotMasks:
    """Segment up to 100 of `shots`, evenly spaced, and compare the masks with their boxes."""
    shots = shots[:: 1 + len(shots) // (_MAX_SEGMENTED_SHOTS + 1)]
    instances = _gather_instances(shots, {})
    hulls = segment_hulls(segmenter, [shot.image for shot in shots], instances.boxes, np.arange(len(shots)))
    bounds = compute_bounds(hulls)
    agrees = compute_iou(bounds, instances.boxes) >= _MIN_MASK_IOU
    ratios = np.sqrt(compute_areas(instances.boxes) / compute_areas(bounds).clip(1e-6))
    box_ratios = {
        label: float(np.median(ratios[agrees & (instances.labels == label)]))
        for label in np.unique(instances.labels).tolist()
        if agrees[instances.labels == label].mean() > 0.5
    }
    is_used = agrees & ~instances.polygons.present if instances.polygons else agrees
    return ShotMasks(dict(zip(instances.ids[is_used].tolist(), hulls[is_used], strict=True)), box_ratios)


def measure_widths(shots: Sequence[Shot], outlines: dict[int, Floats]) -> Floats:
    """Return the (N,) shorter side, in pixels, of each shot's oriented box."""
    return compute_oriented_boxes(_gather_instances(shots, outlines))[:, 2:4].min(1)


def _gather_instances(shots: Sequence[Shot], outlines: dict[int, Floats]) -> Instances:
    outlined = (replace(shot, image=add_outlines(shot.image, outlines)) for shot in shots)
    return Instances.concatenate([shot.image.instances[[shot.row]] for shot in outlined])


def add_outlines(image: LabelledImage, outlines: dict[int, Floats]) -> LabelledImage:
    """Return `image` with the `outlines`, by instance id, stretched to their instances' boxes."""
    instances = image.instances
    has_outline = np.isin(instances.ids, list(outlines)) & (instances.origin != Origin.NEGATIVE)
    if not has_outline.any():
        return image
    outlined = instances[has_outline]
    vertices = stretch_to_boxes(np.array([outlines[id] for id in outlined.ids.tolist()]), outlined.boxes)
    outlined = replace(outlined, polygons=Polygons.from_rings(vertices))
    return replace(image, instances=Instances.concatenate([outlined, instances[~has_outline]]))
