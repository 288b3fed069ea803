"""A scene's labels, cut to its tiles."""

from collections import Counter
from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray

from fsodkit.structures.boxes import compute_areas
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely

_MIN_THICKNESS_PX = 1.0

CLIPPED = "pieces clipped at a tile's edge"
IGNORED = "pieces too cut to keep, marked as ignore regions"
TOO_THIN = "pieces dropped as thinner than a pixel"


def clip_to_windows(
    instances: Instances, windows: NDArray[np.int64], min_visible: float
) -> tuple[Instances, Counter[str]]:
    """A row for each piece of an object in a window, and counts of what happened, by reason.

    Pieces are in their window's pixels, and `image_indices` is that window's index. A clipped piece's box
    bounds its visible polygon, if it has one. A piece with under `min_visible` of the area is ignored.
    """
    frames = shapely.box(*windows.T)
    window, row = shapely.STRtree(shapely.box(*instances.boxes.T)).query(frames)
    order = np.lexsort((row, window))
    window, row = window[order], row[order]
    source = instances[row]
    frame_px = windows[window]
    box = np.clip(source.boxes, frame_px[:, [0, 1, 0, 1]], frame_px[:, [2, 3, 2, 3]])
    is_clipped = (box != source.boxes).any(axis=1)
    visible_fraction = compute_areas(box) / np.maximum(compute_areas(source.boxes), 1e-12)

    polygons = convert_to_shapely(instances)[row]
    shapes = shapely.make_valid(np.where(is_clipped, polygons, np.array(None)))
    has_polygon = shapely.area(shapes) > 0
    polygons[is_clipped] = None
    polygons[has_polygon] = _keep_polygonal_parts(
        shapely.intersection(shapes[has_polygon], shapely.box(*box[has_polygon].T))
    )
    visible_fraction[has_polygon] = shapely.area(polygons[has_polygon]) / shapely.area(shapes[has_polygon])
    box[has_polygon] = np.nan_to_num(shapely.bounds(polygons[has_polygon]))

    present = visible_fraction > 0
    keep = present & ~(is_clipped & ((box[:, 2:] - box[:, :2]).min(axis=1) < _MIN_THICKNESS_PX))
    ignored = is_clipped & (visible_fraction < min_visible) & ~source.ignore
    pieces = replace(
        source,
        boxes=box - frame_px[:, [0, 1, 0, 1]],
        image_indices=window,
        ignore=source.ignore | ignored,
        areas=source.areas * visible_fraction,
        polygons=convert_from_shapely(_translate_shapes(polygons, -frame_px[:, :2])),
    )[keep]

    is_in_tile, is_trainable, is_complete = np.zeros((3, len(instances)), bool)
    is_in_tile[row[keep]] = True
    is_trainable[row[keep & ~ignored]] = True
    is_complete[row[keep & ~is_clipped]] = True
    is_complete |= instances.ignore
    counts = {
        CLIPPED: keep & is_clipped & ~ignored,
        IGNORED: keep & ignored,
        TOO_THIN: present & ~keep,
        "objects longer than the overlap and whole in no tile (raise --overlap)": is_in_tile & ~is_complete,
        "objects left only as ignore regions (raise --overlap or --size)": is_in_tile & ~is_trainable,
        "objects dropped as in no tile (on nodata, or without area)": ~is_in_tile,
    }
    return pieces, +Counter({reason: int(rows.sum()) for reason, rows in counts.items()})


def _keep_polygonal_parts(shapes: NDArray[np.object_]) -> NDArray[np.object_]:
    """Without the lines and points left where a shape only touches the window."""
    mixed = ~np.isin(
        shapely.get_type_id(shapes), (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
    )
    shapes[mixed] = shapely.buffer(shapes[mixed], 0)
    return shapes


def _translate_shapes(shapes: NDArray[np.object_], offsets: NDArray[np.int64]) -> NDArray[np.object_]:
    points, owner = shapely.get_coordinates(shapes, return_index=True)
    return shapely.set_coordinates(shapes.copy(), points + offsets[owner])
