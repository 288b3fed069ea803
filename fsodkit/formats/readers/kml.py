"""The classes of KML placemarks, which Google Earth users specify by placemark name or by folder name."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsodkit.errors import InputError
from fsodkit.formats.fields import NO_FIELD, format_class_name, is_class_field_name
from fsodkit.formats.raw_annotations import DEFAULT_CLASS, format_quoted_list
from fsodkit.structures.dataset import normalize_class_name

log = logging.getLogger(__name__)

KML_SUFFIXES = (".kml", ".kmz")
FOLDER_FIELD = "folder"
_DEFAULT_NAME = re.compile(
    r"|.*(untitled|unbenannt|sans titre|sin título|sem título|senza titolo|naamlo|без названия|未命名|無題).*"
    r"|(polygon|layer)[ #]*\d*|my places|temporary places|.*\.km[lz]",
    re.IGNORECASE,
)
_NUMBERED_NAME = re.compile(r"(.*?)[\s_#(-]*(\d{1,6})\)?")


def has_class_data(fields: Mapping[str, Sequence[object]]) -> bool:
    """Return whether the placemarks' extended data, among `fields`, has a filled class field."""
    return any(
        is_class_field_name(name) and any(map(format_class_name, values)) for name, values in fields.items()
    )


def infer_placemark_classes(names: Sequence[object], directories: Sequence[object], file: Path) -> list[str]:
    """Return each placemark's class, from the placemarks' `names` and the names of their `directories`.

    Raises:
        InputError: If the names never repeat and there is one folder, so that neither states a class.
    """
    folder_names = [_drop_default_name(format_class_name(folder)) for folder in directories]
    titles = _strip_counters([_drop_default_name(format_class_name(name)) for name in names], file)
    title_counts = Counter(normalize_class_name(title) for title in titles if title)
    titles_by_folder = defaultdict(set)
    for directory, title in zip(folder_names, titles, strict=True):
        titles_by_folder[directory].update([title] if title else [])
    if set(title_counts.values()) == {1} and any(
        len(folder_titles) > 1 for folder_titles in titles_by_folder.values()
    ):
        if len(titles_by_folder) == 1:
            raise InputError(
                f"{file}: the placemark names never repeat "
                f"({format_quoted_list(filter(None, titles), 3)}), so they may "
                f"name objects instead of classes. Set --label-field to 'name', '{FOLDER_FIELD}' or "
                f"'{NO_FIELD}'."
            )
        titles = [""] * len(titles)
        titles_by_folder.clear()
    # An untitled placemark takes the one title that its folder's other placemarks have, else the folder's.
    defaults = {
        folder: min(folder_titles)
        for folder, folder_titles in titles_by_folder.items()
        if folder and len(folder_titles) == 1
    }
    if any(folder and not title for folder, title in zip(folder_names, titles, strict=True)):
        log.warning("%s: taking classes from the folders. --label-field chooses a field.", file.name)
    return [
        title or defaults.get(folder, folder) or DEFAULT_CLASS
        for folder, title in zip(folder_names, titles, strict=True)
    ]


def _drop_default_name(name: str) -> str:
    return "" if _DEFAULT_NAME.fullmatch(name) else name


def _strip_counters(titles: list[str], file: Path) -> list[str]:
    """`tank 1` and `tank 2` become `tank`. Numbers that repeat, or far exceed the row count, are kept."""
    matches = [_NUMBERED_NAME.fullmatch(title) for title in titles]
    numbers = defaultdict(list)
    for match in filter(None, matches):
        numbers[normalize_class_name(match[1])].append(int(match[2]))
    prefixes = {
        prefix
        for prefix, values in numbers.items()
        if len(set(values)) == len(values) and max(values) <= 2 * len(titles)
    }
    if prefixes:
        log.warning("%s: ignoring the counters in placemark names. --label-field name keeps them.", file.name)
    return [
        match[1] if match and normalize_class_name(match[1]) in prefixes else title
        for match, title in zip(matches, titles, strict=True)
    ]
