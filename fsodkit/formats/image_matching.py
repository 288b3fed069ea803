"""Image matching: resolving a path, file name, stem or scene id in an annotation file to an image."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.structures.dataset import Image

_UPLOAD_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=.)")
"""What Label Studio puts before an uploaded file's name. Eight digits that form a date are not that."""
_ABSOLUTE = re.compile(r"[/\\~]|[a-z][a-z0-9+]*:[/\\]", re.IGNORECASE)
_GENERIC_WORDS = re.compile(
    r"(jpe?g|png|tiff?|geotiff|image|img|imagery|picture|photo|scene|raster|tile|label|annotation|txt|xml|json"
    r"|data|set|file|upload|media|input|default|obj|all|s|[\W_])*"
)
"""A directory named with only these words says what it contains, not which images."""
_SPLIT = re.compile(r"(train(?!val)|val|test)(ing|id|idation)?(\d{4})?")
_MOUNT_DIRECTORIES = frozenset({"home", "users", "mnt", "media", "volumes", "scratch", "tmp"})
_MAX_TIE_CHECKS = 16
"""Among equally similar images, at most this many are checked for a contradicting directory."""


def split_path(name: str) -> list[str]:
    """Return the components of the POSIX path, Windows path or URL `name`, in Unicode NFC."""
    without_query = name.split("?")[0] if "://" in name else name
    path = unicodedata.normalize("NFC", without_query).replace("\\", "/")
    return [part for part in path.split("/") if part not in ("", ".", "..")] or [""]


def get_stem(name: str) -> str:
    """Return the last component of `name` without its suffix."""
    last = split_path(name)[-1]
    return last.rpartition(".")[0] or last


def strip_upload_prefix(name: str) -> str:
    """Return a file name without percent-encoding and without the hash that an upload put before it."""
    return _UPLOAD_PREFIX.sub("", unicodedata.normalize("NFC", unquote(name)))


def _normalize_upload_name(name: str) -> str:
    """Return a file name as an upload stores it: spaces become underscores, and punctuation is removed."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", unquote(name)).replace(" ", "_")).casefold()


@cache
def _classify_directory(name: str) -> tuple[str, str]:
    """Return (`generic`, `split` or `specific`; the name to compare)."""
    folded = unquote(name).casefold()
    if _GENERIC_WORDS.fullmatch(folded):
        return "generic", ""
    words = [word for word in re.split(r"[\W_]+", folded) if not _GENERIC_WORDS.fullmatch(word)]
    split = _SPLIT.fullmatch(words[0]) if len(words) == 1 else None
    return ("split", split[1]) if split else ("specific", folded)


def _list_specific_directories(path: Sequence[str]) -> list[str]:
    """Return the directories in `path` that identify images, nearest first."""
    return [name for category, name in map(_classify_directory, path[-2::-1]) if category == "specific"]


def _get_split(path: Sequence[str]) -> str | None:
    """Return the split that `path` is in: the nearest directory that is not generic, if it names one."""
    classified = (pair for pair in map(_classify_directory, path[-2::-1]) if pair[0] != "generic")
    category, name = next(classified, ("", ""))
    return name if category == "split" else None


def collect_directories(names: Iterable[str]) -> set[str]:
    """Return every directory name in `names` that identifies images."""
    return {directory for name in names for directory in _list_specific_directories(split_path(name))}


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix of the two sequences."""
    for index, (first_part, second_part) in enumerate(zip(first, second, strict=False)):
        if first_part != second_part:
            return index
    return min(len(first), len(second))


class ImageMatch(NamedTuple):
    """An image's index, and how similar its path is to the matched name. Greater tuples are more similar."""

    similarity: tuple[int, ...]
    image_index: int


def is_same_image(first_name: str, second_name: str) -> bool:
    """Return whether the names can refer to one image, such as `a.tif` and `scenes/a.tif`."""
    directory_pairs = zip(split_path(first_name)[-2::-1], split_path(second_name)[-2::-1], strict=False)
    names = {split_path(first_name)[-1].casefold(), split_path(second_name)[-1].casefold()}
    same_name = len(names) == 1 or get_stem(max(names, key=len)) in names
    return same_name and all(first == second for first, second in directory_pairs)


