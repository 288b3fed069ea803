"""Zones: named polygons by which a count is broken down."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from rasterio.crs import CRS

from fsodkit.counting.study_area import StudyArea, keep_polygons, translate_geometries
from fsodkit.errors import InputError, format_list
from fsodkit.formats.fields import format_class_name
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.raw_annotations import WarningCounter, format_quoted_list
from fsodkit.formats.readers.layer_file import Layer, read_layer
from fsodkit.formats.readers.layer_scenes import MISSING_SCENE, match_image_field
from fsodkit.formats.reprojection import SceneFootprints, project_onto_scenes, reproject_geometries
from fsodkit.scenes.georeference import WGS84, reproject
from fsodkit.structures.boxes import Floats, Ints
from fsodkit.structures.dataset import normalize_class_name
from fsodkit.structures.shapely_conversion import Geometries

log = logging.getLogger(__name__)

MAX_ZONES = 10_000
_NAME_PATTERNS = ("zone(name)?", "name", "(district|region|area|site|label|title)(name)?", ".*name.*")
_MIN_PIXEL_AREA = 100
_MIN_OVERLAP = 0.01
_MIN_COVERAGE = 0.98


@dataclass(frozen=True)
class Zones:
    """Z named zones, as P polygons in the coordinates of the detections. They may overlap."""

    names: tuple[str, ...]
    polygons: Geometries
    """(P,)"""
    zone_indices: Ints
    """(P,) the zone of each polygon. The polygons of one zone are disjoint."""
    areas_km2: Floats
    """(Z,) of the part that was searched; NaN if it is unknown."""
    coverage: Floats
    """(Z,) that part as a fraction of the zone; NaN if it is unknown."""

    @classmethod
    def create_empty(cls) -> Self:
        return cls((), np.empty(0, object), np.empty(0, int), np.empty(0), np.empty(0))

    def locate(self, points: Floats) -> tuple[Ints, Ints]:
        """Return the pairs of an index into the (N, 2) `points` and the index of a zone that holds it."""
        if not len(self.polygons):
            return np.empty(0, int), np.empty(0, int)
        polygon_rows, rows = shapely.STRtree(shapely.points(points)).query(self.polygons, "contains")
        return rows, self.zone_indices[polygon_rows]

    def sum_by_zone(self, values: Floats) -> Floats:
        """Return the (Z,) sums of the (P,) `values` of the polygons."""
        return np.bincount(self.zone_indices, values, len(self.names))

    def list_warnings(self) -> list[str]:
        """Return what a reader of the counts by zone has to know: overlaps, and zones not fully searched."""
        warnings = []
        polygons = self.polygons
        pairs = shapely.STRtree(polygons).query(polygons, "intersects")
        for first, second in pairs[:, pairs[0] < pairs[1]].T:
            shared_area = polygons[first].intersection(polygons[second]).area
            if shared_area > _MIN_OVERLAP * min(polygons[first].area, polygons[second].area):
                names = " and ".join(repr(self.names[self.zone_indices[row]]) for row in (first, second))
                warnings.append(
                    f"The zones {names} overlap. An object counts in each, and once in the total."
                )
                break
        if partial := [
            f"{name!r} ({coverage:.0%})"
            for name, coverage in zip(self.names, self.coverage, strict=True)
            if coverage < _MIN_COVERAGE
        ]:
            warnings.append(f"Only the searched part of a zone is counted: {format_list(partial, 5)}.")
        return warnings


def project_zones(path: Path, name_field: str | None, area: StudyArea) -> Zones:
    """Return the zones of the layer `path` in the plane of `area`, clipped to it."""
    layer, names, zone_indices = _read_zone_layer(path, name_field)
    named_scenes = match_image_field(layer, ImageMatcher(area.paths), path)
    rows = np.flatnonzero((named_scenes != MISSING_SCENE) | any(area.georeferences))
    warning_counter = WarningCounter()
    scene_indices = {scene: index for index, scene in enumerate(area.paths)}
    parts = defaultdict(list)
    for scene, indices, polygons_px in project_onto_scenes(
        layer.geometries[rows],
        layer.crs,
        SceneFootprints(area.paths),
        path,
        warning_counter,
        is_aoi=True,
        scene_indices=named_scenes[rows],
        subject="zones",
    ):
        scene_index = scene_indices[scene]
        polygons = translate_geometries(polygons_px, area.origins[np.full(len(indices), scene_index)])
        clipped = shapely.intersection(keep_polygons(polygons), area.regions[scene_index])
        for zone_index, polygon in zip(zone_indices[rows[indices]], keep_polygons(clipped), strict=True):
            parts[zone_index, scene_index].append(polygon)
    polygons = np.array([shapely.union_all(group) for group in parts.values()], object)
    zone_of_part, scene_of_part = np.transpose(list(parts))
    areas_px = shapely.area(polygons)
    if layer.crs and not any(area.georeferences) and areas_px.sum() < _MIN_PIXEL_AREA:
        raise InputError(
            f"{path} is in map coordinates, and {area.paths[0]} has no georeference. "
            "Georeference the image, or draw the zones on it in pixels."
        )
    warning_counter.log()
    areas_km2 = np.bincount(zone_of_part, areas_px * area.pixel_areas_km2[scene_of_part], len(names))
    coverage = (areas_km2 / _measure_zones(layer, zone_indices)).clip(max=1)
    coverage[np.bincount(zone_of_part, areas_px, len(names)) == 0] = 0
    return Zones(names, polygons, zone_of_part, areas_km2, coverage)


def reproject_zones(path: Path, name_field: str | None, crs: str | None, role: str = "zones") -> Zones:
    """Return the zones of the layer `path` in `crs`, whole. None means that the coordinates have no CRS.

    With the `role` "aoi", all the polygons form one zone.
    """
    layer, names, zone_indices = _read_zone_layer(path, name_field, role)
    geometries = (
        reproject_geometries(layer.geometries, layer.crs, crs) if crs and layer.crs else layer.geometries
    )
    polygons = _dissolve_zones(geometries, zone_indices)
    areas_km2 = _measure_zones(replace(layer, crs=layer.crs or crs), zone_indices)
    return Zones(names, polygons, np.arange(len(names)), areas_km2, np.full(len(names), np.nan))


def _read_zone_layer(
    path: Path, name_field: str | None, role: str = "zones"
) -> tuple[Layer, tuple[str, ...], Ints]:
    """Return the layer's polygons, the distinct zone names, and the zone index of each polygon."""
    layer = read_layer(path, role)
    if len(layer.fids) > MAX_ZONES:
        raise InputError(f"{path} has {len(layer.fids):,} features, above the limit of {MAX_ZONES:,}.")
    polygons = keep_polygons(layer.geometries)
    rows = np.flatnonzero(shapely.area(polygons) > 0)
    if not len(rows):
        raise InputError(f"{path} contains no polygon. Give --{role} polygons, not points or lines.")
    if len(rows) < len(polygons):
        log.warning(
            "%s: %d features are not polygons, and are left out.", path.name, len(polygons) - len(rows)
        )
    field = _select_name_field(layer, name_field, path) if role == "zones" else None
    values = layer.fields[field] if field else [None] * len(layer.fids)
    names = [format_class_name(values[row]) or f"feature {layer.fids[row]}" for row in rows]
    if role == "aoi":
        names = [role] * len(rows)
    indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    # A long straight edge is curved in another CRS.
    polygons = shapely.segmentize(polygons[rows], shapely.length(polygons[rows]) / 64)
    fields = {name: [column[row] for row in rows] for name, column in layer.fields.items()}
    zone_indices = np.array([indices[name] for name in names])
    return (
        replace(layer, geometries=polygons, fids=layer.fids[rows], fields=fields),
        tuple(indices),
        zone_indices,
    )


