"""Reader of GeoPackage, GeoJSON, Shapefile, FlatGeobuf and KML layers, reprojected from any CRS."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from fsodkit.errors import InputError
from fsodkit.formats.fields import (
    SOURCE_FIELD,
    format_class_name,
    parse_example_flags,
    select_class_field,
    select_score_field,
)
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.raw_annotations import (
    DEFAULT_CLASS,
    RawAnnotation,
    RawDataset,
    RawImage,
    ReadOptions,
    WarningCounter,
    parse_finite,
)
from fsodkit.formats.readers.kml import FOLDER_FIELD, KML_SUFFIXES, has_class_data, infer_placemark_classes
from fsodkit.formats.readers.layer_file import Layer, read_layer
from fsodkit.formats.readers.layer_scenes import (
    ANY_SCENE,
    MISSING_SCENE,
    find_redundant_scenes,
    match_image_field,
)
from fsodkit.formats.reprojection import SceneFootprints, project_onto_scenes
from fsodkit.scenes.acquisitions import group_by_acquisition
from fsodkit.structures.boxes import compute_areas, compute_sizes
from fsodkit.structures.dataset import normalize_class_name

SceneFeatures = tuple[str, NDArray[np.intp], NDArray[np.object_]]
"""A scene's path, the rows of the features on it, and their geometries in its pixels."""


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read vector layers and project their polygons to the pixels of the requested images."""
    if not options.image_paths:
        raise InputError(f"{files[0]} is a map layer, which has no pixels of its own. Give its images too.")
    raw = RawDataset("feature", lists_empty_images=False, shares_images=True)
    frames = SceneFootprints(options.image_paths)
    image_names = ImageMatcher(options.image_paths)
    layers = {file: read_layer(file, options.layer_role) for file in files}
    scene_indices = {file: match_image_field(layer, image_names, file) for file, layer in layers.items()}
    named_indices = {index for indices in scene_indices.values() for index in indices.tolist()}
    named_scenes = {options.image_paths[index] for index in named_indices if index >= 0}
    if ANY_SCENE in named_indices:
        raw.excluded_images = find_redundant_scenes(frames, named_scenes, raw.warnings)
    get_groups = cache(lambda: group_by_acquisition(frames.get_georeferences()))
    for file, layer in layers.items():
        locate = partial(_locate_features, layer, file, scene_indices[file], frames, get_groups, raw)
        _add_labels(layer, file, options, locate, raw)
    _check_duplicate_classes(raw)
    return raw


def locate_features(
    layer: Layer, file: Path, scenes: Sequence[str], log_warnings: bool = True
) -> Iterator[SceneFeatures]:
    """Yield the features of `layer`, of any geometry type, that lie on each of `scenes`, in its pixels.

    They are assigned to scenes as labels are. `file` is the layer's source, for messages.
    """
    raw = RawDataset("feature", lists_empty_images=False, shares_images=True)
    frames = SceneFootprints(scenes)
    scene_indices = match_image_field(layer, ImageMatcher(scenes), file)
    get_groups = cache(lambda: group_by_acquisition(frames.get_georeferences()))
    rows = np.flatnonzero(shapely.get_num_coordinates(layer.geometries))
    yield from _locate_features(layer, file, scene_indices, frames, get_groups, raw, rows)
    if log_warnings:
        raw.warnings.log()


def _add_labels(
    layer: Layer,
    file: Path,
    options: ReadOptions,
    locate: Callable[[NDArray[np.intp]], Iterator[SceneFeatures]],
    raw: RawDataset,
) -> None:
    names = read_classes(layer, options.label_field, file, options.keep_points)
    scores, example_flags = read_scores(layer, file)
    raw.warnings.add("layers with no features", not len(layer.fids), [file.name])
    valid_rows = _select_valid_rows(layer, names, file, raw.warnings, options.keep_points)
    for path, feature_rows, features in locate(valid_rows):
        indices, geometries = split_multipoints(features)
        rows = feature_rows[indices]
        image = raw.add_image(RawImage(path, file))
        boxes = shapely.bounds(geometries)
        is_box = np.isclose(shapely.area(geometries), compute_areas(boxes), rtol=1e-6)
        geometries[is_box] = None
        for row, box, polygon in zip(rows, boxes.tolist(), geometries, strict=True):
            fid = int(layer.fids[row])
            raw.annotations.append(
                RawAnnotation(
                    image,
                    names[row],
                    box,
                    fid,
                    score=scores[row],
                    polygon=polygon,
                    is_example=example_flags[row],
                )
            )


def split_multipoints(geometries: NDArray[np.object_]) -> tuple[NDArray[np.intp], NDArray[np.object_]]:
    """Return indices into `geometries` and their geometries, with a row for each point of a multipoint."""
    is_multipoint = shapely.get_type_id(geometries) == shapely.GeometryType.MULTIPOINT
    points, point_rows = shapely.get_parts(geometries[is_multipoint], return_index=True)
    indices = np.r_[np.flatnonzero(~is_multipoint), np.flatnonzero(is_multipoint)[point_rows]]
    return indices, np.r_[geometries[~is_multipoint], points]


def _locate_features(
    layer: Layer,
    file: Path,
    scene_indices: NDArray[np.intp],
    frames: SceneFootprints,
    get_groups: Callable[[], dict[str, int]],
    raw: RawDataset,
    rows: NDArray[np.intp],
) -> Iterator[SceneFeatures]:
    """Yield the `rows` that lie on each scene.

    A feature that names its scene lies on that scene and its neighbours, not on another date of that area.
    """
    notes = raw.warnings
    is_missing = scene_indices[rows] == MISSING_SCENE
    _count_features(notes, "labels dropped because their image is missing", layer, file, rows[is_missing])
    rows = rows[~is_missing]
    pixel_boxes = _read_pixel_boxes(layer, file)
    has_pixel_box = (scene_indices[rows] >= 0) & ~shapely.is_missing(pixel_boxes[rows])
    rows_by_scene = defaultdict(list)
    for row in rows[has_pixel_box]:
        rows_by_scene[frames.paths[scene_indices[row]]].append(row)
    for path, scene_rows in rows_by_scene.items():
        yield path, np.array(scene_rows), pixel_boxes[scene_rows]
    rows = rows[~has_pixel_box]
    row_scenes = scene_indices[rows]
    groups = get_groups() if (row_scenes >= 0).any() else {}
    # A scene with no georeference is in a group of its own.
    group_by_path = {path: groups.get(path, -1 - index) for index, path in enumerate(frames.paths)}
    feature_groups = np.array([*group_by_path.values()])[row_scenes.clip(0)]
    scene_counts = np.zeros(len(rows), int)
    for path, indices, geometries in project_onto_scenes(
        layer.geometries[rows], layer.crs, frames, file, notes, scene_indices=row_scenes
    ):
        keep = (row_scenes[indices] == ANY_SCENE) | (feature_groups[indices] == group_by_path[path])
        if keep.any() and path not in raw.excluded_images:
            scene_counts[indices[keep]] += 1
            yield path, rows[indices[keep]], geometries[keep]
    _count_features(notes, "labels dropped for lying outside the image", layer, file, rows[scene_counts == 0])
    _count_features(
        notes, "labels that fall on several images, kept in each", layer, file, rows[scene_counts > 1]
    )


def read_classes(layer: Layer, label_field: str | None, file: Path, keep_points: bool = False) -> list[str]:
    """Each feature's class; empty if its class field is blank.

    Beside KML polygons, pins are often notes, so with `keep_points` a pin must be named for a class.
    """
    if file.suffix.lower() in KML_SUFFIXES and label_field is None and not has_class_data(layer.fields):
        dimensions = shapely.get_dimensions(layer.geometries)
        is_object = dimensions == (0 if keep_points and 2 not in dimensions else 2)
        names = list(compress(layer.fields["Name"], is_object))
        directories = list(compress(layer.fields[FOLDER_FIELD], is_object))
        inferred = infer_placemark_classes(names, directories, file)
        spellings = {normalize_class_name(name): name for name in inferred} if keep_points else {}
        classes = iter(inferred)
        return [
            next(classes) if has_class else spellings.get(normalize_class_name(format_class_name(name)), "")
            for has_class, name in zip(is_object, layer.fields["Name"], strict=True)
        ]
    field = select_class_field(layer.fields, label_field, file)
    return (
        [DEFAULT_CLASS] * len(layer.fids) if field is None else [*map(format_class_name, layer.fields[field])]
    )


def _read_pixel_boxes(layer: Layer, file: Path) -> NDArray[np.object_]:
    """xView's `bounds_imcoords` as polygons in pixels; None where a feature has no such value."""
    boxes = np.full((len(layer.fids), 4), np.nan)
    for row, text in enumerate(map(format_class_name, layer.fields.get("bounds_imcoords", ()))):
        if text:
            try:
                xmin, ymin, xmax, ymax = map(parse_finite, text.strip("[]").split(","))
            except ValueError:
                raise InputError(
                    f"{file}, feature {layer.fids[row]}: bounds_imcoords must be xmin,ymin,xmax,ymax, not "
                    f"{text!r:.60}. Correct or clear it."
                ) from None
            boxes[row] = xmin, ymin, xmax, ymax
    return shapely.box(*boxes.T)


