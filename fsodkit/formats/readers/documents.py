"""Parsing JSON and XML annotation files, with errors that name the file and the location."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import read_text

MAX_JSON_MB = 2000
MALFORMED_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
"""What reading a parsed document raises when its structure is not the expected one."""


def parse_json(file: Path, select_hook: Callable[[str], Any] = lambda text: None) -> Any:
    """Parse `file`. `select_hook` receives its text and returns the `object_hook` to use, or None."""
    try:
        text = read_text(file, MAX_JSON_MB)
        return json.loads(text, object_hook=select_hook(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}. Export or download it again.") from error


def parse_xml(file: Path, root_tag: str, format_name: str, max_mb: int = 100) -> Element:
    """Parse `file`, whose root must be `root_tag`. Tags are lower-cased and lose their namespace."""
    text = read_text(file, max_mb)
    if "<!ENTITY" in text:
        raise InputError(f"{file} defines XML entities, which label files never need. Remove its DOCTYPE.")
    try:
        root = fromstring(text.lstrip())
    except ParseError as error:
        raise InputError(f"{file} is not valid XML: {error}. Correct it or export it again.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != root_tag:
        raise InputError(f"{file} starts with <{root.tag}>, not <{root_tag}>. Export it as {format_name}.")
    return root


@contextmanager
def report_malformed(file: Path, location: str) -> Iterator[None]:
    """Convert an error raised while reading `location` in `file` to an InputError that names both."""
    try:
        yield
    except MALFORMED_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{file}, {location}: {cause}. Correct or remove it.") from error