def _select_name_field(layer: Layer, requested: str | None, path: Path) -> str | None:
    """Return `requested`, else a field that is named like a name, else one whose values all differ."""
    if requested is not None:
        for field in layer.fields:
            if normalize_class_name(field) == normalize_class_name(requested):
                return field
        raise InputError(
            f"{path} has no field {requested!r}. Set --zone-field to one of "
            f"{format_quoted_list(layer.fields, 100)}."
        )
    texts = {field: [*map(format_class_name, values)] for field, values in layer.fields.items()}
    candidates = [
        field
        for pattern in _NAME_PATTERNS
        for field, values in texts.items()
        if any(values) and re.fullmatch(pattern, normalize_class_name(field))
    ]
    unique = [field for field, values in texts.items() if all(values) and len(set(values)) == len(values)]
    for field_type in (str, int):
        candidates += [field for field in unique if isinstance(layer.fields[field][0], field_type)]
    if candidates:
        log.info(
            "%s: naming the zones by the field %r. --zone-field chooses another.", path.name, candidates[0]
        )
    return next(iter(candidates), None)


def _measure_zones(layer: Layer, zone_indices: Ints) -> Floats:
    """Return the (Z,) ground area of each zone in km², or NaN if the layer has no CRS."""
    if not layer.crs:
        return np.full(zone_indices.max() + 1, np.nan)
    longitude, latitude = reproject(shapely.get_coordinates(layer.geometries[0])[:1], layer.crs, WGS84)[0]
    geometries = layer.geometries
    unit_m = 1.0
    if np.isfinite(latitude):
        equal_area_crs = f"+proj=laea +lat_0={latitude} +lon_0={longitude} +datum=WGS84"
        geometries = reproject_geometries(geometries, layer.crs, equal_area_crs)
    else:  # a site grid, which has units but no datum
        unit_m = CRS.from_user_input(layer.crs).units_factor[1]
    areas = shapely.area(_dissolve_zones(geometries, zone_indices))
    return np.where(areas > 0, areas * unit_m**2 / 1e6, np.nan)


def _dissolve_zones(polygons: Geometries, zone_indices: Ints) -> Geometries:
    """Return the (Z,) union of each zone's `polygons`."""
    groups = defaultdict(list)
    for zone_index, polygon in zip(zone_indices, keep_polygons(polygons), strict=True):
        groups[zone_index].append(polygon)
    return np.array([shapely.union_all(groups[index]) for index in range(len(groups))], object)
