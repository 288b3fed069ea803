"""Reading detections and checked objects into the plane of a study area, each object once."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fsodkit.counting.study_area import StudyArea
from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.labels import read_layout
from fsodkit.formats.raw_annotations import DEFAULT_CLASS
from fsodkit.formats.readers.layer_file import Layer, read_layer
from fsodkit.formats.readers.vector import locate_features, read_classes, read_scores, split_multipoints
from fsodkit.formats.writers.vector import build_features
from fsodkit.inference.mosaic import merge_scenes
from fsodkit.scenes.georeference import WGS84
from fsodkit.structures.boxes import Floats
from fsodkit.structures.dataset import Dataset, normalize_class_name
from fsodkit.structures.instances import Instances

log = logging.getLogger(__name__)


def read_feature_table(layout: DatasetLayout, label_field: str | None) -> tuple[Layer, Dataset]:
    """Return a vector file's features, and a dataset with no images that has a row for each, in its CRS.

    Each point of a multipoint is a feature. A blank class is `DEFAULT_CLASS`.
    """
    file, *others = layout.files
    if others:
        raise InputError(f"{file.parent} has several layers. Name one, or merge them.")
    layer = read_layer(file, layout.layer_role)
    is_valid = np.isfinite(shapely.bounds(layer.geometries)).all(1)
    if len(is_valid) and not is_valid.any():
        raise InputError(
            f"{file} has {len(is_valid):,} features, and none has a valid geometry. Export it again."
        )
    if not is_valid.all():
        log.warning("%s: %d features have no geometry, and are not counted.", file.name, (~is_valid).sum())
    indices, geometries = split_multipoints(layer.geometries[is_valid])
    rows = np.flatnonzero(is_valid)[indices]

    names = [name or DEFAULT_CLASS for name in read_classes(layer, label_field, file)]
    spellings: dict[str, str] = {}
    canonical = {
        name: spellings.setdefault(normalize_class_name(name), name) for name in dict.fromkeys(names)
    }
    classes, labels = np.unique(np.array([canonical[name] for name in names], str), return_inverse=True)
    scores = np.array(read_scores(layer, file)[0])
    instances = Instances.from_boxes(shapely.bounds(geometries), labels=labels[rows], scores=scores[rows])
    fields = {name: [values[row] for row in rows.tolist()] for name, values in layer.fields.items()}
    return replace(layer, geometries=geometries, fids=layer.fids[rows], fields=fields), Dataset(
        (), tuple(classes.tolist()), instances
    )


def read_pixel_labels(layout: DatasetLayout, label_field: str | None) -> Dataset:
    """Return the boxes and points of a file that is in pixels, without its ignore regions."""
    dataset = read_layout(layout, label_field, "unknown", keep_points=True, keep_unclassified=True).dataset
    return replace(dataset, instances=dataset.instances[~dataset.instances.ignore])


def locate_layer(layer: Layer, table: Dataset, file: Path, area: StudyArea) -> Dataset:
    """Return the rows of `table` whose feature in `layer`, read from `file`, has its centre in `area`."""
    indices = {path: index for index, path in enumerate(area.paths)}
    parts = []
    for path, rows, geometries in locate_features(layer, file, area.paths, log_warnings=False):
        boxes = shapely.bounds(geometries) + np.tile(area.origins[indices[path]], 2)
        image_indices = np.full(len(rows), indices[path])
        located = replace(table.instances[rows], boxes=boxes, image_indices=image_indices, ids=rows)
        parts.append(located[area.contains(boxes, image_indices)])
    instances = Instances.concatenate(parts)
    instances = instances[np.unique(instances.ids, return_index=True)[1]]
    return Dataset(area.images, table.classes, instances)


def locate_boxes(dataset: Dataset, file: Path, area: StudyArea, merge: bool) -> tuple[Dataset, Floats]:
    """Return the pixel boxes of `dataset` whose centre lies in `area`, and the scores of all on its scenes.

    Args:
        file: The source of `dataset`, for messages.
        merge: Merge the boxes of one object in several scenes, as an exported layer does. Otherwise only the
            boxes of the scene that a location belongs to are kept.
    """
    instances = _reindex_images(dataset, file, area)
    dataset = Dataset(area.images, dataset.classes, instances)
    merge = merge and len(area.images) > 1 and any(area.georeferences)
    if merge:
        instances = merge_scenes(dataset, area.georeferences).instances
    boxes = instances.boxes + np.tile(area.origins[instances.image_indices], 2)
    is_inside = area.contains(boxes, instances.image_indices)
    parts = [replace(instances, boxes=boxes, polygons=None)[is_inside]]
    if merge and not is_inside.all() and all(area.georeferences):
        parts.append(_move_to_owner(replace(dataset, instances=instances[~is_inside]), file, area))
    located = Instances.concatenate(parts)
    return replace(dataset, instances=located), instances.scores


def match_scenes(names: Sequence[str], paths: Sequence[str], file: Path) -> list[int]:
    """Return the index in `paths` of each of the image `names` that `file` has, or -1."""
    indices = {path: index for index, path in enumerate(paths)}
    if indices.keys() <= set(names):
        return [indices.get(name, -1) for name in names]
    return ImageMatcher(paths).match_all(names, file)


def _reindex_images(dataset: Dataset, file: Path, area: StudyArea) -> Instances:
    """Return the instances on the scenes of `area`, with its image indices."""
    indices = match_scenes([image.path for image in dataset.images], area.paths, file)
    sizes = {index: (image.width, image.height) for index, image in zip(indices, dataset.images, strict=True)}
    for index, image in enumerate(area.images):
        if sizes.get(index) != (image.width, image.height):
            raise InputError(
                f"{file} is not about {image.path}: it lists no image of that name and size. "
                "Give --images only scenes that were searched."
            )
    image_indices = np.array(indices)[dataset.instances.image_indices]
    return replace(dataset.instances, image_indices=image_indices)[image_indices >= 0]


def _move_to_owner(dataset: Dataset, file: Path, area: StudyArea) -> Instances:
    """Return the boxes of `dataset` that lie in the region of another scene than their own, in the plane."""
    instances = dataset.instances[np.argsort(dataset.instances.image_indices, kind="stable")]
    dataset = replace(dataset, instances=replace(instances, polygons=None))
    systems = {georeference.crs for georeference in area.georeferences if georeference}
    crs = systems.pop() if len(systems) == 1 else WGS84
    polygons, _ = build_features(dataset, area.georeferences, crs, False)
    return locate_layer(Layer(crs or None, polygons, instances.ids, {}), dataset, file, area).instances
