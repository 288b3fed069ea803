"""Raw annotations: what every reader returns, before image matching and validation."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fsodkit.errors import InputError, format_list

log = logging.getLogger(__name__)

DEFAULT_CLASS = "object"
"""The class of annotations whose file specifies none."""
MAX_MAGNITUDE = 1e15
_TRUE_STRINGS = ("1", "true", "yes")
_FALSE_STRINGS = ("", "0", "false", "no", "unspecified")
_MAX_LOCATIONS = 3


@dataclass(frozen=True)
class ReadOptions:
    """The options of a reader, in addition to its files."""

    image_paths: Sequence[str] = ()
    label_field: str | None = None
    with_polygons: bool = True
    with_annotations: bool = True
    """False if only the images and classes are required."""
    data_yaml: Path | None = None
    """The YOLO data.yaml that names the classes."""
    layer_role: str | None = None
    """The layer to read from a vector file that has several."""
    keep_points: bool = False
    """A layer may give points, and so may a table, in the columns x and y."""
    keep_unclassified: bool = False
    """A table's row with a blank class is kept, in `DEFAULT_CLASS`."""


class RawImage(NamedTuple):
    """An image as an annotation file describes it."""

    name: str
    """Its path, file name or stem; empty if the file does not say."""
    file: Path
    width: float = 0
    """The declared width in pixels; 0 if the file declares none."""
    height: float = 0
    coco_id: int | str | None = None
    alias: str = ""
    """A name to try when `name` matches no image."""
    scene: str = ""
    """For a tile, the scene that it was cut from."""
    subset: str = ""
    """The value of a table's `split` column."""


class RawAnnotation(NamedTuple):
    """One object as an annotation file describes it."""

    image_index: int
    """Index into the raw dataset's images."""
    class_name: str
    box_px: Sequence[float]
    """(xmin, ymin, xmax, ymax), in pixels unless the dataset's coordinates are normalized."""
    location: int | str
    """Its line, or its number or id in the file."""
    difficult: bool = False
    ignore: bool = False
    score: float = 1
    area_px: float = math.nan
    polygon: Any = None
    is_example: bool = False
    rotation_deg: float = 0
    """Clockwise rotation of the box about its centre, applied in pixel space."""


class WarningCounter:
    """Counts dropped, clipped or repaired annotations by reason, with the first few source locations."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.locations: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, count: int, locations: Iterable[str] = ()) -> None:
        """Add `count` occurrences of `reason`. `locations` is consumed only as far as it is recorded."""
        if count:
            self.counts[reason] += int(count)
            recorded = self.locations[reason]
            recorded += islice(locations, _MAX_LOCATIONS - len(recorded))

    def log(self) -> None:
        """Log one warning per reason, with its count and locations."""
        for reason, count in self.counts.items():
            locations = self.locations[reason]
            ellipsis = "; ..." if count > len(locations) else ""
            details = f" ({'; '.join(locations)}{ellipsis})" if locations else ""
            log.warning("%s: %s%s", reason[0].upper() + reason[1:], f"{count:,}", details)


@dataclass
class RawDataset:
    """The images, annotations and classes that a reader parsed, not yet validated."""

    location_unit: str
    """The unit of an annotation's source location, such as `line`."""
    images: list[RawImage] = field(default_factory=list)
    annotations: list[RawAnnotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The classes that the format or the file declares, in its order."""
    category_ids: dict[int | str, str] = field(default_factory=dict)
    is_normalized: bool = False
    """Coordinates are fractions of the image's size."""
    lists_empty_images: bool = True
    """Images with no objects have an entry too, so an image with no entry was never labelled."""
    shares_images: bool = False
    """Several files may each hold some of one image's labels."""
    excluded_images: set[str] = field(default_factory=set)
    """Paths among the request's images that are not scenes to label, such as elevation models."""
    warnings: WarningCounter = field(default_factory=WarningCounter)

    def add_image(self, entry: RawImage) -> int:
        """Append `entry` to the images and return its index."""
        self.images.append(entry)
        return len(self.images) - 1

    def format_location(self, row: int) -> str:
        """Return the source location of the annotation at index `row`, such as `a.txt, line 3`."""
        label = self.annotations[row]
        return f"{self.images[label.image_index].file.name}, {self.location_unit} {label.location}"


def format_quoted_list(names: Iterable[object], max_count: int = 8) -> str:
    """Return `names` quoted for a message, truncated after `max_count` items."""
    return format_list([repr(str(name)) for name in names], max_count)


def parse_finite(value: Any) -> float:
    """Parse `value` as a float. Raise ValueError unless its magnitude is below `MAX_MAGNITUDE`."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not abs(number) < MAX_MAGNITUDE:
        raise ValueError(f"{value!r:.40} is not a finite number")
    return number


def parse_boolean(text: str, name: str) -> bool:
    """Parse `text` as a boolean; blank is False. `name` identifies the field in the ValueError."""
    if text.lower() not in _TRUE_STRINGS + _FALSE_STRINGS:
        raise ValueError(f"{name} must be 0 or 1, not {text!r:.40}")
    return text.lower() in _TRUE_STRINGS


def check_file_size(path: Path, max_mb: int) -> None:
    """Raise InputError if the file `path` is larger than `max_mb` megabytes."""
    size = path.stat().st_size
    if size > max_mb * 1e6:
        raise InputError(
            f"{path} is {size / 1e6:,.0f} MB, above the limit of {max_mb:,} MB for a label file of its "
            "format. Split it into several files in one directory, with all of an image's labels in one file."
        )


def read_text(path: Path, max_mb: int = 100) -> str:
    """Return the UTF-8 text of `path`. Raise InputError if it is unreadable or over `max_mb` megabytes."""
    try:
        check_file_size(path, max_mb)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it contains NUL bytes). Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return (1-based line number, stripped text) for each line that is not blank or a `#` comment."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [
        (line_number, line) for line_number, line in enumerate(lines, 1) if line and not line.startswith("#")
    ]


def create_line_error(path: Path, line_number: int, line: str, expected: str) -> InputError:
    """Return the error for a `line` of `path` that does not have the `expected` syntax."""
    return InputError(
        f"{path}, line {line_number}: expected {expected}, found {line[:100]!r}. Correct the line."
    )
