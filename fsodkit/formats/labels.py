"""Reading annotations in any format, together with the images that they describe."""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

lazy import rasterio

from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout, discover_layout
from fsodkit.formats.image_matching import (
    ImageMatch,
    ImageMatcher,
    collect_directories,
    get_stem,
    is_same_image,
    resolve_matches,
    split_path,
)
from fsodkit.formats.raw_annotations import RawDataset, RawImage, ReadOptions, format_quoted_list
from fsodkit.formats.validation import collect_classes, validate_annotations
from fsodkit.settings.prepare_splits import UnlabelledPolicy
from fsodkit.structures.dataset import Dataset, Image, normalize_class_name
lazy from fsodkit.formats.readers import (
    coco,
    cvat,
    dota,
    isaid,
    label_studio,
    labelme,
    nwpu,
    table,
    vector,
    voc,
    yolo,
)
lazy from fsodkit.scenes.sources import find_scenes

# The lambdas defer each import until its format is read, since some readers load GDAL.
_READERS: dict[str, Callable[[], Callable[[Sequence[Path], ReadOptions], RawDataset]]] = {
    "coco": lambda: coco.read_annotations,
    "csv": lambda: table.read_annotations,
    "cvat": lambda: cvat.read_annotations,
    "dota": lambda: dota.read_annotations,
    "isaid": lambda: isaid.read_annotations,
    "label-studio": lambda: label_studio.read_annotations,
    "labelme": lambda: labelme.read_annotations,
    "nwpu": lambda: nwpu.read_annotations,
    "vector": lambda: vector.read_annotations,
    "voc": lambda: voc.read_annotations,
    "yolo": lambda: yolo.read_annotations,
}

MissingLabelPolicy = UnlabelledPolicy | Literal["unknown"]
"""How to treat an image that no annotation file lists. `unknown` is for partial labels."""


@dataclass(frozen=True)
class LabelledData:
    """A validated dataset, with the files that it was read from and the warnings of the reader."""

    dataset: Dataset
    warning_counts: Mapping[str, int]
    """How many labels or images were dropped, clipped or repaired, by reason. They are logged too."""
    warning_locations: Mapping[str, Sequence[str]]
    """The first few source locations for each reason."""
    files: tuple[Path, ...]
    """Every label file that was read."""
    format: str
    image_ids: tuple[int | str | None, ...]
    """Each image's id in its COCO file, else None."""
    category_ids: Mapping[int | str, int]
    """For each category id of a COCO file, the index of its class."""
    scenes: tuple[str, ...]
    """For each image, the scene that its COCO entry says it was cut from, else its own id."""
    label_files: tuple[Path | None, ...]
    """For each image, the annotation file that lists it; None if no file does."""
    subsets: tuple[str, ...] = ()
    """For each image, the value of its table's `split` column; empty if there is none."""


def read_labels(
    sources: Sequence[str | Path],
    labels: str | Path | None = None,
    *,
    label_format: str | None = None,
    label_field: str | None = None,
    unlabelled: UnlabelledPolicy = "auto",
) -> LabelledData:
    """Read a dataset directory, or the annotations in `labels` for the images in `sources`.

    With no sources no image is opened: paths are the names in the file, sizes are those that it declares
    (else 0), boxes are not clipped, and COCO polygons are not kept.

    Args:
        sources: Images, directories or a YOLO data.yaml.
        labels: An annotation file or directory. By default, the annotations among `sources`.
        label_format: The format's name. By default it is detected.
        label_field: The field or column that contains the class. By default it is inferred.
        unlabelled: How to treat images that the annotations do not list.
    """
    return read_layout(discover_layout(sources, labels, label_format), label_field, unlabelled)