def _check_duplicate_classes(raw: RawDataset) -> None:
    """Reject two layers with one class on one scene: one may be a copy, or detections."""
    first_files: dict[tuple[str, str], Path] = {}
    for image, name in dict.fromkeys((label.image_index, label.class_name) for label in raw.annotations):
        entry = raw.images[image]
        first_file = first_files.setdefault((entry.name, normalize_class_name(name)), entry.file)
        if first_file != entry.file:
            raise InputError(
                f"{entry.name} has labels of class {name!r} in both {first_file} and {entry.file}. "
                "Choose one with --labels, merge them, or give each its own class in a 'label' field."
            )


def _count_features(
    warning_counter: WarningCounter, reason: str, layer: Layer, file: Path, rows: NDArray[np.intp]
) -> None:
    warning_counter.add(reason, len(rows), (f"{file.name}, feature {fid}" for fid in layer.fids[rows]))


def _select_valid_rows(
    layer: Layer, names: list[str], file: Path, warning_counter: WarningCounter, keep_points: bool
) -> NDArray[np.intp]:
    """Return the rows that have both a polygon and a class, and count the others in `warning_counter`.

    With `keep_points`, points count as polygons, and a polygon that has collapsed to a point has no geometry.
    """
    points, row_indices = shapely.get_coordinates(layer.geometries, return_index=True)
    has_geometry = shapely.get_num_coordinates(layer.geometries) > 0
    has_geometry[row_indices[~(np.abs(points) < 1e15).all(1)]] = False
    dimensions = shapely.get_dimensions(layer.geometries)
    if keep_points:
        has_geometry &= (dimensions == 0) | compute_sizes(shapely.bounds(layer.geometries)).any(1)
    is_polygon = has_geometry & ((dimensions == 2) | (keep_points & (dimensions == 0)))
    if len(is_polygon) and not is_polygon.any():
        unsupported = "lines" if keep_points else "points or lines"
        description = unsupported if has_geometry.any() else "features with no valid geometry"
        raise InputError(
            f"{file} contains only {description}. Draw a polygon or a rectangle around each object."
        )
    is_valid = is_polygon & np.array([bool(name) for name in names], bool)
    is_multipart = (shapely.get_num_geometries(layer.geometries) > 1) & (dimensions == 2)
    masks_by_reason = {
        "labels dropped for having no geometry": ~has_geometry,
        "labels dropped for being points or lines": has_geometry & ~is_polygon,
        "labels dropped for having no class": is_polygon & ~is_valid,
        "labels in several parts, each kept as one object": is_valid & is_multipart,
    }
    for reason, mask in masks_by_reason.items():
        _count_features(warning_counter, reason, layer, file, np.flatnonzero(mask))
    return np.flatnonzero(is_valid)


def read_scores(layer: Layer, file: Path) -> tuple[list[float], list[bool]]:
    """Return each feature's score, and whether it is an example. A missing score is 1."""
    field = select_score_field(layer.fields, file)
    row_count = len(layer.fids)
    if field is None:
        return [1.0] * row_count, [False] * row_count
    try:
        values = np.array([None if value == "" else value for value in layer.fields[field]], float)
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: the field {field!r} must contain numbers ({error}). Rename it.") from error
    scores = np.nan_to_num(values, nan=1).tolist()
    source_columns = (
        values for name, values in layer.fields.items() if normalize_class_name(name) == SOURCE_FIELD
    )
    return scores, parse_example_flags(next(source_columns, [None] * row_count), scores)
