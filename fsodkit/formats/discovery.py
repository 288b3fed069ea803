"""Dataset discovery: which files are images, which are annotations, and in what format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from fsodkit.errors import InputError
from fsodkit.formats.image_matching import get_stem, strip_upload_prefix
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.formats.readers import coco, isaid, voc, yolo
from fsodkit.formats.readers.data_yaml import (
    YAML_SUFFIXES,
    find_data_yamls,
    find_label_files,
    read_split_images,
)
from fsodkit.scenes.files import (
    INSTANCE_MASK_SUFFIX,
    SEMANTIC_MASK_SUFFIX,
    is_image,
    list_input_files,
    list_layer_files,
    resolve_existing_path,
)
from fsodkit.settings.prepare_splits import LabelFormat
lazy from fsodkit.formats.readers import table
lazy from fsodkit.scenes.sources import resolve_scene_paths

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
VECTOR_SUFFIXES = (".gpkg", ".shp", ".fgb", ".geojson", ".kml", ".kmz")
# Each format's suffixes, and a pattern for the start of such a file. The first match wins.
_FORMAT_SIGNATURES = {
    "vector": ((*VECTOR_SUFFIXES, ".json"), r'"type"\s*:\s*"Feature'),
    "labelme": ((".json",), r'"shapes"\s*:\s*\[|"imageData"\s*:'),
    "label-studio": (
        (".json",),
        r'"(from_name|inner_id|(rectangle|polygon)labels)"\s*:|\A\s*\[(?![\s\S]*"bbox")[\s\S]*"annotation_id"',
    ),
    "coco": ((".json",), r'"(images|annotations|categories)"\s*:\s*\[|"image_id"'),
    "cvat": ((".xml",), r"\A(\s|<[?!][^>]*>)*<annotations[\s>/]"),
    "voc": ((".xml",), r"<annotation[\s>/]"),
    "csv": ((".csv", ".tsv"), ""),
    "nwpu": ((".txt",), r"^\s*\( *\d+ *, *\d+ *\) *, *\("),
    "dota": ((".txt",), rf"^imagesource:|^[ \t]*({_NUMBER}[ \t]+){{8}}[^\W\d]"),
    "yolo": ((".txt",), rf"^[ \t]*\d+(\.0)?([ \t]+{_NUMBER}){{4,}}\s*$"),
    "isaid": ((), ""),
}
_SUFFIXES = {suffix for suffixes, _ in _FORMAT_SIGNATURES.values() for suffix in suffixes}
_METADATA_FILE_NAME = re.compile(
    r"(readme.*|licen[cs]e|notes|.*classes|labels|labelmap|label_colors|names)\.txt"
    r"|(train|val|valid|validation|trainval|test|default)\.txt"
    r"|.*\.(aux|tif|shp)\.xml|(manifest|notes|dataset_meta)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DatasetLayout:
    """The image and annotation files of a dataset, and their format."""

    format: str
    files: tuple[Path, ...]
    """The label files."""
    image_paths: tuple[str, ...]
    """Every image among the sources, labelled or not."""
    other_files: tuple[Path, ...]
    """The sources' other files, among which a preset finds its image sets."""
    data_yaml: Path | None = None
    """The YOLO data.yaml that was given, or the only one among the sources."""
    is_data_yaml_explicit: bool = False
    """The user named `data_yaml`, so its class names take precedence over those near the label files."""
    layer_role: str | None = None
    """The layer to read from a vector file that has several."""

    @property
    def needs_images(self) -> bool:
        """Whether the boxes are in units other than pixels."""
        return self.format in ("vector", "yolo")

    @property
    def auxiliary_files(self) -> list[Path]:
        """The auxiliary files that are read with the annotation files, such as class names and sidecars."""
        if self.format == "yolo":
            paths = {yolo.find_class_names_file(folder) for folder in {file.parent for file in self.files}}
        elif self.format == "isaid":
            paths = {isaid.find_semantic_mask(file) for file in self.files}
        else:
            paths = {
                part for file in self.files if self.format == "vector" for part in list_layer_files(file)[1:]
            }
        return sorted(path for path in {*paths, self.data_yaml} if path and path.is_file())


def discover_layout(
    sources: Sequence[str | Path],
    labels: str | Path | None = None,
    label_format: str | None = None,
    *,
    layer_role: str | None = None,
) -> DatasetLayout:
    """Discover the images in `sources` and their annotation files, without reading any file whole.

    The annotations are the file or directory `labels` if given, else those among `sources`. Their format is
    detected unless `label_format` names it. `layer_role` names the layer of a file that has several.
    """
    if label_format is not None and label_format not in _FORMAT_SIGNATURES:
        raise InputError(
            f"{label_format!r} is not a label format. Use {format_quoted_list(get_args(LabelFormat))}."
        )
    image_paths, other_files = _partition_sources(sources) if sources else ([], [])
    data_yamls = find_data_yamls(other_files)
    if labels is not None and _is_yaml(labels):
        data_yamls = [resolve_existing_path(labels)]
        label_files = find_label_files(_read_yaml_images(data_yamls[0]))
        label_format, files = _select_format(label_files, image_paths, label_format, str(labels))
    elif labels is not None and Path(labels).is_file():
        files = list_input_files(labels)
        label_format = label_format or _detect_explicit_format(files[0])
    else:
        search_location = str(labels) if labels else format_quoted_list(sources)
        candidates = list_input_files(labels) if labels else other_files
        label_format, files = _select_format(
            list(dict.fromkeys(candidates)), image_paths, label_format, search_location
        )
    if sources and not image_paths:
        raise InputError(
            f"There is no image in {format_quoted_list(sources)}. Give the images' directory as a source too."
        )
    data_yaml = data_yamls[0] if len(set(data_yamls)) == 1 else None
    is_explicit = _is_yaml(labels) if labels else any(map(_is_yaml, sources))
    return DatasetLayout(
        label_format,
        tuple(files),
        tuple(sorted(set(image_paths))),
        tuple(other_files),
        data_yaml,
        is_explicit,
        layer_role,
    )


