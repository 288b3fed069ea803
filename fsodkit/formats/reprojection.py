"""Reprojection of a layer to each scene's pixels: vertices to the scene's CRS, then its inverse transform."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.crs import CRS

from fsodkit.errors import InputError
from fsodkit.formats.image_matching import get_stem
from fsodkit.formats.raw_annotations import WarningCounter
from fsodkit.scenes.georeference import Georeference, reproject
from fsodkit.scenes.opening import open_raster, report_read_errors
from fsodkit.structures.shapely_conversion import Geometries


class _Header(NamedTuple):
    georeference: Georeference | None
    size: tuple[int, int]
    band_count: int
    is_signed: bool


class _SceneFrame(NamedTuple):
    path: str
    stem: str
    georeference: Georeference
    size: tuple[int, int]
    is_pixel_space: bool
    """The scene has no georeference, so coordinates are in pixels."""
    footprint: shapely.Polygon
    space: tuple[str, int | None]
    """The CRS of the footprint, and its `_compute_west_limit`."""
    band_count: int
    is_signed: bool
    """Its data type is a float or a signed integer."""


class SceneFootprints:
    """The footprints of the scenes at `paths`, read once for any number of layers."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.stems = set(map(get_stem, paths))
        read_header = cache(_read_header)
        self.list_frames = cache(
            lambda y_is_up: [_create_frame(path, read_header(path), y_is_up) for path in paths]
        )
        self.group_by_space = cache(self._group_by_space)

    def get_georeferences(self) -> dict[str, Georeference]:
        """Return the georeference of each scene that has one, by path."""
        return {
            frame.path: frame.georeference for frame in self.list_frames(False) if not frame.is_pixel_space
        }

    def list_elevation_models(self) -> list[str]:
        """Return the paths of the one-band float or signed rasters that overlap a colour scene."""
        frames = [frame for frame in self.list_frames(False) if not frame.is_pixel_space]
        candidates = [frame for frame in frames if frame.band_count == 1 and frame.is_signed]
        colour_frames = [frame for frame in frames if frame.band_count >= 3]
        if not candidates or not colour_frames:
            return []

        def reproject_footprint(frame: _SceneFrame) -> shapely.Polygon | None:
            return reproject_geometries(
                np.array([frame.footprint]), frame.georeference.crs, candidates[0].georeference.crs
            )[0]

        tree = shapely.STRtree([reproject_footprint(frame) for frame in colour_frames])
        footprints = np.array([reproject_footprint(frame) for frame in candidates])
        indices, neighbours = tree.query(footprints, "intersects")
        overlaps = ~shapely.touches(footprints[indices], tree.geometries[neighbours])
        return [candidates[index].path for index in np.unique(indices[overlaps])]

    def _group_by_space(
        self, y_is_up: bool
    ) -> dict[tuple[str, int | None], tuple[NDArray[np.intp], Geometries]]:
        """Return the indices and the footprints of the scenes in each coordinate space."""
        frames = self.list_frames(y_is_up)
        indices_by_space = defaultdict(list)
        for index, frame in enumerate(frames):
            indices_by_space[frame.space].append(index)
        return {
            space: (np.array(indices), np.array([frames[index].footprint for index in indices]))
            for space, indices in indices_by_space.items()
        }


