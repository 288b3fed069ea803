"""The split that a dataset declares: in a data.yaml, in image lists, or by directory and label file names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.image_matching import ImageMatcher, get_stem, split_path
from fsodkit.formats.image_sets import read_image_set
from fsodkit.formats.labels import LabelledData
from fsodkit.formats.readers.data_yaml import read_split_images

_SUBSET_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    "trainval": "trainval",
}
_GENERIC_WORDS = {"image", "images", "img", "imgs", "set", "data", "labels", "annotations", "instances"}

type _Subsets = dict[str, set[int]]


class DeclaredSplit(NamedTuple):
    """A dataset's own split, as indices into its images."""

    train: set[int]
    test: set[int]
    """Empty if the dataset has no labelled test or validation scenes."""
    description: str


def find_image_lists(layout: DatasetLayout) -> list[Path]:
    """Return the files such as `train.txt` and `ImageSets/Main/val.txt` that list a subset's images."""
    label_files = set(layout.files)
    return [
        path
        for path in layout.other_files
        if path.suffix.lower() == ".txt"
        and path.stem.lower() in _SUBSET_OF_WORD
        and path not in label_files
        and (path.parent.parent.name.lower() != "imagesets" or path.parent.name.lower() == "main")
    ]


def find_declared_split(
    layout: DatasetLayout, data: LabelledData, image_lists: Sequence[Path]
) -> DeclaredSplit | None:
    """Return the dataset's own split, or None if it declares none.

    The test set is `test` if that has labels, else `val`. A `val` subset beside a labelled `test` subset is
    in neither set, unless `trainval` lists it or there is no `train` subset.
    """
    all_indices = set(range(len(data.dataset.images)))
    labelled = set(data.dataset.instances.image_indices.tolist())
    fallback = None
    for origin, declared_subsets in _list_declarations(layout, data, image_lists):
        subsets = defaultdict(set, declared_subsets)
        usable = (key for key in ("test", "val") if subsets[key] & labelled - subsets["train"])
        if name := next(usable, None):
            test = subsets[name]
            train = (subsets["train"] | subsets["trainval"]) - test or all_indices - test - subsets["test"]
            if train:
                return DeclaredSplit(train, test, f"the {name} subset of the dataset's {origin}")
        elif unlabelled := (subsets["test"] | subsets["val"]) - subsets["train"] - labelled:
            fallback = DeclaredSplit(all_indices - unlabelled, set(), origin)
    return fallback


def find_withheld_scenes(layout: DatasetLayout, data: LabelledData) -> set[int]:
    """Return the indices of a declared test subset that has no labels. Its scenes are not background."""
    labelled = set(data.dataset.instances.image_indices.tolist())
    for _, subsets in _list_declarations(layout, data, ()):
        if (test := subsets.get("test")) and not test & labelled:
            return test - subsets.get("train", set())
    return set()


def _list_declarations(
    layout: DatasetLayout, data: LabelledData, image_lists: Sequence[Path]
) -> Iterator[tuple[str, _Subsets]]:
    images = data.dataset.images
    if layout.data_yaml:
        index_of = {image.path: index for index, image in enumerate(images)}
        listed = read_split_images(layout.data_yaml).items()
        subsets = {name: {index_of[path] for path in paths if path in index_of} for name, paths in listed}
        yield layout.data_yaml.name, subsets
    subsets = defaultdict(set)
    matcher = ImageMatcher.from_images(images)
    for path in image_lists:
        subsets[_SUBSET_OF_WORD[path.stem.lower()]] |= read_image_set(path, matcher)[0]
    yield "image lists", subsets
    yield "split column", _classify_paths([[name] if name else [] for name in data.subsets])
    yield "directories", _classify_paths([split_path(image.path)[:-1] for image in images])
    label_paths = []
    for image, file in zip(images, data.label_files, strict=True):
        components = list(file.parts[:-1]) if file else []
        if file and file.stem != get_stem(image.path):
            components.append(file.stem)
        label_paths.append(components)
    yield "label files", _classify_paths(label_paths)


def _classify_paths(paths: Sequence[Sequence[str]]) -> _Subsets:
    """Assign each path, given as components, by the first one below their common root that names a subset."""
    levels = enumerate(zip_longest(*filter(None, paths)))
    root_depth = next((depth for depth, components in levels if len(set(components)) > 1), None)
    if root_depth is None:
        return {}
    exact_matches: _Subsets = defaultdict(set)
    partial_matches: _Subsets = defaultdict(set)
    for index, path in enumerate(paths):
        for component in path[root_depth:]:
            words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", component)}
            names = {_SUBSET_OF_WORD[word] for word in words & _SUBSET_OF_WORD.keys()}
            if len(names) == 1:
                (name,) = names
                partial_matches[name].add(index)
                if len(words - _GENERIC_WORDS) == 1:
                    exact_matches[name].add(index)
                break
    # A name such as `test_site` denotes a subset only if all its siblings do, and one is for training.
    has_counterpart = len(partial_matches) > 1 and partial_matches.keys() & {"train", "trainval"}
    is_partition = sum(map(len, partial_matches.values())) == sum(map(bool, paths))
    return partial_matches if has_counterpart and is_partition else exact_matches