def resolve_matches(
    matches: Sequence[ImageMatch | None],
    may_share: Callable[[int, int], bool],
    format_tie_error: Callable[[int, int, int], str],
) -> list[int]:
    """Return each match's image index, or -1. Of several matches to one image, the most similar is kept.

    Args:
        matches: The match of each name, or None.
        may_share: Given two indices into `matches`, whether both may keep the image.
        format_tie_error: Given two indices into `matches` and the image index, the message of the InputError
            for equally similar matches.
    """
    ranked = sorted((match, index) for index, match in enumerate(matches) if match)
    best_by_image = {match.image_index: (match, index) for match, index in ranked}
    image_indices = [-1] * len(matches)
    for index, match in enumerate(matches):
        if match:
            best_match, best_index = best_by_image[match.image_index]
            if index == best_index or may_share(index, best_index):
                image_indices[index] = match.image_index
            elif match == best_match:
                raise InputError(format_tie_error(index, best_index, match.image_index))
    return image_indices


class ImageMatcher:
    """An index of images by name. Among images that share a name, the most similar directories decide."""

    def __init__(self, paths: Sequence[str], ids: Sequence[str] = ()) -> None:
        self.paths = paths
        self._parts = [split_path(path) for path in paths]
        self._indices_by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._partitions: dict[tuple[int, int, int], dict[Hashable, list[int]]] = {}
        for index, path in enumerate(paths):
            aliases = (self._parts[index][-1], get_stem(path), *ids[index : index + 1])
            for name in {alias.casefold() for alias in aliases}:
                self._indices_by_name[name].append(index)

    @classmethod
    def from_images(cls, images: Sequence[Image]) -> Self:
        """Return an index of `images` by path and by id."""
        return cls([image.path for image in images], [image.id for image in images])

    def match(self, name: str, file: Path, named_directories: Set[str] = frozenset()) -> ImageMatch | None:
        """Return the image that `name` means in `file`, or None. InputError if several fit equally well.

        `named_directories` is `collect_directories` of all the names that `name` is listed with.
        """
        path = split_path(name)
        candidates, is_exact = self._find_candidates(path[-1])
        if not candidates:
            return None
        expected = _get_features(path, split_path(str(file)))
        most_similar = self._filter_by_prefix(candidates, expected)
        consistent = [
            image_index
            for image_index in most_similar[:_MAX_TIE_CHECKS]
            if not self.contradicts(name, file, image_index, named_directories)
        ]
        if not consistent:
            return None
        if len(consistent) > 1 or len(most_similar) > _MAX_TIE_CHECKS:
            raise InputError(
                f"{file}: {name!r} could be any of "
                f"{format_quoted_list(self.paths[index] for index in most_similar)}. "
                "Name it with its directory and suffix, or give only the intended images."
            )
        actual = self._parts[consistent[0]]
        similarity = map(_count_common_prefix, expected, _get_features(actual, actual), strict=True)
        return ImageMatch((is_exact, *similarity), consistent[0])

    def match_all(self, names: Sequence[str], file: Path) -> list[int]:
        """Return the image index for each of `names` in `file`, or -1. Distinct images never share one."""
        directories = collect_directories(names)
        return resolve_matches(
            [self.match(name, file, directories) for name in names],
            lambda first, second: is_same_image(names[first], names[second]),
            lambda first, second, image: (
                f"{file}: {self.paths[image]!r} could be either {names[first]!r} or {names[second]!r}. "
                "Name the images with their directories, or give only the intended ones."
            ),
        )

    def contradicts(self, name: str, file: Path, index: int, named_directories: Set[str]) -> bool:
        """Whether the directories of `name` in `file` say that it is not image `index`."""
        path = split_path(name)
        image_path = self._parts[index]
        splits = {_get_split(path), _get_split(image_path)}
        if len(splits - {None}) > 1:
            return True
        annotated = _list_specific_directories(path)
        actual = _list_specific_directories(image_path)
        depth = _count_common_prefix(annotated, actual)
        annotated = annotated[depth:]
        actual = actual[depth:]
        # One directory inside the other is a flattened or subdivided dataset, and so is an uploaded file.
        if not annotated or not actual or annotated[0] in actual or actual[0] in annotated:
            return False
        if _UPLOAD_PREFIX.match(path[-1]) or "upload" in path[-3:-1]:
            return False
        if annotated[0] in self._directories or actual[0] in named_directories:
            return True  # Both directories are in use on one side, so they are different directories.
        image = self.paths[index]
        is_sidecar = _is_sidecar(path, file)
        candidates = (
            _list_sidecar_images(file, image_path[-1]) if is_sidecar else _list_named_files(name, file)
        )
        for candidate in candidates:
            if os.path.isfile(candidate) and os.path.isfile(image):  # noqa: PTH113
                return not filecmp.cmp(candidate, image, shallow=False)
        if is_sidecar:
            return False
        if _list_specific_directories(split_path(str(file)))[-len(actual) :] == actual and _ABSOLUTE.match(
            image
        ):
            return False  # The directory contains the label file too: it is the dataset's root, renamed.
        if _ABSOLUTE.match(name) and _ABSOLUTE.match(image):
            # An old prefix is a moved dataset, but `survey/north` is not `survey/south`.
            has_same_parent = depth == 0 and len(annotated) > 1 and annotated[1:2] == actual[1:2]
            return has_same_parent or _differ_in_one_directory(path, image_path)
        return True

    @cached_property
    def _directories(self) -> set[str]:
        return collect_directories(self.paths)

    @cached_property
    def _indices_by_upload_name(self) -> dict[tuple[str, bool], list[int]]:
        """Images by (name as an upload stores it, whether the image's own upload prefix was removed)."""
        indices: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, path in enumerate(self._parts):
            for name in {path[-1], get_stem(path[-1])}:
                indices[_normalize_upload_name(name), False].append(index)
                if _UPLOAD_PREFIX.match(name):
                    indices[_normalize_upload_name(strip_upload_prefix(name)), True].append(index)
        return indices

    def _find_candidates(self, file_name: str) -> tuple[list[int], bool]:
        """Return the images with this file name or stem, and False if an upload renamed either side."""
        spellings = file_name, get_stem(file_name)
        for name in spellings:
            if candidates := self._indices_by_name.get(name.casefold()):
                return candidates, True
        for name in spellings:
            encoded = _normalize_upload_name(name)
            keys = [(encoded, True)]
            if strip_upload_prefix(name) != name:
                keys += [(encoded, False), (_normalize_upload_name(strip_upload_prefix(name)), False)]
            if candidates := next(filter(None, map(self._indices_by_upload_name.get, keys)), None):
                return candidates, False
        return [], False

    def _filter_by_prefix(self, candidates: list[int], expected: Sequence[Sequence[str]]) -> list[int]:
        """Return the candidates that share the longest prefix with each feature in turn.

        Each partition is computed once, so a lookup does not scan the thousands of images that share a name.
        """
        for feature, values in enumerate(expected):
            for depth, value in enumerate(values):
                if len(candidates) == 1:
                    return candidates
                key = id(candidates), feature, depth
                if key not in self._partitions:
                    partition = self._partitions[key] = {}
                    for index in candidates:
                        actual = _get_features(self._parts[index], self._parts[index])[feature]
                        partition.setdefault(actual[depth] if depth < len(actual) else None, []).append(index)
                if value not in self._partitions[key]:
                    break
                candidates = self._partitions[key][value]
        return candidates