def read_layout(
    layout: DatasetLayout,
    label_field: str | None = None,
    unlabelled: MissingLabelPolicy = "auto",
    check_sizes: bool = True,
    *,
    keep_points: bool = False,
    keep_unclassified: bool = False,
    with_polygons: bool = False,
) -> LabelledData:
    """Read and validate the files of `layout`; see `read_labels`.

    With `check_sizes`, an image whose size differs from its declared size is an InputError.
    With `keep_points`, a point is a box of zero size. See `ReadOptions` for `keep_unclassified`.
    With `with_polygons`, COCO polygons are kept even if `layout` has no images.
    """
    data_yaml = layout.data_yaml if layout.is_data_yaml_explicit else None
    request = ReadOptions(
        layout.image_paths,
        label_field,
        with_polygons or bool(layout.image_paths),
        data_yaml=data_yaml,
        layer_role=layout.layer_role,
        keep_points=keep_points,
        keep_unclassified=keep_unclassified,
    )
    raw = _READERS[layout.format]()(layout.files, request)
    if layout.image_paths:
        paths = [path for path in layout.image_paths if path not in raw.excluded_images]
        images, image_indices = _open_images(raw, paths, unlabelled)
        if check_sizes:
            _check_sizes(raw.images, images, image_indices)
    else:
        images, image_indices = _create_declared_images(raw.images)
        _warn_ambiguous_names(raw)
    classes = collect_classes(raw)
    instances = validate_annotations(
        raw, images, image_indices, classes, clip=bool(layout.image_paths), keep_points=keep_points
    )
    raw.warnings.log()
    entry_by_image = dict(zip(image_indices, raw.images, strict=True))
    entries = [entry_by_image.get(image_index, RawImage("", Path())) for image_index in range(len(images))]
    class_indices = {normalize_class_name(name): label for label, name in enumerate(classes)}
    return LabelledData(
        Dataset(tuple(images), classes, instances),
        dict(raw.warnings.counts),
        dict(raw.warnings.locations),
        (*layout.files, *layout.auxiliary_files),
        layout.format,
        tuple(entry.coco_id for entry in entries),
        {key: class_indices[normalize_class_name(name)] for key, name in raw.category_ids.items()},
        tuple(entry.scene or image.id for entry, image in zip(entries, images, strict=True)),
        tuple(
            entry_by_image[index].file if index in entry_by_image else None for index in range(len(images))
        ),
        tuple(entry.subset for entry in entries),
    )


def contains_points(layout: DatasetLayout, label_field: str | None = None) -> bool:
    """Return whether `read_layout` with `keep_points` may give a point. No warning is logged."""
    options = ReadOptions(layout.image_paths, label_field, layer_role=layout.layer_role, keep_points=True)
    boxes = (annotation.box_px for annotation in _READERS[layout.format]()(layout.files, options).annotations)
    return any(xmin == xmax and ymin == ymax for xmin, ymin, xmax, ymax in boxes)


def _create_declared_images(entries: Sequence[RawImage]) -> tuple[list[Image], list[int]]:
    """Return the images as declared, and each entry's index among them.

    They are sorted by COCO id, which breaks score ties in the COCO API, then by name.
    """
    sorted_entries = sorted(
        entries, key=lambda entry: (entry.coco_id if isinstance(entry.coco_id, int) else 0, entry.name)
    )
    unique_entries = {_get_identity(entry): entry for entry in sorted_entries}
    stems = [_get_image_stem(entry) for entry in unique_entries.values()]
    stem_counts = Counter(stems)
    image_ids = [
        image_stem if stem_counts[image_stem] == 1 else "_".join(split_path(entry.name))
        for entry, image_stem in zip(unique_entries.values(), stems, strict=True)
    ]
    id_counts = Counter(image_ids)
    images = []
    for number, (entry, image_id) in enumerate(zip(unique_entries.values(), image_ids, strict=True), 1):
        unique_id = image_id if id_counts[image_id] == 1 else f"{image_id}_{number}"
        images.append(Image(unique_id, entry.name, int(entry.width), int(entry.height)))
    indices = {identity: index for index, identity in enumerate(unique_entries)}
    return images, [indices[_get_identity(entry)] for entry in entries]


def _get_image_stem(entry: RawImage) -> str:
    """Return the image's stem. A per-image annotation file gives its own stem, which may contain dots."""
    return entry.file.stem if split_path(entry.name)[-1] == entry.file.stem else get_stem(entry.name)


def _get_identity(entry: RawImage) -> tuple[object, ...]:
    """Return what tells images apart without opening them. COCO images may share a file name."""
    if entry.coco_id is None:
        return (_normalize_name(entry),)
    return _normalize_name(entry), entry.coco_id, entry.file.parent


def _normalize_name(entry: RawImage) -> str:
    """Return the entry's name as a normalized POSIX path."""
    return posixpath.normpath(entry.name.replace("\\", "/"))


def _warn_ambiguous_names(raw: RawDataset) -> None:
    """Warn of names such as `a.tif`, `A.TIF` and `scenes/a.tif`, which only the images can disambiguate."""
    first_by_stem: dict[str, RawImage] = {}
    ambiguous = []
    for entry in raw.images:
        if entry.coco_id is None:
            first = first_by_stem.setdefault(get_stem(entry.name).casefold(), entry)
            if _normalize_name(first) != _normalize_name(entry) and _is_same_entry(first, entry):
                ambiguous.append(f"{first.name} and {entry.name}")
    reason = "names that may mean one image, scored as two (name each image in one way)"
    raw.warnings.add(reason, len(ambiguous), ambiguous)


