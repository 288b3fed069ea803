"""DOTA text: optional `imagesource:` and `gsd:` lines, then four corners, class and difficulty per line."""

from collections.abc import Sequence
from pathlib import Path

import shapely

from fsodkit.formats.raw_annotations import (
    RawAnnotation,
    RawDataset,
    RawImage,
    ReadOptions,
    create_line_error,
    parse_finite,
    read_lines,
)


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read one DOTA file per image. Each quadrilateral gives a polygon and its bounding box, in pixels."""
    raw = RawDataset("line")
    for file in files:
        image_index = raw.add_image(RawImage(str(file.with_suffix("")), file))
        for line_number, line in read_lines(file):
            if line.lower().startswith(("imagesource", "gsd", "acquisition dates")):
                continue
            try:
                raw.annotations.append(_parse_line(line.split(), image_index, line_number))
            except ValueError:
                raise create_line_error(
                    file, line_number, line, "x1 y1 x2 y2 x3 y3 x4 y4 class difficulty"
                ) from None
    return raw


def _parse_line(fields: list[str], image_index: int, line_number: int) -> RawAnnotation:
    words = fields[8:]
    difficulty = words.pop() if len(words) > 1 and words[-1] in ("0", "1", "2") else "0"
    if not words or (len(words) > 1 and not any(map(str.isalpha, words[-1]))):
        raise ValueError
    xs = [*map(parse_finite, fields[0:8:2])]
    ys = [*map(parse_finite, fields[1:8:2])]
    box = (min(xs), min(ys), max(xs), max(ys))
    polygon = shapely.polygons([*zip(xs, ys, strict=True)])
    return RawAnnotation(image_index, " ".join(words), box, line_number, difficulty != "0", polygon=polygon)
