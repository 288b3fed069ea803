"""Instance polygons as shapely geometries in pixels: from COCO segmentations and masks, and made valid."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
lazy from rasterio import Affine, features

MAX_MASK_PX = 1_000_000_000


def decode_segmentation(segmentation: Any) -> shapely.Geometry | ValueError | None:
    """Return the geometry of a COCO `segmentation` (polygons or RLE) in pixels, or None if it is empty.

    An invalid one returns a ValueError, for the caller to report with its source location.
    """
    if not segmentation:
        return None
    try:
        if isinstance(segmentation, dict):
            return _decode_rle(segmentation)
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        points = [np.array(ring, float).reshape(-1, 2) for ring in rings if len(ring) >= 6]
        if not all(np.abs(ring).max() < 1e15 for ring in points):
            raise ValueError("a coordinate is not finite")
        polygons = [shapely.polygons(ring) for ring in points]
        return shapely.multipolygons(polygons) if len(polygons) > 1 else next(iter(polygons), None)
    except (KeyError, TypeError, ValueError, OverflowError, shapely.errors.ShapelyError) as error:
        return ValueError(str(error))


def _decode_rle(rle: dict[str, Any]) -> shapely.Geometry | None:
    """Decode a COCO RLE, whose runs are column-major and start with background.

    pycocotools is not used: runs that do not match the size corrupt its memory, and it would allocate a whole
    scene for each object.
    """
    height, width = map(int, rle["size"])
    counts = rle["counts"]
    runs = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64).ravel()
    if not 0 < height <= height * width <= MAX_MASK_PX:
        raise ValueError(f"a mask of {width} × {height} px is out of range")
    if (runs < 0).any() or runs.sum(dtype=float) != height * width:
        raise ValueError(f"its runs do not add up to {width} × {height} px")
    runs = runs[: len(runs) // 2 * 2]
    if not runs[1::2].any():
        return None
    x, runs[0] = divmod(runs[0], height)
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    columns = np.pad(pixels, (0, -len(pixels) % height)).reshape(-1, height)
    rows = np.flatnonzero(columns.any(0))
    return polygonize_mask(columns[:, rows[0] : rows[-1] + 1].T, int(x), int(rows[0]))


def decode_row_runs(runs: list[int], x: int, y: int, width: int, height: int) -> shapely.Geometry | None:
    """Return the geometry of a `width` × `height` px RLE mask whose top-left pixel is at (`x`, `y`).

    `runs` are row-major and start with background.
    """
    if min(runs) < 0 or sum(runs) != width * height or width * height > MAX_MASK_PX:
        raise ValueError(f"its runs do not add up to a mask of {width} × {height} px, up to a gigapixel")
    return polygonize_mask(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width), x, y)


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed `counts` string.

    Each character has five bits, least significant first, and a continuation bit. From the fourth on, a run
    is stored as its difference from the run two before it.
    """
    runs: list[int] = []
    value = shift = 0
    for code in text.encode("ascii"):
        chunk = code - 48
        value |= (chunk & 31) << shift
        shift += 5
        if shift > 60:
            raise ValueError("its runs are not COCO's")
        if not chunk & 32:
            value -= (value >> (shift - 1)) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def polygonize_mask(mask: NDArray[np.bool_], x: int, y: int) -> shapely.Geometry | None:
    """Polygonize the (H, W) `mask` whose top-left pixel is at (`x`, `y`). Return None if it is empty."""
    if not mask.any():
        return None
    pieces = features.shapes(mask.astype(np.uint8), mask=mask, transform=Affine.translation(x, y))
    polygons = [shapely.geometry.shape(piece) for piece, _ in pieces]
    return shapely.multipolygons(polygons) if len(polygons) > 1 else polygons[0]


def repair_polygons(geometries: NDArray[np.object_]) -> NDArray[np.intp]:
    """Make the invalid polygons among the (N,) `geometries` valid, in place, and return their indices.

    A polygon with no remaining area becomes None.
    """
    rows = np.flatnonzero(~(shapely.is_valid(geometries) | shapely.is_missing(geometries)))
    for row in rows:  # One at a time, so that memory never contains every polygon twice.
        valid = shapely.make_valid(geometries[row], method="structure", keep_collapsed=False)
        geometries[row] = None if valid.is_empty else valid
    return rows
