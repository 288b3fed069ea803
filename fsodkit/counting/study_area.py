"""The area that a count refers to: the valid pixels of its scenes, each location once.

The scenes are laid side by side in one pixel plane, so that one spatial index serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from rasterio import Affine, features
from scipy.ndimage import binary_dilation

from fsodkit.errors import InputError
from fsodkit.formats.readers.aoi import read_aoi
from fsodkit.progress import track
from fsodkit.scenes.acquisitions import group_by_acquisition
from fsodkit.scenes.georeference import WGS84, Georeference, reproject
from fsodkit.scenes.opening import create_gdal_env
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.thumbnail import read_thumbnail
from fsodkit.structures.boxes import Floats, Ints, Window, compute_centres
from fsodkit.structures.dataset import Image
from fsodkit.structures.shapely_conversion import Geometries, get_window

_TIE_BREAK = np.array([1, 0.618])
"""The direction in which centres are moved, so that none lies on a boundary that two polygons share."""
_TIE_BREAK_PX = 1e-5
_MAX_HOLE_FRACTION = 1e-3
"""Smaller holes in a scene are taken for saturated pixels that equal the nodata value."""


@dataclass(frozen=True)
class StudyArea:
    """S scenes, and the region of each in which objects are counted."""

    images: tuple[Image, ...]
    georeferences: tuple[Georeference | None, ...]
    """Of each scene. One from a world file alone has no CRS."""
    origins: Ints
    """(S, 2) of each scene's top-left corner in the plane."""
    regions: Geometries
    """(S,) in the plane: the valid pixels inside the AOI that no earlier scene covers. Some may be empty."""

    @classmethod
    def from_images(cls, images: Sequence[Image], aoi: Path | None) -> Self:
        """Read the georeference and the nodata mask of `images`, and restrict them to the layer `aoi`."""
        aoi_by_path = read_aoi(aoi, [image.path for image in images]) if aoi else {}
        georeferences = []
        regions = np.full(len(images), None)
        with create_gdal_env():
            for index, image in enumerate(track(images, "Opening scenes")):
                region = shapely.box(0, 0, image.width, image.height)
                region = keep_polygons(region.intersection(aoi_by_path.get(image.path, region)))
                with Scene(image.path) as scene:
                    georeferences.append(scene.position)
                    if not region.is_empty and _may_have_nodata(scene):
                        region = region.intersection(_read_footprint(image.path, get_window(region)))
                regions[index] = keep_polygons(region)
        _remove_overlaps(images, georeferences, regions)
        if not shapely.area(regions).any():
            location = f" inside {aoi}" if aoi else ""
            raise InputError(f"{images[0].path} has only nodata{location}, so there is nothing to count.")
        # The gaps keep the neighbourhood of a plot from reaching into the next scene.
        spacing = 2 * max(max(image.width, image.height) for image in images)
        origins = np.outer(np.arange(len(images)), (spacing, 0))
        regions = translate_geometries(regions, origins)
        shapely.prepare(regions)
        return cls(tuple(images), tuple(georeferences), origins, regions)

    @property
    def paths(self) -> list[str]:
        return [image.path for image in self.images]

    @property
    def pixel_areas_km2(self) -> Floats:
        """(S,) the ground area of one pixel of each scene; NaN if it has no CRS."""
        sides_m = [each.resolution_m if each and each.crs else np.nan for each in self.georeferences]
        return np.square(sides_m) / 1e6

    def contains(self, boxes: Floats, image_indices: Ints) -> np.ndarray:
        """Return whether the centre of each of the (N, 4) `boxes` in the plane lies in its scene's region."""
        return shapely.contains_xy(self.regions[image_indices], compute_points(boxes))

    def compute_centre(self) -> list[float] | None:
        """Return the mean longitude and latitude of the regions, or None if a scene has no CRS."""
        areas = shapely.area(self.regions) * self.pixel_areas_km2
        indices = np.flatnonzero(areas)
        centres_px = shapely.get_coordinates(shapely.centroid(self.regions[indices])) - self.origins[indices]
        centres = [
            reproject(georeference.to_map(centre), georeference.crs, WGS84)[0]
            for index, centre in zip(indices, centres_px, strict=True)
            if (georeference := self.georeferences[index])
        ]
        if not np.isfinite(areas).all() or not np.isfinite(centres).all():
            return None
        return np.average(centres, 0, areas[indices]).tolist()


