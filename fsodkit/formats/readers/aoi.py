"""A vector layer as an area of interest, or as the areas in which every object is labelled."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import WarningCounter
from fsodkit.formats.readers.layer_file import read_layer
from fsodkit.formats.readers.vector import locate_features
from fsodkit.formats.reprojection import SceneFootprints, project_onto_scenes
from fsodkit.scenes.acquisitions import group_by_acquisition
from fsodkit.structures.boxes import Floats
from fsodkit.structures.shapely_conversion import Geometries


def read_aoi(path: Path, scenes: Sequence[str], log_warnings: bool = True) -> dict[str, shapely.Geometry]:
    """Return the union of the polygons in the layer `path`, in the pixels of each of `scenes`.

    The geometry is empty for a scene that no polygon intersects.
    """
    layer = read_layer(path, "aoi")
    notes = WarningCounter()
    polygons = shapely.get_parts(shapely.make_valid(layer.geometries, method="structure"))
    polygons = polygons[shapely.area(polygons) > 0]
    if not len(polygons):
        raise InputError(f"{path} contains no polygon. Give --aoi a layer of polygons, not points or lines.")
    polygons = _densify(polygons)
    projected = project_onto_scenes(polygons, layer.crs, SceneFootprints(scenes), path, notes, is_aoi=True)
    aoi_by_scene = {
        scene: shapely.union_all(shapely.make_valid(pixel_polygons)) for scene, _, pixel_polygons in projected
    }
    if log_warnings:
        notes.log()
    return {scene: aoi_by_scene.get(scene, shapely.Polygon()) for scene in scenes}


def read_complete_areas(path: Path, example_centres: Mapping[str, Floats]) -> dict[str, shapely.Geometry]:
    """Return the union of the polygons in the layer `complete` of `path`, in the pixels of each scene.

    Unlike an area of interest, a polygon is assigned to scenes as a label is, and the layer may be empty.
    It applies to one date only. The geometry is empty for a scene with no polygon.

    Args:
        example_centres: The (N, 2) centres of the examples in pixels, by the path of each scene.
    """
    layer = read_layer(path, "complete")
    polygons = shapely.make_valid(layer.geometries, method="structure")
    has_area = shapely.area(polygons) > 0
    if shapely.get_num_coordinates(polygons).any() and not has_area.any():
        raise InputError(f"{path} contains no polygon. Give --complete polygons, not points or lines.")
    geometries = np.full(len(polygons), None)
    geometries[has_area] = _densify(polygons[has_area])
    scenes = list(example_centres)
    located = list(locate_features(replace(layer, geometries=geometries), path, scenes))
    dates = group_by_acquisition(SceneFootprints(scenes).get_georeferences())
    evidence: defaultdict[int, dict[int, tuple[bool, bool]]] = defaultdict(dict)
    for scene, rows, pixel_polygons in located:
        centres = example_centres[scene]
        occupied = shapely.STRtree(shapely.points(centres)).query(pixel_polygons, "intersects")[0]
        date = dates.get(scene, 0)
        for row, is_occupied in zip(rows, np.isin(range(len(rows)), occupied).tolist(), strict=True):
            evidence[row][date] = max(
                evidence[row].get(date, (False, False)), (is_occupied, len(centres) > 0)
            )
    selected_dates = {row: _select_date(by_date, path, layer.fids[row]) for row, by_date in evidence.items()}
    areas = dict.fromkeys(scenes, shapely.Polygon())
    for scene, rows, pixel_polygons in located:
        is_selected = [selected_dates[row] == dates.get(scene, 0) for row in rows]
        if any(is_selected):
            areas[scene] = shapely.union_all(shapely.make_valid(pixel_polygons[is_selected]))
    return areas


def _select_date(evidence: Mapping[int, tuple[bool, bool]], path: Path, fid: int) -> int:
    """Return the one acquisition in which the feature `fid` holds examples, or else whose scene has any."""
    best = max(evidence.values())
    date, *others = (date for date, value in evidence.items() if value == best)
    if others:
        raise InputError(
            f"{path}, feature {fid}: the area lies on scenes of several dates, and the examples do not show "
            "which was checked. Name the scene in a field `image`, or give only the scenes of one date."
        )
    return date


def _densify(polygons: Geometries) -> Geometries:
    """Add vertices to `polygons`, since a long straight edge is curved in another CRS."""
    return shapely.segmentize(polygons, shapely.length(polygons) / 200)
