"""CSV: one row per object, with its geometry in pixels. Columns are found by name, in any order and case."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fsodkit.errors import InputError
from fsodkit.formats.fields import SOURCE_FIELD, parse_example_flags, select_class_field, select_score_field
from fsodkit.formats.raw_annotations import (
    DEFAULT_CLASS,
    RawDataset,
    RawImage,
    ReadOptions,
    parse_boolean,
    parse_finite,
    read_text,
)
from fsodkit.formats.readers.table_geometry import GeometryColumns, find_geometry_columns, rotate_labels
from fsodkit.formats.spreadsheet import unescape_formula
from fsodkit.structures.dataset import normalize_class_name

MAX_SIZE_MB = 500
_COLUMN_ALIASES = {
    "image": (
        "image",
        "imagepath",
        "filename",
        "imagename",
        "imagefile",
        "filepath",
        "file",
        "path",
        "imageid",
        "img",
        "imgname",
        "imgpath",
    ),
    "source": (SOURCE_FIELD,),
    "image_width": ("imagewidth", "imgwidth"),
    "image_height": ("imageheight", "imgheight"),
    "subset": ("split", "subset"),
    "difficult": ("difficult",),
    "crowd": ("iscrowd", "crowd"),
}
_TENSORFLOW_HEADER = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
_RETINANET_HEADER = ["image", "xmin", "ymin", "xmax", "ymax", "label"]
_RETINANET_ROW = re.compile(r'.+\.[a-zA-Z]\w{1,3}"?((,\s*-?[\d.]+){4},[^,]+|,{5})\s*')
_TOTAL_CELL = re.compile(r"((grand )?total|sum):?", re.IGNORECASE)
_MAX_HEADER_LINE = 20
_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"

Row = tuple[int, list[str]]


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read CSV or TSV tables of boxes in pixels. `options.label_field` selects the class column."""
    raw = RawDataset("line", lists_empty_images=False)
    for file in files:
        _read_file(file, options, raw)
    return raw


def is_box_table(head: str) -> bool:
    """Return whether `head`, the first characters of a CSV file, has box columns or RetinaNet rows."""
    return _find_header(head) is not None


def read_columns(file: Path, numeric_names: Collection[str]) -> dict[str, list[object]]:
    """Return the columns of a table of boxes, by normalized name. Those in `numeric_names` hold floats."""
    delimiter, header, _, rows = _read_rows(file)
    keys = list(map(normalize_class_name, header))
    numeric_columns = [column for column, key in enumerate(keys) if key in numeric_names]
    decimal = _infer_decimal_mark(rows, numeric_columns, delimiter, file)
    columns: dict[str, list[object]] = {key: [] for key in keys}
    for line, row in rows:
        for key, cell in dict(zip(keys, row, strict=False)).items():
            try:
                is_number = key in numeric_names
                columns[key].append(
                    _parse_number(cell, key, decimal) if is_number else unescape_formula(cell)
                )
            except ValueError as error:
                raise _make_row_error(file, line, error) from None
    return columns


def _read_rows(file: Path, allow_points: bool = False) -> tuple[str, list[str], GeometryColumns, list[Row]]:
    """Return the delimiter, the header, its geometry columns and the data rows."""
    text = read_text(file, MAX_SIZE_MB)
    if not (header_info := _find_header(text, allow_points)):
        raise InputError(
            f"{file} has no header with the columns xmin, ymin, xmax and ymax; it starts with "
            f"{text[:100].partition('\n')[0]!r}. Start it with a line such as "
            "image_path,xmin,ymin,xmax,ymax,label. With width and height, name the position xmin,ymin or "
            "cx,cy, since x,y could be either."
        )
    skipped_lines, delimiter, header, geometry = header_info
    rows = list(_parse_rows(text, skipped_lines, delimiter, header, file))
    first_cells = [row[0] for _, row in rows]
    if len(rows) > 1 and _TOTAL_CELL.fullmatch(first_cells[-1]) and first_cells.count(first_cells[-1]) == 1:
        rows.pop()  # a spreadsheet's sums
    return delimiter, header, geometry, rows


