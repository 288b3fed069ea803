"""Shapes in a scene's pixels, measured in true ground units."""

import numpy as np
import shapely
from rasterio.crs import CRS

from fsodkit.scenes.georeference import WGS84, Georeference, reproject
from fsodkit.structures.boxes import Floats, compute_centres
from fsodkit.structures.shapely_conversion import Geometries
from fsodkit.structures.shapes import transform_each

_SEMI_MAJOR_AXIS_M = 6_378_137.0
_SQUARED_ECCENTRICITY = 6.69437999014e-3
_UNIT_STEPS_PX = np.array([(0, 0), (1, 0), (0, 1)])


def compute_ground_matrices(georeference: Georeference, points_px: Floats) -> Floats:
    """Return the (N, 2, 2) linear maps from pixels to metres east and north, at the (N, 2) `points_px`.

    A CRS that is not on the Earth, such as a site grid, gives its own units and north; NaN for angles.
    """
    positions = georeference.to_map(points_px[:, None] + _UNIT_STEPS_PX)
    degrees = reproject(positions, georeference.crs, WGS84).reshape(-1, 3, 2)
    if not np.isfinite(degrees).all():
        crs = CRS.from_wkt(georeference.crs)
        positions = positions.reshape(-1, 3, 2)
        return (positions[:, 1:] - positions[:, :1]).mT * (
            np.nan if crs.is_geographic else crs.units_factor[1]
        )
    steps = np.radians((degrees[:, 1:] - degrees[:, :1] + 180) % 360 - 180)
    latitudes = np.radians(degrees[:, 0, 1])
    curvature = 1 - _SQUARED_ECCENTRICITY * np.sin(latitudes) ** 2
    parallel_radii = _SEMI_MAJOR_AXIS_M * np.cos(latitudes) / curvature**0.5
    meridian_radii = _SEMI_MAJOR_AXIS_M * (1 - _SQUARED_ECCENTRICITY) / curvature**1.5
    return steps.mT * np.column_stack([parallel_radii, meridian_radii])[..., None]


def measure_shapes(shapes_px: Geometries, georeference: Georeference | None) -> dict[str, Floats]:
    """Return an (N,) column for each measurement of the polygons `shapes_px`; NaN where it is unknown.

    `length_m` and `width_m` are the sides of the minimum rectangle on the ground. `angle_deg` is the bearing
    of its longer side, clockwise from true north, from 0 up to 180. `longitude` and `latitude` are WGS84.
    """
    matrices = np.full((len(shapes_px), 2, 2), np.nan)
    degrees = np.full((len(shapes_px), 2), np.nan)
    if georeference and georeference.crs and len(shapes_px):
        centres = compute_centres(shapely.bounds(shapes_px))
        matrices = compute_ground_matrices(georeference, centres)
        degrees = reproject(georeference.to_map(centres), georeference.crs, WGS84)
        degrees[~np.isfinite(degrees)] = np.nan
    is_known = np.isfinite(matrices).all((1, 2))
    shapes = transform_each(shapes_px[is_known], matrices[is_known])
    coordinates, rows = shapely.get_coordinates(shapely.oriented_envelope(shapes), return_index=True)
    starts = rows.searchsorted(range(len(shapes)))
    sides = np.diff(coordinates.take(starts[:, None] + range(3), axis=0, mode="clip"), axis=1)
    lengths = np.linalg.norm(sides, axis=2)
    east, north = sides[range(len(sides)), lengths.argmax(1)].T
    values = np.full((4, len(shapes_px)), np.nan)
    values[:, is_known] = lengths.max(1), lengths.min(1), shapely.area(shapes), np.arctan2(east, north)
    return {
        "length_m": values[0].round(3),
        "width_m": values[1].round(3),
        "area_m2": values[2].round(4),
        "angle_deg": (np.degrees(values[3]).round(2) % 180).round(2),
        "longitude": degrees[:, 0].round(8),
        "latitude": degrees[:, 1].round(8),
    }
