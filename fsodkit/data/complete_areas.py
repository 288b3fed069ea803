"""The complete areas of `find`, inside which every object is an example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely

from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.store import Artifact
from fsodkit.formats.readers.aoi import read_complete_areas
from fsodkit.structures.boxes import Flags, compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.shapely_conversion import convert_from_shapely

_COMPLETE_FILE = "complete.npz"
_TOLERANCE_PX = 0.01


def load_complete_areas(file: Path, examples: Dataset) -> dict[str, Polygons]:
    """Return the polygons of the layer `file` as one row for each scene that has any, by path, in pixels.

    The ignore regions of `examples` are cut out, since the objects in them are not marked.
    """
    by_image = zip(examples.images, examples.instances.split_by_image(len(examples.images)), strict=True)
    geometries = read_complete_areas(
        file, {image.path: compute_centres(part.boxes) for image, part in by_image}
    )
    ignored = examples.instances[examples.instances.ignore].split_by_image(len(examples.images))
    areas = {}
    for image, regions in zip(examples.images, ignored, strict=True):
        geometry = geometries[image.path] & shapely.box(0, 0, image.width, image.height)
        geometry -= shapely.union_all(shapely.box(*regions.boxes.T))
        geometry = geometry.buffer(0).simplify(_TOLERANCE_PX)  # without lines and collinear vertices
        if polygons := convert_from_shapely(np.array([geometry])):
            areas[image.path] = polygons
    return areas


def write_complete_polygons(directory: Path, areas: Mapping[str, Polygons]) -> None:
    """Store `areas`, which are by scene path, in the `splits` artifact `directory`."""
    if areas:
        columns = vars(Polygons.concatenate([*areas.values()]))
        np.savez(directory / _COMPLETE_FILE, allow_pickle=False, paths=[*areas], **columns)


def read_complete_polygons(splits: Artifact) -> dict[str, Polygons]:
    """Return the complete areas in `splits`: one row in pixels for each scene that has any, by path."""
    if _COMPLETE_FILE not in splits.manifest.files:
        return {}
    path = splits.file(_COMPLETE_FILE)
    with report_corruption(path, "file of complete areas"), np.load(path, allow_pickle=False) as file:
        columns = dict(file)
        paths = columns.pop("paths").tolist()
        return dict(zip(paths, Polygons(**columns).split(range(len(paths) + 1)), strict=True))


def find_in_complete_areas(dataset: Dataset, areas: Mapping[str, Polygons]) -> Flags:
    """Return the (N,) mask of the instances of `dataset` whose box centre lies in its scene's area."""
    instances = dataset.instances
    centres = compute_centres(instances.boxes)
    order = np.argsort(instances.image_indices)
    starts = np.searchsorted(instances.image_indices[order], np.arange(1, len(dataset.images)))
    is_inside = np.zeros(len(instances), bool)
    for image, rows in zip(dataset.images, np.split(order, starts), strict=True):
        if image.path in areas:
            is_inside[rows] = areas[image.path].contains(centres[rows])
    return is_inside
