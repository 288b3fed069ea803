"""The `splits` artifact of `find`, in which every class is novel and every scene is a training scene."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.schemas.detections import read_detections, write_detections
from fsodkit.artifacts.schemas.splits import write_splits
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.data.complete_areas import load_complete_areas, write_complete_polygons
from fsodkit.data.point_examples import MIN_SIZE_PX, expand_example_points, expand_reject_points, find_points
from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout, discover_layout
from fsodkit.formats.fields import NO_FIELD
from fsodkit.formats.labels import LabelledData, contains_points, read_layout
from fsodkit.formats.raw_annotations import WarningCounter
from fsodkit.scenes.files import list_input_files, list_layer_files
from fsodkit.scenes.input_spec import BandSelection
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.sources import list_scene_files
from fsodkit.settings.base import Settings
from fsodkit.settings.find import FindSettings
from fsodkit.settings.geometry import DEFAULT_SEGMENTER
from fsodkit.structures.boxes import OUTWARD, Flags, Floats, compute_areas
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.spatial_index import find_intersecting_pairs, find_overlapping

REVISION = 6
MAX_CLASSES = 100
_REJECTS_FILE = "rejects.npz"
_POINTS_FILE = "points.npz"
_POINT_FORMATS = ("vector", "csv")
"""In the other formats, a box of zero size is a stray click."""
_MIN_VALID_FRACTION = 0.1
_POINT_RADIUS_PX = 2
_MIN_TRUNCATED_AREA_FRACTION = 0.25


class _ExampleSettings(Settings):
    examples: tuple[str, ...]
    rejects: tuple[str, ...]
    complete: str | None
    object_size: str | None
    segmenter: str
    label_format: str
    label_field: str | None
    bands: BandSelection | None
    alpha: Any


def prepare_examples(
    workspace: Workspace,
    scenes: Sequence[str],
    examples: str | Path,
    rejects: str | Path | None,
    complete: Path | None,
    settings: FindSettings,
    force: bool,
) -> Artifact:
    """Validate the examples and rejects of `find`, and return them as a `splits` artifact.

    Args:
        scenes: Image paths or URLs.
        examples: A label file with boxes or points of the target objects.
        rejects: A label file with false positives, whose classes are not read.
        complete: A layer of polygons inside which every object is an example.
        force: Rebuild the artifact even if the workspace holds it.
    """
    layouts = [discover_layout(scenes, examples, settings.label_format, layer_role="examples")]
    if rejects:
        layouts.append(discover_layout(scenes, rejects, layer_role="rejects"))
    if complete and not complete.is_file():
        raise InputError(
            f"{complete}: no such file. Give --complete a GeoPackage, GeoJSON or Shapefile of polygons."
        )
    # Another segmenter, which may be meant only for the output's shapes, must not cause retraining.
    is_custom = settings.segmenter != DEFAULT_SEGMENTER and not settings.object_size
    uses_custom = (
        is_custom
        and layouts[0].format in _POINT_FORMATS
        and contains_points(layouts[0], settings.label_field)
    )
    example_settings = _ExampleSettings(
        examples=tuple(map(str, layouts[0].files)),
        rejects=tuple(str(file) for layout in layouts[1:] for file in layout.files),
        complete=complete and str(complete.resolve()),
        object_size=settings.object_size,
        segmenter=settings.segmenter if uses_custom else DEFAULT_SEGMENTER,
        label_format=layouts[0].format,
        label_field=settings.label_field,
        bands=settings.scan.bands,
        alpha=settings.scan.alpha or "auto",
    )

    def build(staging: StagingDirectory) -> dict[str, Any]:
        data = _read_marks(layouts[0], example_settings.label_field)
        complete_areas = load_complete_areas(complete, data.dataset) if complete else {}
        warning_counter = WarningCounter()
        dataset = _filter_valid_examples(data.dataset, examples, example_settings, warning_counter)
        dataset = _drop_unused_classes(dataset, examples)
        negatives = _load_rejects(layouts[1], dataset, warning_counter) if rejects else Instances.from_boxes()
        points = np.r_[_get_points(dataset.instances), _get_points(negatives)]
        dataset = expand_example_points(dataset, settings, warning_counter)
        negatives = expand_reject_points(negatives, dataset)
        is_overruled = _find_overruled(negatives, points[len(dataset.instances) :], dataset.instances)
        warning_counter.add("rejects that lie on an example, which overrules them", int(is_overruled.sum()))
        negatives = negatives[~is_overruled]
        points = np.delete(points, len(dataset.instances) + np.flatnonzero(is_overruled), axis=0)
        warning_counter.log()
        if not np.isnan(points).all():
            np.savez(staging.path / _POINTS_FILE, allow_pickle=False, point_px=points)
        write_splits(staging.path, dataset)
        write_complete_polygons(staging.path, complete_areas)
        write_detections(staging.path / _REJECTS_FILE, replace(dataset, instances=negatives))
        return {
            "format": data.format,
            "base": [],
            "novel": dataset.novel,
            "scenes": {"train": len(dataset.images), "test": 0},
            "examples": dataset.instances[~dataset.instances.ignore].count_by_class(dataset.classes),
            "rejects": len(negatives),
            "notes": {**data.warning_counts, **warning_counter.counts},
        }

    files = [file for layout in layouts for file in (*layout.files, *layout.auxiliary_files)]
    files += list_layer_files(complete) if complete else []
    if uses_custom and Path(settings.segmenter).expanduser().exists():
        files += list_input_files(settings.segmenter)
    sources: list[str | Path] = [*list_scene_files(layouts[0].image_paths), *files]
    return workspace.produce(
        "splits",
        stage="find",
        revision=REVISION,
        settings=example_settings,
        build=build,
        sources=sources,
        force=force,
    )


def read_rejects(splits: Artifact) -> Instances:
    """Return the rejected boxes in `splits`, if any, in pixels and with the examples' image indices."""
    if _REJECTS_FILE not in splits.manifest.files:
        return Instances.from_boxes()
    return read_detections(splits.file(_REJECTS_FILE)).instances


