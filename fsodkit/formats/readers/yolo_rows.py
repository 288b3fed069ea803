"""What the columns of YOLO rows mean. No row declares it, so it is inferred from all of a dataset's rows.

After the class index, a row has a box (x, y, width, height), a box with keypoints, or a polygon. A score and
a track id may follow, or, after a box, a rotation angle.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import RawDataset, create_line_error, parse_finite, read_lines
from fsodkit.formats.readers import shapes

_EXPECTED = "a class number, then x, y, width and height as fractions from 0 to 1"
_MAX_COORDINATE = 2
"""A coordinate may overshoot the image. A larger value is in pixels, or is not a coordinate."""
_KEYPOINT_MARGIN = 0.6
"""How far a keypoint may be from its box's centre, as a fraction of the box's size."""
_ANGLE_TOLERANCE_RAD = 5e-5
"""The rounding error of four decimals."""
_MIN_NONZERO_ANGLE_RAD = 0.02
"""Scores that were rounded to 0 come with others below this."""


class Row(NamedTuple):
    """One line of a YOLO file. `image` is the image's index, and `values` are the numbers after the class."""

    file: Path
    line_number: int
    image: int
    class_index: int
    values: list[float]


def read_rows(file: Path, image: int) -> list[Row]:
    """Parse the label file of the entry with index `image`."""
    rows = []
    for line_number, line in read_lines(file):
        try:
            class_index, *values = map(parse_finite, line.split())
        except ValueError:
            raise create_line_error(file, line_number, line, _EXPECTED) from None
        is_class_index = class_index >= 0 and class_index.is_integer()
        if not is_class_index or len(values) < 4 or max(map(abs, values[:4])) > _MAX_COORDINATE:
            raise create_line_error(file, line_number, line, _EXPECTED)
        rows.append(Row(file, line_number, image, int(class_index), values))
    return rows


def add_labels(raw: RawDataset, rows: Sequence[Row], names: Mapping[int, str], keypoint_values: int) -> None:
    """Append a label for each row. `keypoint_values` is the declared number of keypoint columns, or 0."""
    six_column_rows = [row for row in rows if len(row.values) == 5]
    sixth_column = _classify_sixth_column(six_column_rows)
    if sixth_column == "score":
        files = _list_unsorted_files(six_column_rows)
        reason = "files whose unsorted sixth column is read as a score, not as an angle under 1 radian"
        raw.warnings.add(reason, len(files), files)
    keypoint_values = keypoint_values or _infer_keypoint_value_count(rows)
    has_track_ids = all(_is_track_id(row.values[5]) for row in rows if len(row.values) == 6)
    angles_by_row = {}
    for row in rows:
        values = row.values
        location = [f"{row.file.name}, line {row.line_number}"]
        if keypoint_values and len(values) >= 4 + keypoint_values:
            values = values[:4] + values[4 + keypoint_values :]
            raw.warnings.add("pose rows, of which only the box is read", 1, location)
            is_tracked = len(values) == 6 or (len(values) == 5 and values[4] > 1)
        elif len(values) == 5:
            is_tracked = sixth_column == "track id"
        else:
            is_tracked = (len(values) == 6 and has_track_ids) or (values[-1] > 2 and _is_track_id(values[-1]))
        if is_tracked:
            values = values[:-1]
            raw.warnings.add("rows whose last column is ignored as a track id", 1, location)
        if len(row.values) == 5 and sixth_column == "angle":
            angles_by_row[len(raw.annotations)] = values[4]
            values = values[:4]
        if max(map(abs, values)) > _MAX_COORDINATE:
            line = " ".join(f"{value:g}" for value in (row.class_index, *row.values))
            raise create_line_error(row.file, row.line_number, line, _EXPECTED)
        score = values[-1] if len(values) % 2 else 1
        shape = _parse_shape(values)
        raw.annotations.append(
            shape.to_annotation(row.image, names[row.class_index], row.line_number, score=score)
        )
    shapes.apply_angles(raw, angles_by_row)


def _parse_shape(values: Sequence[float]) -> shapes.Shape:
    if len(values) < 6:
        return shapes.Shape(shapes.convert_centre_box(*values[:4]))
    return shapes.build_polygon(zip(values[0::2], values[1::2], strict=False))


def _is_track_id(value: float) -> bool:
    return value >= 1 and value.is_integer()


