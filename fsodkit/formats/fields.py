"""Which field of a vector layer, or column of a table, contains the class, the score and the `source`."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.structures.dataset import normalize_class_name

log = logging.getLogger(__name__)

NO_FIELD = "none"
SOURCE_FIELD = "source"
EXAMPLE_SOURCE = "example"
MODEL_SOURCE = "model"
GEOMETRY_SOURCE_FIELD = "geometry_source"
WKT_FIELD = "wkt_px"
_CLASS_NAME_PATTERN = r"(obj(ect)?)?(label|class|category|cls)(name|nam|s)?"
_CLASS_ID_PATTERN = r"(obj(ect)?)?(label|class|category|cls)(id|code|index|idx|num|number|value)"
_TYPE_ID_PATTERN = r"(obj(ect)?)?type(id|code)"
_SCORE_NAMES = (
    "score", "confidence", "conf", "confidencescore", "detectionscore", "detscore", "probability", "prob",
    "scores", "predscore", "predscores", "predictionscore", "detectionscores", "confidences", "confidence(%)",
    "probabilit",  # Truncated by a Shapefile.
)  # fmt: skip
_TYPE_NAME_PATTERN = r"(obj(ect)?)?(type|kind)|species|object"
_NON_CLASS_PATTERN = (
    r"(.*[\W_])?(f|uu|gu|g|object|global)?id|(image|file|scene)[\W_]?(path|name)?"
    r"|path|source|geometry_s(ource)?|wkt_px|notes?|comments?"
)


def select_class_field(
    fields: Mapping[str, Sequence[object]], requested: str | None, file: Path
) -> str | None:
    """Return the name of the class field among `fields`, which maps names to the columns of `file`.

    It is `requested` if given, else the one unambiguous candidate, else None if there is no candidate.
    Ambiguity is an InputError.
    """
    if requested is not None:
        return _resolve_field_name(fields, requested, file)
    non_empty = {name: values for name, values in fields.items() if any(map(format_class_name, values))}
    # `type_id` only numbers the classes that a field such as `type` names.
    has_type_names = any(
        re.fullmatch(_TYPE_NAME_PATTERN, normalize_class_name(field)) and _is_text_field(field, cells)
        for field, cells in non_empty.items()
    )
    patterns = (
        (_CLASS_NAME_PATTERN, _CLASS_ID_PATTERN)
        if has_type_names
        else (_CLASS_NAME_PATTERN, _CLASS_ID_PATTERN, _TYPE_ID_PATTERN)
    )
    for pattern in patterns:
        if candidates := [name for name in non_empty if re.fullmatch(pattern, normalize_class_name(name))]:
            if len(candidates) == 1:
                return candidates[0]
            # Fields that partition the objects identically differ only in their names for the classes.
            partitions = {tuple(_factorize(non_empty[name])) for name in candidates}
            if len(partitions) > 1:
                raise _create_ambiguity_error(candidates, fields, file)
            return _log_inferred_field(
                min(candidates, key=lambda name: normalize_class_name(name) != "label"), file
            )
    for name, values in fields.items():
        if len(values) and re.fullmatch(_CLASS_NAME_PATTERN, normalize_class_name(name)):
            log.warning("%s: the field %r is blank throughout, so it gives no classes.", file.name, name)
    texts = {
        name: [*map(format_class_name, values)]
        for name, values in non_empty.items()
        if _is_text_field(name, values)
    }
    type_fields = [name for name in texts if re.fullmatch(_TYPE_NAME_PATTERN, normalize_class_name(name))]
    candidates = type_fields or [name for name, values in texts.items() if len(set(values) - {""}) > 1]
    if not candidates:
        for name, cells in non_empty.items():
            if re.fullmatch(_TYPE_NAME_PATTERN, normalize_class_name(name)) and max(_factorize(cells)) > 1:
                return _log_inferred_field(name, file)  # numeric class codes
        name_fields = (
            name for name, values in texts.items() if normalize_class_name(name) == "name" and all(values)
        )
        return next(name_fields, None)
    values = texts[candidates[0]]
    # Values that never repeat may name objects instead of classes, and inference must not drop an annotation.
    if len(candidates) > 1 or not all(values) or (not type_fields and len(set(values)) == len(values)):
        raise _create_ambiguity_error(candidates, fields, file)
    return _log_inferred_field(candidates[0], file)


def find_score_field(field_names: Iterable[str]) -> str | None:
    """Return the name among `field_names` that contains the confidence score, or None."""
    by_key = {normalize_class_name(name): name for name in field_names}
    return next((by_key[key] for key in _SCORE_NAMES if key in by_key), None)


def select_score_field(fields: Mapping[str, Sequence[object]], file: Path) -> str | None:
    """Return the score field among `fields`, or None. A text field (`confidence = high`) gives a warning."""
    field = find_score_field(fields)
    if field is None or normalize_class_name(field) == "score":
        return field
    texts = [text for text in map(format_class_name, fields[field]) if text]
    if texts and not any(character.isdigit() for text in texts for character in text):
        log.warning("%s: the field %r contains no numbers, so it gives no scores.", file.name, field)
        return None
    return field


def is_class_field_name(name: str) -> bool:
    """Return whether `name` is a usual name of a field that contains class names or class ids."""
    return any(
        re.fullmatch(pattern, normalize_class_name(name))
        for pattern in (_CLASS_NAME_PATTERN, _CLASS_ID_PATTERN, _TYPE_ID_PATTERN, _TYPE_NAME_PATTERN)
    )


def parse_example_flags(sources: Sequence[object], scores: Sequence[float]) -> list[bool]:
    """Return whether each row is an example of `find`, from a scored file's `source` and score values.

    `find` writes `example` with score 1, or `model`. A field with other values is the user's own, unless it
    has `model` too, as when rows were added to an output of `find`.
    """
    values = [format_class_name(source).lower() for source in sources]
    is_find_output = MODEL_SOURCE in values or set(values) <= {EXAMPLE_SOURCE, ""}
    rows = zip(values, scores, strict=True)
    return [is_find_output and value == EXAMPLE_SOURCE and score == 1 for value, score in rows]


def format_class_name(value: object) -> str:
    """Return a cell's `value` as a class name; empty if it is null or NaN."""
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}"
    return "" if value is None else str(value).strip()


