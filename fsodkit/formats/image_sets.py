"""Image sets: subsets of a dataset, defined by a list of names, a COCO file or a directory."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.image_matching import ImageMatcher, split_path
from fsodkit.formats.raw_annotations import format_quoted_list, read_lines
from fsodkit.formats.readers import coco
from fsodkit.scenes.files import is_image, list_input_files


def read_image_set(path: Path, matcher: ImageMatcher) -> tuple[set[int], list[str]]:
    """Return the indices into `matcher.paths` of the images in the set `path`, and its unmatched names."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    if path.is_dir():
        if contained := {
            index for index, file in enumerate(matcher.paths) if file.startswith(f"{path}{os.sep}")
        }:
            return contained, []
        # The directory holds copies of the images, or is a link to their directory.
        names = [file.name for file in list_input_files(path) if is_image(file)]
    elif path.suffix.lower() == ".json":
        try:
            names = [str(image["file_name"]) for image in coco.load_document(path)["images"]]
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path} lists no images by file_name. Give a COCO file or a text list."
            ) from error
    else:
        names = [line.strip("\"'") for _, line in read_lines(path)]
    matches = {name: matcher.match(name, path) for name in names}
    image_indices = {match.image_index for match in matches.values() if match}
    unmatched_names = [name for name, match in matches.items() if not match]
    return image_indices, unmatched_names


def find_image_set(pattern: str, layout: DatasetLayout) -> Path | None:
    """Return the file or directory of `layout` whose path ends with `pattern`, or None.

    `|` separates alternatives in `pattern`, and the last component of each is a glob. Raises `InputError` if
    several paths match.
    """
    for suffix_parts in map(split_path, pattern.split("|")):
        if "." in suffix_parts[-1]:
            candidate_groups: Sequence[Sequence[Path]] = layout.files, layout.other_files
        else:
            directory_names = {os.path.dirname(path) for path in layout.image_paths}  # noqa: PTH120
            # Only the nearest ancestors count: the whole dataset may itself be in a directory named `train`.
            directories: set[Path] = set()
            for directory in map(Path, directory_names):
                directories.update([directory, *directory.parents[:2]])
            candidate_groups = [sorted(directories)]
        for group in candidate_groups:
            name_matches = (path for path in group if fnmatchcase(path.name, suffix_parts[-1]))
            matches = [
                path
                for path in name_matches
                if list(path.parts[-len(suffix_parts) : -1]) == suffix_parts[:-1]
            ]
            if len(matches) > 1:
                raise InputError(
                    f"The image set could be any of {format_quoted_list(matches)}. Give only one dataset."
                )
            if matches:
                return matches[0]
    return None