def project_onto_scenes(
    geometries: Geometries,
    crs: str | None,
    scenes: SceneFootprints,
    file: Path,
    warning_counter: WarningCounter,
    *,
    is_aoi: bool = False,
    scene_indices: NDArray[np.intp] | None = None,
    subject: str | None = None,
) -> Iterator[tuple[str, NDArray[np.intp], Geometries]]:
    """Yield (scene path, row indices, geometries in its pixels) for each scene that geometries intersect.

    Args:
        geometries: (N,) shapely geometries in `crs`.
        crs: The layer's CRS. None means each scene's own.
        scenes: The scenes to project onto.
        file: The layer's file. Among scenes with no georeference, its name must identify one.
        notes: Counts the scenes for which a missing CRS was assumed.
        is_aoi: The geometries are an area of interest, which applies to all scenes with no georeference.
        scene_indices: (N,) index of the scene that each geometry names; negative if it names none.
        subject: What messages call the geometries.

    Raises:
        InputError: If no geometry intersects a scene. The message gives both extents.
    """
    subject = subject or ("--aoi polygons" if is_aoi else "labels")
    if not len(geometries):
        return

    @cache
    def get_tree(target: str, west: int | None = None) -> shapely.STRtree:
        transformed = reproject_geometries(geometries, crs, target) if crs and target else geometries
        if west is not None:
            transformed = shapely.transform(transformed, lambda xy: xy + np.outer(xy[:, 0] < west, (360, 0)))
        return shapely.STRtree(transformed)

    def is_candidate(frame: _SceneFrame) -> bool:
        """Whether the geometries that name no scene may lie on `frame`.

        Scenes with no georeference share one coordinate space, so only the layer's name selects one.
        """
        return not (frame.is_pixel_space and not is_aoi and matching_stem) or frame.stem == matching_stem

    has_intersection = False
    pixel_space_path = None
    named_scenes = np.full(len(geometries), -1) if scene_indices is None else scene_indices
    is_unnamed = named_scenes < 0
    has_pixel_space = np.array([frame.is_pixel_space for frame in scenes.list_frames(False)])
    is_in_pixels = ~is_unnamed & has_pixel_space[named_scenes.clip(0)]
    pixel_candidates = geometries[is_in_pixels] if is_in_pixels.any() else geometries
    y_is_up = bool(np.median(shapely.bounds(pixel_candidates)[:, 1::2]) < 0)
    frames = scenes.list_frames(y_is_up)
    matching_stem = file.stem if file.stem in scenes.stems else None
    candidate_indices = {
        scene_index
        for space, (space_indices, footprints) in scenes.group_by_space(y_is_up).items()
        for scene_index in space_indices[get_tree(*space).query(footprints)[0]].tolist()
    }
    for scene_index in sorted(candidate_indices):
        frame = frames[scene_index]
        path = frame.path
        tree = get_tree(*frame.space)
        rows = np.sort(tree.query(frame.footprint))
        if frame.is_pixel_space:
            rows = rows[(named_scenes[rows] == scene_index) | (is_unnamed[rows] & is_candidate(frame))]
        pixel_geometries = shapely.transform(tree.geometries[rows], frame.georeference.to_pixels)
        # Rounding removes the noise of the round trip, so that a box on a pixel's edge stays on it.
        pixel_geometries = shapely.transform(pixel_geometries, lambda xy: xy.round(4))
        bounds = shapely.bounds(pixel_geometries)
        intersects = ((bounds[:, :2] < frame.size) & (bounds[:, 2:] > 0)).all(1)
        if intersects.any():
            is_exclusive = frame.is_pixel_space and not is_aoi and is_unnamed[rows[intersects]].any()
            if is_exclusive and pixel_space_path:
                raise InputError(
                    f"{file} fits both {pixel_space_path} and {path}, which have no georeference. "
                    "Name the layer after its image, or name each feature's image in an 'image' field."
                )
            pixel_space_path = path if is_exclusive else pixel_space_path
            if bool(crs) != bool(frame.georeference.crs):
                name_without_crs = Path(path).name if crs else file.name
                warning_counter.add(
                    f"images taken to share the {subject}' coordinates, for want of a CRS",
                    1,
                    [name_without_crs],
                )
            has_intersection = True
            yield path, rows[intersects], pixel_geometries[intersects]
    if not has_intersection:
        first = next(filter(is_candidate, frames))
        scene_crs = first.georeference.crs
        reprojected_extent = (
            f", which is {_format_extent(get_tree(scene_crs).geometries, scene_crs)}"
            if crs and scene_crs
            else ""
        )
        raise InputError(
            f"The {subject} in {file} miss {'every image' if frames[1:] else 'the image'}. They span "
            f"{_format_extent(geometries, crs)}{reprojected_extent}; "
            f"{first.path} spans {_format_extent(first.footprint, scene_crs)}. "
            "Check that they belong together, that the layer declares its true CRS, and that x (longitude) "
            "comes first."
        )


def _read_header(path: str) -> _Header:
    with open_raster(path) as raster, report_read_errors(path):
        is_signed = raster.dtypes[0].startswith(("float", "int"))
        return _Header(
            Georeference.from_raster(raster), (raster.width, raster.height), raster.count, is_signed
        )


def _create_frame(path: str, header: _Header, y_is_up: bool) -> _SceneFrame:
    """Return a scene's frame. With no georeference it is in pixels, which QGIS shows with negative y."""
    declared, size, band_count, is_signed = header
    georeference = declared or Georeference("", Affine.scale(1, -1 if y_is_up else 1), (0, 0))
    footprint = shapely.transform(shapely.box(0, 0, *size).segmentize(max(size) / 8), georeference.to_map)
    space = georeference.crs, _compute_west_limit(footprint, georeference.crs)
    return _SceneFrame(
        path, get_stem(path), georeference, size, not declared, footprint, space, band_count, is_signed
    )


def _compute_west_limit(footprint: shapely.Polygon, crs: str) -> int | None:
    """Return the longitude below which 360 is added, for a scene that extends past 180; else None."""
    west, _, east, _ = footprint.bounds
    if 180 < east <= 540 and crs and CRS.from_user_input(crs).is_geographic:
        return round((west + east) / 2) - 180
    return None


def reproject_geometries(geometries: Geometries, source: str, target: str) -> Geometries:
    """Reproject `geometries`. One that is outside the domain of the `target` CRS becomes None."""
    xy = reproject(shapely.get_coordinates(geometries), source, target)
    if np.isfinite(xy).all():
        return shapely.set_coordinates(geometries.copy(), xy)
    if len(geometries) == 1:
        return np.array([None])
    # PROJ refuses a whole batch for one point that is out of its range.
    return np.concatenate(
        [reproject_geometries(half, source, target) for half in np.array_split(geometries, 2)]
    )


def _format_extent(geometries: Any, crs: str | None) -> str:
    name = CRS.from_user_input(crs).to_string()[:60] if crs else "no CRS"
    if shapely.is_missing(geometries).all():
        return f"out of range in {name}"
    x0, y0, x1, y1 = shapely.total_bounds(geometries)
    return f"x {x0:.9g} to {x1:.9g}, y {y0:.9g} to {y1:.9g} ({name})"
