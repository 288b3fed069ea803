"""Which scenes the features of a layer belong to, where several scenes cover them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsodkit.formats.fields import format_class_name
from fsodkit.formats.image_matching import ImageMatcher, split_path
from fsodkit.formats.raw_annotations import WarningCounter
from fsodkit.formats.readers.layer_file import Layer
from fsodkit.formats.reprojection import SceneFootprints
from fsodkit.scenes.acquisitions import find_copies
from fsodkit.structures.dataset import normalize_class_name

ANY_SCENE = -1
MISSING_SCENE = -2
_IMAGE_FIELDS = ("image", "imageid")


def match_image_field(layer: Layer, scenes: ImageMatcher, file: Path) -> NDArray[np.intp]:
    """Return the index of the scene that each feature's `image` or `image_id` field names, shape (N,).

    It is `MISSING_SCENE` for a name that matches no scene, and `ANY_SCENE` for a blank. A field that names
    none of `scenes` is about other files, so all features get `ANY_SCENE`, except in an edits file.
    """
    for field in (name for name in layer.fields if normalize_class_name(name) in _IMAGE_FIELDS):
        # A number is an id, not a file name.
        names = [format_class_name(value) if isinstance(value, str) else "" for value in layer.fields[field]]
        distinct_names = [name for name in dict.fromkeys(names) if name]
        matches = zip(distinct_names, scenes.match_all(distinct_names, file), strict=True)
        indices = {name: index for name, index in matches if index >= 0}
        if indices or layer.is_edits:
            indices[""] = ANY_SCENE
            return np.array([indices.get(name, MISSING_SCENE) for name in names], np.intp)
    return np.full(len(layer.fids), ANY_SCENE, np.intp)


def find_redundant_scenes(
    frames: SceneFootprints, named_scenes: set[str], warning_counter: WarningCounter
) -> set[str]:
    """Return the paths of the elevation models and of the copies among `frames`,
    and count them in `warning_counter`.

    They would repeat each label that lies on them. The paths in `named_scenes` are never returned.
    """
    elevation_models = [path for path in frames.list_elevation_models() if path not in named_scenes]
    warning_counter.add(
        "one-band float or signed rasters under colour images, left out as elevation models",
        len(elevation_models),
        (split_path(path)[-1] for path in elevation_models),
    )
    georeferences = frames.get_georeferences()
    for path in elevation_models:
        del georeferences[path]
    copies = {
        copy: original for copy, original in find_copies(georeferences).items() if copy not in named_scenes
    }
    warning_counter.add(
        "images left out as copies of another",
        len(copies),
        (f"{copy}, a copy of {original}" for copy, original in copies.items()),
    )
    return {*elevation_models, *copies}
