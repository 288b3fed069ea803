"""NWPU VHR-10 v1: one text file per image, with a line `(x1,y1),(x2,y2),class` per object."""

import re
from collections.abc import Sequence
from pathlib import Path

from fsodkit.formats.presets import find_preset
from fsodkit.formats.raw_annotations import (
    RawAnnotation,
    RawDataset,
    RawImage,
    ReadOptions,
    create_line_error,
    read_lines,
)

_CORNER = r"\((-?\d{1,9}(?:\.\d+)?),(-?\d{1,9}(?:\.\d+)?)\)"
_LINE = re.compile(rf"{_CORNER},{_CORNER},(10|[1-9])")


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read one NWPU file per image. Coordinates are in pixels."""
    raw = RawDataset("line", classes=list(find_preset("nwpu-1").classes))
    for file in files:
        # The negative images have the same names as the positive ones.
        image_index = raw.add_image(RawImage(f"positive image set/{file.stem}", file))
        for line_number, line in read_lines(file):
            match = _LINE.fullmatch("".join(part.strip() for part in re.split("([(),])", line)))
            if not match:
                raise create_line_error(
                    file, line_number, line, "(x1,y1),(x2,y2),class with a class from 1 to 10"
                )
            *corners, category = match.groups()
            raw.annotations.append(
                RawAnnotation(
                    image_index, raw.classes[int(category) - 1], [*map(float, corners)], line_number
                )
            )
    return raw