def _read_file(file: Path, options: ReadOptions, raw: RawDataset) -> None:
    label_field = options.label_field
    delimiter, header, geometry, rows = _read_rows(file, options.keep_points)
    columns = _find_named_columns(header, file)
    reserved = {*geometry.coordinates, geometry.angle, geometry.wkt, *columns.values()}
    other_columns = {
        name: [row[column] for _, row in rows] for column, name in enumerate(header) if column not in reserved
    }
    if score_field := select_score_field(other_columns, file):
        columns["score"] = header.index(score_field)
        del other_columns[score_field]
    if label_field is not None:
        for key in columns.keys() & {"source", "subset"}:
            other_columns[header[columns[key]]] = [row[columns[key]] for _, row in rows]
    field = select_class_field(other_columns, label_field, file)
    names = other_columns[field] if field is not None else [DEFAULT_CLASS] * len(rows)
    if options.keep_unclassified:
        names = [name or DEFAULT_CLASS for name in names]
    numeric_columns = [
        column
        for column in (*geometry.coordinates, geometry.angle, columns.get("score"))
        if column is not None
    ]
    decimal = _infer_decimal_mark(rows, numeric_columns, delimiter, file)

    def parse_column(index: int | None, default: float) -> list[float]:
        if index is None:
            return [default] * len(rows)
        values = []
        for line, row in rows:
            try:
                values.append(_parse_number(row[index], header[index], decimal) if row[index] else default)
            except ValueError as error:
                raise _make_row_error(file, line, error) from None
        return values

    scores = parse_column(columns.get("score"), 1)
    sources = [row[columns["source"]] if {"source", "score"} <= columns.keys() else "" for _, row in rows]
    example_flags = parse_example_flags(sources, scores)
    angles = parse_column(geometry.angle, 0)
    angle_of_row = {}
    widths = parse_column(columns.get("image_width"), 0)
    heights = parse_column(columns.get("image_height"), 0)
    image_indices: dict[str, int] = {}
    for index, ((line, row), name) in enumerate(zip(rows, names, strict=True)):
        image = unescape_formula(row[columns["image"]]) if "image" in columns else ""
        if "image" in columns and not image:
            raise InputError(f"{file}, line {line}: the image is blank. Name it on every row.")
        if image not in image_indices:
            subset = row[columns["subset"]] if "subset" in columns else ""
            entry = RawImage(image, file, widths[index], heights[index], subset=subset)
            image_indices[image] = raw.add_image(entry)
        wkt = "" if geometry.wkt is None else row[geometry.wkt]
        if not wkt and not any(row[column] for column in geometry.coordinates):
            if name and field is not None:
                raw.warnings.add("labels dropped for having no box", 1, [f"{file.name}, line {line}"])
        elif not name:
            raw.warnings.add("labels dropped for having no class", 1, [f"{file.name}, line {line}"])
        else:
            try:
                coordinates = [
                    _parse_number(row[column], header[column], decimal) for column in geometry.coordinates
                ]
                shape = geometry.decode(coordinates, wkt)
                difficult = "difficult" in columns and parse_boolean(row[columns["difficult"]], "difficult")
                crowd = "crowd" in columns and parse_boolean(row[columns["crowd"]], "crowd")
            except ValueError as error:
                raise _make_row_error(file, line, error) from None
            if "score" in columns and not row[columns["score"]]:
                raw.warnings.add("labels with a blank score, given 1", 1, [f"{file.name}, line {line}"])
            angle_of_row[len(raw.annotations)] = angles[index]
            attributes = {
                "difficult": difficult,
                "ignore": crowd,
                "score": scores[index],
                "is_example": example_flags[index],
            }
            raw.annotations.append(
                shape.to_annotation(image_indices[image], unescape_formula(name), line, **attributes)
            )
    if geometry.angle is not None:
        rotate_labels(raw, angle_of_row, header[geometry.angle])