def _classify_sixth_column(rows: Sequence[Row]) -> str:
    """Return `score`, `track id` or `angle` for the value that follows the box in each of `rows`."""
    values = [row.values[4] for row in rows]
    first_non_score = next((row for row in rows if not 0 <= row.values[4] <= 1), None)
    if first_non_score is None:
        return "angle" if _are_small_angles(np.array(values)) else "score"
    is_unique = len({(row.image, row.values[4]) for row in rows}) == len(rows)
    if is_unique and all(value >= 0 and value.is_integer() for value in values):
        if 2 * len(set(values)) > max(values):  # Trackers count upwards.
            return "track id"
        is_angle = all(value % 5 == 0 for value in values)
    else:
        is_angle = True
    if is_angle and max(map(abs, values)) <= 360:
        return "angle"
    location = f"{first_non_score.file}, line {first_non_score.line_number}"
    raise InputError(
        f"{location}: the sixth column, {first_non_score.values[4]:g}, is not a "
        "score from 0 to 1, and could be an angle or a track id. Write a rotated box as its four corners "
        "(YOLO-OBB), or delete the column."
    )


def _are_small_angles(values: np.ndarray) -> bool:
    """Whether (N,) `values` from 0 to 1 are radians: whole degrees, or exactly 0 for unrotated boxes."""
    errors = np.abs(values - np.radians(np.degrees(values).round()))
    nonzero = values[values > 0]
    has_unrotated = 0 < len(nonzero) < len(values) and _MIN_NONZERO_ANGLE_RAD <= nonzero.min() < 1
    return bool(has_unrotated or (errors <= _ANGLE_TOLERANCE_RAD).all())


def _list_unsorted_files(rows: Sequence[Row]) -> list[str]:
    """Return the names of the files whose `rows` are not sorted by the sixth column, as a detector's are."""
    columns = {file: [row.values[4] for row in group] for file, group in groupby(rows, lambda row: row.file)}
    return [file.name for file, values in columns.items() if sorted(values) not in (values, values[::-1])]


def _infer_keypoint_value_count(rows: Sequence[Row]) -> int:
    """Return the number of keypoint columns if every row is a box with keypoints, else 0."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or min(lengths) < 7:
        return 0
    table = np.array([row.values for row in rows])
    if table.shape[1] in (8, 9) and np.allclose(
        table[:, 0:2] + table[:, 4:6], table[:, 2:4] + table[:, 6:8], atol=1e-3
    ):
        return 0  # The diagonals bisect each other, so these are the corners of rotated boxes.
    for dimensions in (3, 2):
        for trailing_count in range(3):  # a score, then a track id
            value_count = table.shape[1] - 4 - trailing_count
            if value_count % dimensions or (trailing_count == 2 and not all(map(_is_track_id, table[:, -1]))):
                continue
            keypoints = table[:, 4 : 4 + value_count].reshape(len(table), -1, dimensions)
            if value_count and _are_keypoints(table[:, None, :4], keypoints):
                return value_count
    return 0


def _are_keypoints(boxes: np.ndarray, keypoints: np.ndarray) -> bool:
    """Whether (N, K, 2 or 3) values are keypoints of the (N, 1, 4) boxes, not the rest of a polygon."""
    visibility = keypoints[..., 2:]
    has_flags = visibility.size > 0 and np.isin(visibility, (0, 1, 2)).all()
    if has_flags and (visibility == 2).any():
        return True
    is_labelled = keypoints[..., :2].any(axis=2)
    offsets = (keypoints[..., :2] - boxes[..., :2]) / np.maximum(boxes[..., 2:], 1e-9)
    if not is_labelled.any() or np.abs(offsets[is_labelled]).max() > _KEYPOINT_MARGIN:
        return False
    # A polygon's second vertex, taken for a size, is near its other vertices. A real size rarely is.
    points = np.concatenate([boxes[..., :2], keypoints[..., :2]], axis=1)
    extent = np.ptp(points, axis=1).max(axis=1)
    distance = np.linalg.norm(points - boxes[..., 2:], axis=2).min(axis=1)
    is_spread = np.ptp(offsets, axis=1).max(axis=1) > 0.3
    return bool(has_flags or np.mean((distance > 1.5 * extent) & is_spread) >= 0.25)