def _open_images(
    raw: RawDataset, image_paths: Sequence[str], unlabelled: MissingLabelPolicy
) -> tuple[Sequence[Image], list[int]]:
    """Return the images sorted by path, and each entry's index among them, or -1."""
    path_indices = _match_entries(raw, image_paths)
    missing = [
        entry.name for entry, path_index in zip(raw.images, path_indices, strict=True) if path_index < 0
    ]
    if missing and len(missing) == len(raw.images):
        # Where only the directories differ, the message has to show them.
        format_name = (
            get_stem
            if set(map(get_stem, missing)).isdisjoint(map(get_stem, image_paths))
            else lambda name: "/".join(split_path(name)[-3:])
        )
        raise InputError(
            f"{raw.images[0].file} fits no image: "
            f"it is for {format_quoted_list(map(format_name, missing), 3)}, "
            f"and the images are {format_quoted_list(map(format_name, image_paths), 3)}. "
            "Give the images that were labelled, under the names that the labels use."
        )
    raw.warnings.add(
        "labelled images that are missing", len(missing), (split_path(name)[-1] for name in missing)
    )
    kept_indices = set(path_indices) - {-1}
    unlisted = [split_path(path)[-1] for index, path in enumerate(image_paths) if index not in kept_indices]
    if unlabelled == "unknown":
        kept_indices = set(range(len(image_paths)))
    elif unlabelled == "background" or (unlabelled == "auto" and not raw.lists_empty_images):
        raw.warnings.add("images with no labels, kept as having no objects", len(unlisted), unlisted)
        kept_indices = set(range(len(image_paths)))
    else:
        raw.warnings.add("images with no labels, left out", len(unlisted), unlisted)
    if not kept_indices:
        raise InputError("The labels name no image. Give a label file that contains objects.")
    output_indices = {path_index: index for index, path_index in enumerate(sorted(kept_indices))}
    with rasterio.Env():  # Otherwise GDAL's environment is initialized for every image.
        images = find_scenes([image_paths[path_index] for path_index in output_indices])
    return images, [output_indices.get(path_index, -1) for path_index in path_indices]


def _match_entries(raw: RawDataset, image_paths: Sequence[str]) -> list[int]:
    """Return each entry's index in `image_paths`,
    or -1. Of conflicting entries, the most similar is matched."""
    matcher = ImageMatcher(image_paths)
    entries = raw.images
    matches = []
    directories = collect_directories(entry.name for entry in entries)
    for entry in entries:
        if not entry.name and len(image_paths) > 1:
            raise InputError(f"{entry.file} does not say which image each box is in. Add an 'image' column.")
        match = matcher.match(entry.name or image_paths[0], entry.file, directories)
        if match is None and entry.alias and (match := _match_alias(entry, matcher, directories)):
            match = match._replace(similarity=())
        matches.append(match)
    return resolve_matches(
        matches,
        lambda first, second: raw.shares_images or _is_same_entry(entries[first], entries[second]),
        lambda first, second, path_index: (
            f"{image_paths[path_index]} is labelled twice: "
            f"as {entries[first].name!r} in {entries[first].file} "
            f"and as {entries[second].name!r} in {entries[second].file}. "
            "Keep one, or choose with --labels FILE_OR_DIR."
        ),
    )


def _match_alias(entry: RawImage, matcher: ImageMatcher, directories: Set[str]) -> ImageMatch | None:
    """Match the image name inside a per-image label file, unless the file's own directory contradicts it."""
    match = matcher.match(entry.alias, entry.file, directories)
    if match is None or matcher.contradicts(entry.name, entry.file, match.image_index, directories):
        return None
    return match


def _is_same_entry(first: RawImage, second: RawImage) -> bool:
    """Return whether the entries are two names for one image in one annotation file."""
    return first.file == second.file and is_same_image(first.name, second.name)


def _check_sizes(entries: Sequence[RawImage], images: Sequence[Image], image_indices: Sequence[int]) -> None:
    for entry, index in zip(entries, image_indices, strict=True):
        image = images[index]
        declared = (entry.width, entry.height)
        if index >= 0 and all(declared) and declared != (image.width, image.height):
            cause = (
                "The labels were probably drawn after EXIF rotation, which fsodkit never applies: "
                "save the image with the rotation applied to its pixels"
                if declared == (image.height, image.width)
                else "If the image was resized after labelling, use the original"
            )
            raise InputError(
                f"{entry.file} declares {entry.width:g} × {entry.height:g} px for {image.path}, which has "
                f"{image.width} × {image.height}. {cause}. If the boxes are right as they are, correct the "
                "declared size, or give prepare-splits --ignore-declared-size."
            )