def read_points(splits: Artifact) -> Floats | None:
    """Return the (N, 2) point of each example and then of each reject, NaN for a box; None without any."""
    if _POINTS_FILE not in splits.manifest.files:
        return None
    path = splits.file(_POINTS_FILE)
    with report_corruption(path, "file of points"), np.load(path, allow_pickle=False) as file:
        return file["point_px"]


def _read_marks(layout: DatasetLayout, label_field: str | None) -> LabelledData:
    return read_layout(layout, label_field, "unknown", keep_points=layout.format in _POINT_FORMATS)


def _get_points(instances: Instances) -> Floats:
    return np.where(find_points(instances)[:, None], instances.boxes[:, :2], np.nan)


def _filter_valid_examples(
    dataset: Dataset, file: str | Path, example_settings: _ExampleSettings, warning_counter: WarningCounter
) -> Dataset:
    """Drop examples that lie on nodata or are too small, and mark truncated examples as ignored."""
    instances = dataset.instances
    if instances.ignore.all():
        raise InputError(
            f"{file} holds no example. Draw a box around each of about ten objects, and save it."
        )
    if (instances.origin == Origin.EXAMPLE).any():
        reason = "detections of an earlier run (source = model), taken as examples"
        warning_counter.add(reason, int((instances.origin != Origin.EXAMPLE).sum()))
    has_data = np.ones(len(instances), bool)
    is_point = find_points(instances)
    windows = np.ceil(instances.boxes * OUTWARD + _POINT_RADIUS_PX * is_point[:, None]) * OUTWARD
    top_to_bottom = np.argsort(instances.boxes[:, 1])
    for image_index in np.unique(instances.image_indices):
        with Scene(
            dataset.images[image_index].path, example_settings.bands, alpha=example_settings.alpha
        ) as scene:
            for row in top_to_bottom[instances.image_indices[top_to_bottom] == image_index]:
                window = windows[row].clip(0, [scene.width, scene.height] * 2).tolist()
                has_data[row] = scene.picture(window, (16, 16))[1].mean() >= _MIN_VALID_FRACTION
    is_too_small = ((instances.boxes[:, 2:] - instances.boxes[:, :2]).min(1) < MIN_SIZE_PX) & ~is_point
    drop_masks = {"lying on nodata": ~has_data, f"being under {MIN_SIZE_PX} px across": is_too_small}
    keep = has_data & ~is_too_small
    if instances.ignore[keep].all():
        causes = " or ".join(cause for cause, rows in drop_masks.items() if rows.any())
        raise InputError(
            f"Every example in {file} was dropped for {causes}. Check that it belongs to this scene, and "
            "draw each box around a whole object."
        )
    for cause, rows in drop_masks.items():
        corners = zip(instances.image_indices[rows], instances.boxes[rows], strict=True)
        locations = (
            f"{dataset.images[index].id} at x {x:.0f}, y {y:.0f} px" for index, (x, y, _, _) in corners
        )
        warning_counter.add(f"examples dropped for {cause}", int(rows.sum()), locations)
    instances = instances[keep]
    is_truncated = _find_truncated(instances, dataset)
    warning_counter.add(
        "examples not learned from, for being cut by the edge of their scene", int(is_truncated.sum())
    )
    examples = Instances.from_boxes(
        instances.boxes,
        instances.polygons,
        areas=instances.areas,
        image_indices=instances.image_indices,
        labels=instances.labels,
        ignore=instances.ignore | is_truncated,
    )
    return replace(dataset, instances=examples)