def _make_row_error(file: Path, line: int, cause: ValueError) -> InputError:
    return InputError(f"{file}, line {line}: {cause}. Correct or remove the row.")


def _find_header(text: str, allow_points: bool = False) -> tuple[int, str, list[str], GeometryColumns] | None:
    """Return the count of lines before the data, the delimiter, the header and its geometry columns.

    The delimiter is the one that splits a header with geometry columns out of the first lines.
    """
    lines = text[:65536].split("\n")[:_MAX_HEADER_LINE]
    for line_number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if geometry := find_geometry_columns(header, allow_points):
                return line_number, delimiter, header, geometry
    if _RETINANET_ROW.fullmatch(next(filter(str.strip, lines), "")):
        return 0, ",", _RETINANET_HEADER, GeometryColumns("corners", (1, 2, 3, 4), None)
    return None


def _parse_rows(
    text: str, skipped_lines: int, delimiter: str, header: list[str], file: Path
) -> Iterator[Row]:
    lines = islice(io.StringIO(text), skipped_lines, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            row = [cell.strip() for cell in cells]
            line = skipped_lines + reader.line_num
            if any(row[len(header) :]):
                raise InputError(
                    f"{file}, line {line}: {len(row)} cells under {len(header)} columns. "
                    f"Quote any cell that contains {delimiter!r}."
                )
            if not any(row) or row == header:
                continue
            is_comment = row[0].startswith("#") and not any(row[1:])
            if not is_comment:
                yield line, row + [""] * (len(header) - len(row))
    except csv.Error as error:
        raise InputError(
            f"{file}, line {skipped_lines + reader.line_num}: {error}. Check its quotes."
        ) from error


def _find_named_columns(header: list[str], file: Path) -> dict[str, int]:
    keys = list(map(normalize_class_name, header))
    indices = {}
    for column, aliases in _COLUMN_ALIASES.items():
        if key := next((key for key in aliases if key in keys), None):
            indices[column] = keys.index(key)
    if keys[: len(_TENSORFLOW_HEADER)] == _TENSORFLOW_HEADER:
        indices |= {"image_width": keys.index("width"), "image_height": keys.index("height")}
    for index, key in enumerate(keys):
        if key and key in keys[:index]:
            raise InputError(f"{file} has two columns named {header[index]!r}. Remove or rename one.")
    return indices


def _infer_decimal_mark(rows: list[Row], columns: list[int], delimiter: str, file: Path) -> str:
    """Return the mark that some number uses unambiguously as a decimal mark, else the delimiter's default."""
    default_mark = "," if delimiter == ";" else "."
    other_mark = "." if default_mark == "," else ","
    ambiguous = [(line, row[column]) for line, row in rows for column in columns if other_mark in row[column]]
    if not ambiguous:
        return default_mark
    for mark in (default_mark, other_mark):
        cells = (row[column] for _, row in rows for column in columns)
        ending_in_mark = (
            cell for cell in cells if cell.rfind(mark) == max(cell.rfind("."), cell.rfind(","), 0)
        )
        if any(not re.fullmatch(_THOUSANDS_PATTERN % re.escape(mark), cell) for cell in ending_in_mark):
            return mark
    line, cell = ambiguous[0]
    raise InputError(
        f"{file}, line {line}: {cell!r} could have a decimal mark or a thousands separator. "
        "Save the file without thousands separators, or with another number of decimals."
    )


def _parse_number(cell: str, column: str, decimal: str) -> float:
    normalized = cell
    if decimal == "," or not cell.replace(".", "").isdigit():
        separators = "[.'\u2019\\s]" if decimal == "," else "[,'\u2019\\s]"
        whole, mark, fraction = cell.replace("\u2212", "-").partition(decimal)
        if re.fullmatch(_THOUSANDS_PATTERN % separators, whole):
            whole = re.sub(separators, "", whole)
        normalized = "" if "." in whole else f"{whole}{mark and '.'}{fraction}"
    try:
        return parse_finite(normalized)
    except ValueError:
        raise ValueError(f"{column} must be a number, not {cell!r:.40}") from None
