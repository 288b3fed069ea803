"""Merging detections across georeferenced scenes that overlap or abut."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from fsodkit.inference.merge import merge_detections
from fsodkit.scenes.acquisitions import group_by_acquisition
from fsodkit.scenes.georeference import Georeference, reproject
from fsodkit.structures.boxes import Floats, Ints, compute_areas, compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely
from fsodkit.structures.spatial_index import label_connected_components


def merge_scenes(detections: Dataset, georeferences: Sequence[Georeference | None]) -> Dataset:
    """Return `detections` with one row for each object, sorted by image and then by descending score.

    Each scene is treated as a window of `merge_detections`, and an object is assigned to the scene of the
    detection that represents it. Different acquisitions, such as two dates of one area, are not merged.

    Args:
        georeferences: One for each image; None for an image that is not georeferenced.
    """
    images = detections.images
    extents = np.array([(0, 0, image.width, image.height) for image in images], np.float64)
    per_image = detections.instances.split_by_image(len(images))
    georeferenced = {index: georeference for index, georeference in enumerate(georeferences) if georeference}
    merged = [instances for index, instances in enumerate(per_image) if index not in georeferenced]
    acquisition_by_path = group_by_acquisition(
        {images[index].path: georeference for index, georeference in georeferenced.items()}
    )
    acquisitions: defaultdict[int, dict[int, Georeference]] = defaultdict(dict)
    for index, georeference in georeferenced.items():
        acquisitions[acquisition_by_path[images[index].path]][index] = georeference
    for acquisition in acquisitions.values():
        for cluster in _cluster_scenes(extents, acquisition):
            merged.append(_merge_cluster(cluster, per_image, extents, acquisition))
    instances = Instances.concatenate(merged)
    return replace(detections, instances=instances[np.lexsort((-instances.scores, instances.image_indices))])


def _merge_cluster(
    cluster: list[int],
    per_image: Sequence[Instances],
    extents: Floats,
    georeferences: dict[int, Georeference],
) -> Instances:
    """Merge the detections of the images in `cluster`, in the pixel coordinates of the first."""
    instances = Instances.concatenate([per_image[index] for index in cluster])
    if len(cluster) == 1:
        return instances
    target = georeferences[cluster[0]]
    windows = extents.copy()
    for index in cluster:
        windows[index] = _reproject_shapes(shapely.box(*extents[index]), georeferences[index], target).bounds
    target_boxes = np.concatenate(
        [_reproject_boxes(per_image[index].boxes, georeferences[index], target) for index in cluster]
    )
    target_shapes = np.concatenate(
        [
            _reproject_shapes(convert_to_shapely(per_image[index]), georeferences[index], target)
            for index in cluster
        ]
    )
    merged = merge_detections(
        replace(instances, boxes=target_boxes, polygons=convert_from_shapely(target_shapes)),
        instances.image_indices,
        windows,
        has_nodata_border=True,
    )
    # Complete boxes keep their original coordinates. Only unions of fragments are reprojected back.
    boxes = instances.boxes[merged.source_indices]
    shapes = convert_to_shapely(instances[merged.source_indices])
    merged_shapes = convert_to_shapely(merged.instances)
    image_indices = merged.instances.image_indices
    union_rows = np.flatnonzero(~merged.is_complete)
    for rows in _split_by_key(union_rows, image_indices[union_rows]):
        georeference = georeferences[image_indices[rows[0]]]
        boxes[rows] = _reproject_boxes(merged.instances.boxes[rows], target, georeference)
        shapes[rows] = _reproject_shapes(merged_shapes[rows], target, georeference)
    return replace(
        merged.instances, boxes=boxes, areas=compute_areas(boxes), polygons=convert_from_shapely(shapes)
    )


def _cluster_scenes(extents: Floats, georeferences: dict[int, Georeference]) -> list[list[int]]:
    """Return the image indices of each connected set of footprints that overlap or abut."""
    image_indices = np.array(list(georeferences))
    crs = next(iter(georeferences.values())).crs
    padded_extents = extents[image_indices] + [-1, -1, 1, 1]
    rings_px = shapely.get_coordinates(shapely.box(*padded_extents.T)).reshape(-1, 5, 2)
    rings = np.array(
        [
            reproject(georeference.to_map(ring_px), georeference.crs, crs)
            for georeference, ring_px in zip(georeferences.values(), rings_px, strict=True)
        ]
    )
    footprints = np.full(len(rings), None)
    is_finite = np.isfinite(rings).all((1, 2))
    footprints[is_finite] = shapely.polygons(rings[is_finite])
    first, second = shapely.STRtree(footprints).query(footprints, "intersects")
    components = label_connected_components(len(footprints), first, second)
    return [cluster.tolist() for cluster in _split_by_key(image_indices, components)]


def _split_by_key(values: Ints, keys: Ints) -> list[Ints]:
    """Return the `values` of each distinct key, in their original order."""
    order = np.argsort(keys, kind="stable")
    _, starts = np.unique(keys[order], return_index=True)
    return np.split(values[order], starts)[1:]


def _reproject_points(xy_px: Floats, source: Georeference, target: Georeference) -> Floats:
    return target.to_pixels(reproject(source.to_map(xy_px), source.crs, target.crs))


def _reproject_shapes(shapes_px: Any, source: Georeference, target: Georeference) -> Any:
    """Return a shapely geometry, or an array of them, in `target` pixels."""
    return shapely.transform(shapes_px, lambda xy: _reproject_points(xy, source, target))


def _reproject_boxes(boxes_px: Floats, source: Georeference, target: Georeference) -> Floats:
    """Return (N, 4) boxes in `target` pixels. Each rotates as its inscribed ellipse, to avoid inflation."""
    centres = compute_centres(boxes_px)
    right_midpoints = np.column_stack([boxes_px[:, 2], centres[:, 1]])
    bottom_midpoints = np.column_stack([centres[:, 0], boxes_px[:, 3]])
    points = _reproject_points(np.concatenate([centres, right_midpoints, bottom_midpoints]), source, target)
    centres, right_midpoints, bottom_midpoints = np.split(points, 3)
    half_sizes = np.hypot(right_midpoints - centres, bottom_midpoints - centres)
    return np.hstack([centres - half_sizes, centres + half_sizes])