def _find_truncated(instances: Instances, dataset: Dataset) -> Flags:
    """Return a mask of the boxes at a scene's edge that are much smaller than the largest of their class."""
    image_bounds = np.array([(0, 0, image.width, image.height) for image in dataset.images])
    touches_edge = (instances.boxes == image_bounds[instances.image_indices]).any(1)
    areas = np.where(instances.ignore, 0, compute_areas(instances.boxes))
    max_areas = np.zeros(len(dataset.classes))
    np.maximum.at(max_areas, instances.labels, areas)
    is_small = areas < _MIN_TRUNCATED_AREA_FRACTION * max_areas[instances.labels]
    return touches_edge & is_small & ~instances.ignore & ~find_points(instances)


def _drop_unused_classes(dataset: Dataset, file: str | Path) -> Dataset:
    """Drop the classes that `file` declares but has no example of, and mark the others as novel."""
    used_labels = np.unique(dataset.instances.labels[~dataset.instances.ignore])
    if len(used_labels) > MAX_CLASSES:
        raise InputError(
            f"{file} has {len(used_labels)} classes, above the limit of {MAX_CLASSES}. "
            f"Check --label-field, or set it to '{NO_FIELD}' if all the examples are of one class."
        )
    instances = dataset.instances[np.isin(dataset.instances.labels, used_labels)]
    classes = tuple(dataset.classes[index] for index in used_labels)
    instances = replace(instances, labels=used_labels.searchsorted(instances.labels))
    return Dataset(dataset.images, classes, instances, classes)


def _load_rejects(layout: DatasetLayout, examples: Dataset, warning_counter: WarningCounter) -> Instances:
    rejects = _read_marks(layout, NO_FIELD).dataset
    # Each file is read without the scenes that are redundant for it, so image indices can differ.
    indices = {image.path: index for index, image in enumerate(examples.images)}
    index_map = np.array([indices.get(image.path, -1) for image in rejects.images])
    image_indices = index_map[rejects.instances.image_indices]
    warning_counter.add("rejects dropped because their image is left out", int((image_indices < 0).sum()))
    return Instances.from_boxes(rejects.instances.boxes, image_indices=image_indices)[image_indices >= 0]


def _find_overruled(rejects: Instances, points: Floats, examples: Instances) -> Flags:
    """Return the mask of `rejects` that match an example, or whose row of (N, 2) `points` is in one."""
    is_overruled = find_overlapping(rejects, examples)
    point_rows = np.flatnonzero(~np.isnan(points[:, 0]))
    for indices, _ in find_intersecting_pairs(
        np.tile(points[point_rows], 2),
        examples.boxes,
        rejects.image_indices[point_rows],
        examples.image_indices,
    ):
        is_overruled[point_rows[indices]] = True
    return is_overruled
