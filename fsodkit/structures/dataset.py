"""Images with their instances and classes."""

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsodkit.structures.instances import Instances


def normalize_class_name(name: str) -> str:
    """Return the comparison key of `name`: `Storage_Tank`, `storage-tank` and `storagetank` are equal.

    Separators that carry meaning are kept: a leading or trailing hyphen (`-1`, `A-`), and a separator between
    two digits (`1-11`).
    """
    folded = unicodedata.normalize("NFKC", name).casefold()
    hyphenated = re.sub(r"(?<=\d)[\s_-]+(?=\d)", "-", folded)
    compact = re.sub(r"[\s_]+", "", hyphenated)
    return re.sub(r"(?<=[^\d-])-+(?=[^-])|(?<=\d)-+(?=[^\d-])", "", compact)


@dataclass(frozen=True)
class Image:
    """A scene, or a tile of one."""

    id: str
    """Unique in its dataset and safe as a file name; the file's stem unless two scenes share it."""
    path: str
    """The GDAL dataset name: an absolute path or a URL."""
    width: int
    height: int
    subset: str = "train"
    """`train` or `test`."""
    scene: str | None = None
    """For a tile, the id of its source scene. `x` and `y` are its offset in that scene, in pixels."""
    x: int = 0
    y: int = 0


@dataclass(frozen=True)
class Dataset:
    """Images with their labels or their detections."""

    images: tuple[Image, ...]
    classes: tuple[str, ...]
    instances: Instances
    novel: tuple[str, ...] = ()
    """The few-shot classes; the others are base classes."""

    def filter_subset(self, name: str) -> Self:
        """Return the images of the subset `name` (`train` or `test`), with their instances."""
        return self.filter_images(np.array([image.subset == name for image in self.images], bool))

    def filter_images(self, keep: NDArray[np.bool_]) -> Self:
        """Return the images that the (image count,) mask `keep` selects, with their instances reindexed."""
        instances = self.instances[keep[self.instances.image_indices]]
        return replace(
            self,
            images=tuple(compress(self.images, keep)),
            instances=replace(instances, image_indices=(np.cumsum(keep) - 1)[instances.image_indices]),
        )