def _is_yaml(source: str | Path) -> bool:
    return Path(source).suffix.lower() in YAML_SUFFIXES


def _read_yaml_images(file: Path) -> list[str]:
    images = [image for split in read_split_images(file).values() for image in split]
    if not images:
        raise InputError(f"{file} lists no existing image. Correct its path, train, val and test entries.")
    return list(dict.fromkeys(images))


def _partition_sources(sources: Sequence[str | Path]) -> tuple[list[str], list[Path]]:
    """Return the image paths in `sources`, and the other files."""
    image_paths = []
    other_files = []
    for source in sources:
        if _is_yaml(source):
            images = _read_yaml_images(resolve_existing_path(source))
            image_paths += images
            other_files += [resolve_existing_path(source), *find_label_files(images)]
        elif Path(source).is_dir() or Path(source).suffix.lower() in _SUFFIXES:
            for file in list_input_files(source):
                is_mask = file.name.endswith((INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX)) or voc.is_mask(
                    file
                )
                if is_image(file) and not is_mask:
                    image_paths.append(str(file))
                else:
                    other_files.append(file)
        else:
            image_paths += resolve_scene_paths([source])
    return image_paths, other_files


def _detect_format(file: Path) -> str | None:
    suffix = file.suffix.lower()
    if file.name.endswith(INSTANCE_MASK_SUFFIX):
        return "isaid"
    if suffix in VECTOR_SUFFIXES:
        return "vector"
    if suffix not in _SUFFIXES or not file.is_file():
        return None
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        head = stream.read(65536 if suffix == ".json" else 2048)
    if suffix in _FORMAT_SIGNATURES["csv"][0]:
        header = head.partition("\n")[0]
        if "annotation_id" in header and "lead_time" in header:
            return "label-studio"
        return "csv" if table.is_box_table(head) else None
    candidate_formats = (name for name, (suffixes, _) in _FORMAT_SIGNATURES.items() if suffix in suffixes)
    return next(
        (name for name in candidate_formats if re.search(_FORMAT_SIGNATURES[name][1], head, re.M | re.I)),
        None,
    )


def _detect_explicit_format(file: Path) -> str:
    """Return the format of a user-specified file, by its suffix if needed, so its reader reports errors."""
    by_suffix = {".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"}
    if format_name := _detect_format(file) or by_suffix.get(file.suffix.lower()):
        return format_name
    raise InputError(
        f"The format of {file} is not recognised. If it contains labels as UTF-8 text, name the format with "
        f"--label-format: {format_quoted_list(get_args(LabelFormat))}."
    )


def _select_format(
    candidates: list[Path], image_paths: list[str], format_name: str | None, search_location: str
) -> tuple[str, list[Path]]:
    stems = set(map(get_stem, image_paths))
    candidates = [file for file in candidates if file.stem in stems or not _is_metadata(file)]
    files_by_format = _group_by_format(candidates, stems, format_name)
    format_name = format_name or isaid.select_format(files_by_format)
    if format_name is None and len(files_by_format) > 1:
        examples = ", ".join(f"{name} ({files[0].name})" for name, files in files_by_format.items())
        raise InputError(
            f"{search_location} contains labels in several formats: {examples}. "
            "Choose with --labels FILE_OR_DIR or --label-format."
        )
    format_name = format_name or next(iter(files_by_format), None)
    if format_name is None:
        raise InputError(
            f"No labels were found in {search_location}. Give them with --labels FILE_OR_DIR, "
            f"or name their format with --label-format: {format_quoted_list(get_args(LabelFormat))}."
        )
    files = files_by_format.get(format_name) or [
        file for file in candidates if file.suffix.lower() in _FORMAT_SIGNATURES[format_name][0]
    ]
    if not files:
        raise InputError(
            f"No {format_name} labels were found in {search_location}. Give them with --labels FILE_OR_DIR."
        )
    if format_name == "coco":
        files = isaid.select_json_files(files) or coco.select_files(files)
    elif format_name == "voc":
        files = voc.select_files(files)
    return format_name, files


def _is_metadata(file: Path) -> bool:
    return bool(_METADATA_FILE_NAME.fullmatch(file.name)) or coco.is_other_task(file)


def _group_by_format(files: list[Path], stems: set[str], format_name: str | None) -> dict[str, list[Path]]:
    """Group `files` by format. Text and XML files are grouped by directory, so none is skipped as invalid."""
    files_by_format: defaultdict[str, list[Path]] = defaultdict(list)
    groups: defaultdict[tuple[str, str], list[Path]] = defaultdict(list)
    for file in files:
        suffix = file.suffix.lower()
        if suffix in (".txt", ".xml"):
            groups[str(file).removesuffix(file.name), suffix].append(file)
        elif file.name == "index.gpkg" and file.with_name("annotations.json").exists():
            continue
        elif name := _detect_format(file):
            files_by_format[name].append(file)
    unrecognized = []
    for group in groups.values():
        if name := next(filter(None, map(_detect_format, group)), None):
            files_by_format[name] += group
        else:
            unrecognized += group
    for name in [format_name] if format_name else list(files_by_format):
        suffixes = _FORMAT_SIGNATURES[name][0]
        matching_files = (
            file for file in unrecognized if {file.stem, strip_upload_prefix(file.stem)} & stems
        )
        files_by_format[name] += [file for file in matching_files if file.suffix.lower() in suffixes]
    return {name: sorted(files, key=str) for name, files in files_by_format.items() if files}
