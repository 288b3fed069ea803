"""Validation of raw annotations. Every annotation that is dropped, clipped or repaired is counted."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
lazy import shapely
lazy from shapely.affinity import rotate, scale

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import RawAnnotation, RawDataset
from fsodkit.structures.boxes import Floats, Ints, compute_areas, compute_sizes
from fsodkit.structures.dataset import Image, normalize_class_name
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.shapely_conversion import Geometries, convert_from_shapely
lazy from fsodkit.formats.readers.segmentation import repair_polygons

_ROUNDING_PX = 0.011
"""An overshoot this small comes from rounding in the file, and is clipped without a warning."""


def collect_classes(raw: RawDataset) -> tuple[str, ...]:
    """Return the declared classes in their order, then the others alphabetically, in one spelling each."""
    used_names = {annotation.class_name for annotation in raw.annotations}
    spellings: dict[str, str] = {}
    for name in (*raw.classes, *sorted(used_names, key=lambda name: (normalize_class_name(name), name))):
        spellings.setdefault(normalize_class_name(name), name)
    return tuple(spellings.values())


def validate_annotations(
    raw: RawDataset,
    images: Sequence[Image],
    image_indices: Sequence[int],
    classes: Sequence[str],
    clip: bool,
    keep_points: bool = False,
) -> Instances:
    """Return the valid annotations of `raw` in pixels, in image order and then file order, with ids from 1.

    `image_indices` maps each of `raw.images` to an index into `images`, or to -1 if it is missing.
    With `clip`, annotations are clipped to their image. With `keep_points`, boxes of zero size are valid.
    Warnings are added to `raw.warnings`.
    """
    if not raw.annotations:
        return Instances.from_boxes()

    def warn(reason: str, rows: Ints) -> None:
        raw.warnings.add(reason, len(rows), map(raw.format_location, rows))

    # Until the end, an instance's id is its row in `raw.annotations`.
    instances = _build_instances(raw, image_indices, classes)
    warn("labels dropped because their image is missing", instances.ids[instances.image_indices < 0])
    instances = instances[instances.image_indices >= 0]
    geometries = np.fromiter((annotation.polygon for annotation in raw.annotations), object)[instances.ids]
    sizes = np.array([(image.width, image.height) for image in images], float)[instances.image_indices]
    if raw.is_normalized:
        _scale_to_pixels(instances.boxes, geometries, sizes)

    corners = instances.boxes.reshape(-1, 2, 2)
    warn("labels repaired by swapping their corners", instances.ids[(corners[:, 0] > corners[:, 1]).any(1)])
    corners = np.sort(corners, axis=1)
    keep = np.all(corners[:, 0] < corners[:, 1], axis=1)
    if keep_points:  # All zeros is what the readers give for a missing geometry.
        keep |= np.all(corners[:, 0] == corners[:, 1], axis=1) & corners.any(axis=(1, 2))
    warn("labels dropped for having no width or height", instances.ids[~keep])
    instances = replace(instances, boxes=corners.reshape(-1, 4))[keep]
    geometries = geometries[keep]
    limits = np.tile(sizes[keep], 2)

    rotations_deg = np.array([raw.annotations[row].rotation_deg for row in instances.ids.tolist()], float)
    _rotate_boxes(instances.boxes, geometries, rotations_deg)
    if geometries.astype(bool).any():
        warn("outlines repaired because they cross themselves", instances.ids[repair_polygons(geometries)])

    clipped_boxes = instances.boxes.clip(0, limits)
    is_truncated = (np.abs(clipped_boxes - instances.boxes) > _ROUNDING_PX).any(1)
    if clip and len(instances):
        keep = np.all(clipped_boxes[:, :2] < clipped_boxes[:, 2:], axis=1)
        is_point = ~compute_sizes(instances.boxes).any(1)
        keep |= is_point & ~is_truncated
        extent = instances.boxes.max() if is_point.any() else compute_sizes(instances.boxes).max()
        if not keep.any() or extent < 1:
            raise _create_extent_error(raw, instances, images)
        warn("labels dropped for lying outside the image", instances.ids[~keep])
        warn("labels clipped to the image", instances.ids[is_truncated & keep])
        rows = np.flatnonzero(is_truncated & keep & geometries.astype(bool))
        _clip_geometries(clipped_boxes, geometries, rows, limits)
        areas = np.where(is_truncated, np.nan, instances.areas)
        instances = replace(instances, boxes=clipped_boxes, areas=areas)[keep]
        geometries = geometries[keep]
    else:
        rows = instances.ids[is_truncated & limits.all(1)]
        warn("labels that reach past the declared size, kept as they are", rows)

    order = np.argsort(instances.image_indices, kind="stable")
    return replace(
        instances[order],
        ids=np.arange(1, len(order) + 1),
        areas=_fill_missing_areas(instances, geometries)[order],
        polygons=convert_from_shapely(geometries[order]),
    )


def _build_instances(raw: RawDataset, image_indices: Sequence[int], classes: Sequence[str]) -> Instances:
    """Return the annotations as columns, without polygons. An area that is not declared is NaN."""
    columns = dict(zip(RawAnnotation._fields, zip(*raw.annotations, strict=True), strict=True))
    index_of_key = {normalize_class_name(name): index for index, name in enumerate(classes)}
    index_of_name = {name: index_of_key[normalize_class_name(name)] for name in set(columns["class_name"])}
    return Instances.from_boxes(
        np.fromiter(chain.from_iterable(columns["box_px"]), float),
        image_indices=np.take(image_indices, columns["image_index"]),
        labels=[index_of_name[name] for name in columns["class_name"]],
        ids=np.arange(len(raw.annotations)),
        scores=columns["score"],
        difficult=columns["difficult"],
        ignore=columns["ignore"],
        areas=columns["area_px"],
        origin=np.where(columns["is_example"], Origin.EXAMPLE, Origin.ANNOTATION),
    )


def _scale_to_pixels(boxes: Floats, geometries: Geometries, sizes: Floats) -> None:
    """Multiply normalized coordinates by the (N, 2) image `sizes`, in place."""
    boxes *= np.tile(sizes, 2)
    for row in np.flatnonzero(geometries.astype(bool)):
        geometries[row] = scale(geometries[row], *sizes[row], origin=(0, 0))


def _rotate_boxes(boxes: Floats, geometries: Geometries, rotations_deg: Floats) -> None:
    """Store each rotated box as its row's geometry, and the geometry's bounds as its box, in place."""
    rows = np.flatnonzero(rotations_deg % 180)
    for row in rows:
        geometries[row] = rotate(shapely.box(*boxes[row]), rotations_deg[row])
    if len(rows):
        boxes[rows] = shapely.bounds(geometries[rows])


def _clip_geometries(boxes: Floats, geometries: Geometries, rows: Ints, limits: Floats) -> None:
    """Clip the geometries of `rows` to their images, and store the bounds as their boxes, in place."""
    if not len(rows):
        return
    visible = shapely.intersection(geometries[rows], shapely.box(0, 0, *limits[rows, :2].T))
    visible = shapely.buffer(visible, 0)  # Removes lines and points that only touch the edge.
    has_area = shapely.area(visible) > 0
    visible[~has_area] = None
    geometries[rows] = visible
    boxes[rows[has_area]] = shapely.bounds(visible[has_area])


def _fill_missing_areas(instances: Instances, geometries: Geometries) -> Floats:
    """Return the areas with each NaN replaced by the area of the row's geometry, else of its box."""
    is_missing = np.isnan(instances.areas)
    areas = np.where(is_missing, compute_areas(instances.boxes), instances.areas)
    rows = np.flatnonzero(is_missing & geometries.astype(bool))
    areas[rows] = [geometry.area for geometry in geometries[rows]]
    return areas


def _create_extent_error(raw: RawDataset, instances: Instances, images: Sequence[Image]) -> InputError:
    image = images[instances.image_indices[0]]
    file = raw.images[raw.annotations[instances.ids[0]].image_index].file
    xs = instances.boxes[:, 0::2]
    ys = instances.boxes[:, 1::2]
    return InputError(
        f"The labels in {file} are outside their images or smaller than a pixel: they span "
        f"x {xs.min():.8g} to {xs.max():.8g}, y {ys.min():.8g} to {ys.max():.8g}, and {image.path} spans "
        f"x 0 to {image.width}, y 0 to {image.height} px. Give boxes in pixels, or map coordinates in a "
        "layer and an image that both have a CRS."
    )