def compute_points(boxes: Floats, tie_break: float = _TIE_BREAK_PX) -> Floats:
    """Return the (N, 2) centres of `boxes`, moved by `tie_break` so that boundaries are half-open."""
    return compute_centres(boxes) + tie_break * _TIE_BREAK


def keep_polygons[T](geometries: T) -> T:
    """Return valid `geometries`, without the points and lines that an intersection can leave."""
    return shapely.buffer(shapely.make_valid(geometries, method="structure", keep_collapsed=False), 0)


def translate_geometries(geometries: Geometries, offsets: Ints) -> Geometries:
    """Return each of the (N,) `geometries` moved by its own of the (N, 2) `offsets`."""
    xy, rows = shapely.get_coordinates(geometries, return_index=True)
    return shapely.set_coordinates(geometries.copy(), xy + offsets[rows])


def _may_have_nodata(scene: Scene) -> bool:
    """Other data types than 8-bit may hold NaN, or a fill value that is not declared."""
    has_alpha = scene.raster.count in (2, 4) or scene.palette is not None
    return scene.dtype != "uint8" or has_alpha or scene.masked or scene.nodata[0] is not None


def _read_footprint(path: str, window_px: Window) -> shapely.Geometry:
    """Return the valid pixels of `window_px` as a polygon, rounded outwards so that no object is lost."""
    _, valid = read_thumbnail(path, window_px)
    x0, y0, x1, y1 = window_px
    if valid.all():
        return shapely.box(*window_px)
    if valid.shape != (y1 - y0, x1 - x0):
        valid = binary_dilation(valid, np.ones((3, 3), bool))
    valid = valid | features.sieve(
        valid.astype(np.uint8), max(1, int(_MAX_HOLE_FRACTION * valid.size))
    ).astype(bool)
    transform = Affine((x1 - x0) / valid.shape[1], 0, x0, 0, (y1 - y0) / valid.shape[0], y0)
    shapes = features.shapes(valid.astype(np.uint8), valid, transform=transform)
    return keep_polygons(shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes]))


def _remove_overlaps(
    images: Sequence[Image], georeferences: Sequence[Georeference | None], regions: Geometries
) -> None:
    """Subtract from each of `regions`, in place, what earlier scenes cover. They are in their own pixels."""
    located = {index: each for index, each in enumerate(georeferences) if each and regions[index].area}
    groups = group_by_acquisition({images[index].path: each for index, each in located.items()})
    if second := next((path for path, group in groups.items() if group), None):
        raise InputError(
            f"{second} covers the same ground as another scene, as a copy or a second date does, so objects "
            "would be counted twice. Choose the scenes of one date with --images, and compare with --since."
        )
    if len(located) < 2:
        return
    indices = list(located)
    crs = located[indices[0]].crs if len({each.crs for each in located.values()}) == 1 else WGS84
    footprints = np.array(
        [
            shapely.transform(
                regions[index].segmentize(regions[index].length / 100),
                lambda xy, each=each: reproject(each.to_map(xy), each.crs, crs),
            )
            for index, each in located.items()
        ]
    )
    footprints[~np.isfinite(shapely.bounds(footprints)).all(1)] = None
    for later, earlier in shapely.STRtree(footprints).query(footprints, "intersects").T:
        if earlier < later:
            target = located[indices[later]]
            covered = shapely.transform(
                footprints[earlier],
                lambda xy, each=target: each.to_pixels(reproject(xy, crs, each.crs)).round(4),
            )
            regions[indices[later]] = keep_polygons(
                regions[indices[later]].difference(keep_polygons(covered))
            )
