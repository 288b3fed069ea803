"""Detection of scenes that overlap or share content, and so must not be in different subsets of a split."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from fsodkit.data.content import find_copy_pairs, find_crop_pairs
from fsodkit.data.footprints import compute_overlap_correlation, find_footprint_pairs, find_offset_pairs
from fsodkit.data.scene_records import SceneRecord
from fsodkit.data.signatures import Signature, read_signatures
from fsodkit.formats.image_matching import get_stem, split_path
from fsodkit.scenes.files import is_url
from fsodkit.scenes.sources import list_scene_files
from fsodkit.structures.dataset import Image
from fsodkit.structures.spatial_index import label_connected_components

_ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-zA-Z]{6,}")
_MIN_OVERLAP_CORRELATION = 0.8


@dataclass(frozen=True)
class SceneGraph:
    """Copies of an image form one node. An edge joins two nodes that overlap."""

    nodes: Sequence[int]
    """For each image, its node: the lowest index among its copies."""
    neighbours: dict[int, set[int]]
    """For each node, itself and the nodes that it overlaps."""

    @classmethod
    def build(cls, images: Sequence[Image], copies_only: bool = False) -> Self:
        """Compare the files of `images`. With `copies_only`, partial overlaps are not searched for."""
        signatures = read_signatures(images, with_keypoints=not copies_only)
        copies = chain(
            pair_by_key(_get_file_identity(image.path) for image in images),
            _find_augmentation_pairs(images),
            find_copy_pairs(signatures),
        )
        nodes = label_components(len(images), copies)
        neighbours = {node: {node} for node in nodes}
        if not copies_only:
            for first, second in chain(
                find_footprint_pairs(signatures),
                find_offset_pairs(images, signatures),
                find_crop_pairs(images, signatures),
                _find_mosaic_pairs(images),
            ):
                neighbours[nodes[first]].add(nodes[second])
                neighbours[nodes[second]].add(nodes[first])
        return cls(nodes, neighbours)

    def find_related(self, indices: Set[int]) -> set[int]:
        """Return `indices` and the indices of every image that copies or overlaps one of them."""
        nodes = {self.nodes[index] for index in indices}
        related = {other for node in nodes for other in self.neighbours[node]}
        return {index for index, node in enumerate(self.nodes) if node in related}


def shares_content(scenes: Sequence[Image], test_scenes: Sequence[Image]) -> bool:
    """Return whether any of `scenes` is one of `test_scenes`, or a copy, link, tile or overlap of one.

    A test scene whose file no longer exists, as after a move, cannot be compared and counts as shared.
    """
    test_paths = {scene.path for scene in test_scenes}
    if not test_paths:
        return False
    if any(scene.path in test_paths for scene in scenes):
        return True
    if not all(is_url(path) or os.path.exists(path) for path in test_paths):  # noqa: PTH110
        return True
    graph = SceneGraph.build([*test_scenes, *scenes])
    return max(graph.find_related(set(range(len(test_scenes))))) >= len(test_scenes)


def find_recorded_scenes(scenes: Sequence[SceneRecord], recorded: Sequence[SceneRecord]) -> list[bool]:
    """Return whether each of `scenes` is a copy of one of `recorded`, or shares pixels with one."""
    if not recorded:
        return [False] * len(scenes)
    records = [*recorded, *scenes]
    signatures = [record.signature for record in records]
    file_keys = (
        index if not record.file_hash or np.ptp(record.signature.thumbnail) == 0 else record.file_hash
        for index, record in enumerate(records)
    )
    nodes = label_components(len(records), chain(pair_by_key(file_keys), find_copy_pairs(signatures)))
    is_recorded = [node < len(recorded) for node in nodes]
    extents = [Image("", "", record.width, record.height) for record in records]
    for first, second in map(sorted, find_crop_pairs(extents, signatures)):
        is_recorded[second] |= first < len(recorded)
    for first, second in map(sorted, find_footprint_pairs(signatures)):
        if first < len(recorded) and not is_recorded[second]:
            is_recorded[second] = _has_same_content(signatures[first], signatures[second])
    return is_recorded[len(recorded) :]


def _has_same_content(first: Signature, second: Signature) -> bool:
    """Return whether two scenes whose footprints overlap, and whose keypoints do not match, look alike there.

    If neither thumbnails nor keypoints can be compared, they are taken to.
    """
    correlations = [compute_overlap_correlation(first, second), compute_overlap_correlation(second, first)]
    if known := [correlation for correlation in correlations if correlation is not None]:
        return max(known) >= _MIN_OVERLAP_CORRELATION
    return not (len(first.keypoints) and len(second.keypoints))


def label_components(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return, for each of `count` indices, the lowest index that `pairs` connect it to."""
    edges = np.fromiter(pairs, np.dtype((np.int64, 2)))
    components: list[int] = label_connected_components(count, edges[:, 0], edges[:, 1]).tolist()
    return components


def pair_by_key(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield each index of `keys` with the first index that has an equal key."""
    first_index: dict[Hashable, int] = {}
    return ((first_index.setdefault(key, index), index) for index, key in enumerate(keys))


def _get_file_identity(path: str) -> Hashable:
    """Return a key that is equal for a file and its symbolic and hard links."""
    if is_url(path):
        return path
    status = os.stat(path)  # noqa: PTH116
    return (status.st_dev, status.st_ino) if status.st_ino else path


def _find_augmentation_pairs(images: Sequence[Image]) -> Iterator[tuple[int, int]]:
    """Roboflow names every augmentation of `a.png` `a_png.rf.HASH`."""
    matches = [_ROBOFLOW_NAME.match(get_stem(image.path)) for image in images]
    augmented = {match[1]: index for index, match in enumerate(matches) if match}
    for index, (image, match) in enumerate(zip(images, matches, strict=True)):
        name = match[1] if match else split_path(image.path)[-1].replace(".", "_")
        if name in augmented:
            yield augmented[name], index


def _find_mosaic_pairs(images: Sequence[Image]) -> Iterator[tuple[int, int]]:
    """Yield each VRT with each of its source images."""
    mosaics: defaultdict[str, list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        if image.path.lower().endswith(".vrt"):
            for source in list_scene_files([image]):
                mosaics[source].append(index)
    for index, image in enumerate(images):
        yield from ((mosaic, index) for mosaic in mosaics.get(image.path, ()))