def _is_text_field(name: str, values: Sequence[object]) -> bool:
    """Return whether most of `values` contain letters, and `name` does not rule out a class field."""
    word_count = sum(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)
    return 2 * word_count > len(values) and not re.fullmatch(_NON_CLASS_PATTERN, name.strip().lower())


def _resolve_field_name(fields: Mapping[str, object], requested: str, file: Path) -> str | None:
    spellings = [requested, requested[:10]] if file.suffix.lower() == ".shp" else [requested]
    for normalize in (str, normalize_class_name):
        for name in fields:
            if normalize(name) in map(normalize, spellings):
                return name
    if normalize_class_name(requested) == NO_FIELD:
        return None
    raise InputError(
        f"{file} has no field {requested!r}. Set --label-field to one of {format_quoted_list(fields, 100)}."
    )


def _factorize(values: Sequence[object]) -> list[int]:
    """Return an integer code for each value, in order of first appearance. Blank is 0."""
    codes = {"": 0}
    return [codes.setdefault(normalize_class_name(format_class_name(value)), len(codes)) for value in values]


def _log_inferred_field(field: str, file: Path) -> str:
    log.warning("%s: taking the classes from the field %r. --label-field chooses another.", file.name, field)
    return field


def _create_ambiguity_error(candidates: list[str], fields: Mapping[str, object], file: Path) -> InputError:
    return InputError(
        f"{file}: the class may be in {format_quoted_list(candidates)}. "
        f"Set --label-field to one of its fields "
        f"({format_quoted_list(fields, 100)}), or to '{NO_FIELD}' if all objects are of one class."
    )