def _differ_in_one_directory(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two absolute paths are equal but for one directory,
    which is not a user's or a volume's name."""
    depth = _count_common_prefix(first, second)
    return (
        depth > 0
        and first[depth + 1 : -1] == second[depth + 1 : -1]
        and first[depth - 1].casefold() not in _MOUNT_DIRECTORIES
    )


def _get_features(path: list[str], location: list[str]) -> tuple[list[str], ...]:
    """Return what tells images of one name apart, in order of priority. Each is compared by common prefix."""
    identifying = [name for category, name in map(_classify_directory, path[-2::-1]) if category != "generic"]
    return identifying, path[-2::-1], [path[-1]], [get_stem(path[-1])], location[:-1]


def _list_named_files(name: str, file: Path) -> list[Path]:
    """Return the paths that `name` in `file` would have if the dataset had not moved."""
    return [root / name.replace("\\", "/") for root in file.parents[:2]]


def _list_sidecar_images(file: Path, image_name: str) -> list[Path]:
    """Return the paths that a per-image label file's image would have: beside it, or under `images`."""
    image_directory = Path(*("images" if part == "labels" else part for part in file.parent.parts))
    return [file.parent / image_name, image_directory / image_name]


def _is_sidecar(path: Sequence[str], file: Path) -> bool:
    """Whether `path` was derived from the label file's own name, so that it states no image directory."""
    return split_path(file.name)[0].startswith((f"{path[-1]}.", f"{path[-1]}_"))
