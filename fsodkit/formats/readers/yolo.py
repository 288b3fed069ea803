"""YOLO text: a class index, then a centre and size or a polygon, in fractions of the image's size."""

from collections.abc import Sequence
from pathlib import Path

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import RawDataset, RawImage, ReadOptions, read_text
from fsodkit.formats.readers import yolo_rows
from fsodkit.formats.readers.data_yaml import YAML_SUFFIXES, find_data_yamls, load_data_yaml
from fsodkit.formats.readers.documents import report_malformed

_NAMES_FILES = (
    *("classes.txt", "obj.names", "classes.names", "_darknet.labels"),
    *("data.yaml", "dataset.yaml", "data.yml"),
)


def find_class_names_file(directory: Path) -> Path | None:
    """Return the nearest list of class names: up to two directories above, or beside `labels/`."""
    ancestors = [directory, *directory.parents]
    depths = (
        depth for depth, path in enumerate(ancestors) if path.match("labels") or path.match("obj_*_data")
    )
    search_depth = max(3, next(depths, 0) + 2)
    for ancestor in ancestors[:search_depth]:
        if file := next((ancestor / name for name in _NAMES_FILES if (ancestor / name).is_file()), None):
            return file
        if len(data_yamls := find_data_yamls(ancestor.glob("*.y*ml"))) == 1:
            return data_yamls[0]
    return None


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read one YOLO file per image. Coordinates stay normalized to the image's size."""
    if not options.image_paths:
        raise InputError(f"{files[0]} gives boxes as fractions of an image's size. Give the images too.")
    raw = RawDataset("line", is_normalized=True, lists_empty_images=False)
    directories = dict.fromkeys(file.parent for file in files)
    names_files = {
        directory: options.data_yaml or find_class_names_file(directory) for directory in directories
    }
    rows_by_source: dict[Path | None, list[yolo_rows.Row]] = {source: [] for source in names_files.values()}
    for file in files:
        image_index = raw.add_image(RawImage(str(file.with_suffix("")), file))
        rows_by_source[names_files[file.parent]] += yolo_rows.read_rows(file, image_index)
    for source, rows in rows_by_source.items():
        names = (
            _read_names(source, rows) if source else {row.class_index: str(row.class_index) for row in rows}
        )
        if unnamed := next((row for row in rows if row.class_index not in names), None):
            location = f"{unnamed.file}, line {unnamed.line_number}"
            raise InputError(f"{location}: class {unnamed.class_index} is not in {source}. Add its name.")
        if source:
            raw.classes += names.values()
        yolo_rows.add_labels(raw, rows, names, _read_keypoint_value_count(source))
    unnamed_count = sum(source is None for source in names_files.values())
    raw.warnings.add("folders with no classes.txt or data.yaml, whose classes are numbers", unnamed_count)
    return raw


def _read_names(file: Path, rows: Sequence[yolo_rows.Row]) -> dict[int, str]:
    """Return the class name of each class index."""
    if file.suffix.lower() not in YAML_SUFFIXES:
        return _read_name_lines(file, {row.class_index for row in rows})
    try:
        declared = load_data_yaml(file)["names"]
        pairs = dict(enumerate(declared) if isinstance(declared, list) else declared.items())
        return {int(key): pairs[key].strip() for key in sorted(pairs, key=int)}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} has no readable 'names' ({error}). Write names: [ship, plane].") from error


def _read_name_lines(file: Path, used_indices: set[int]) -> dict[int, str]:
    """Read one name per line. Tools differ on whether blank lines count, so `used_indices` decides."""
    lines = [line.strip() for line in read_text(file).split("\n")]
    start = next((index for index, name in enumerate(lines) if name), 0)
    by_line = {index: name for index, name in enumerate(lines[start:]) if name}
    compact = dict(enumerate(by_line.values()))
    if not used_indices <= by_line.keys():
        return compact
    if used_indices <= compact.keys() and any(by_line[index] != compact[index] for index in used_indices):
        index = min(index for index in used_indices if by_line[index] != compact[index])
        raise InputError(
            f"{file}, line {lines.index('', start) + 1} is blank, so class {index} is either "
            f"{by_line[index]!r} or {compact[index]!r}. Delete the blank line, or write a name on it."
        )
    return by_line


def _read_keypoint_value_count(file: Path | None) -> int:
    """Return how many keypoint values follow each box according to `kpt_shape`; 0 if it is not declared."""
    if file is None or file.suffix.lower() not in YAML_SUFFIXES:
        return 0
    with report_malformed(file, "kpt_shape"):
        keypoint_count, dimensions = load_data_yaml(file).get("kpt_shape") or (0, 0)
        return int(keypoint_count) * int(dimensions)
