"""Settings from a TOML file, `--set KEY=VALUE` and flags, each overriding the one before."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fsodkit.errors import InputError

type SettingsClass[S] = type[S] | Callable[[Mapping[str, Any]], type[S]]
"""A settings class, or a function that chooses one from the values to validate."""

MAX_TOML_BYTES = 1 << 20
_HINTS = {
    "tuple_type": 'Input should be a list, like [1, 2] or ["a", "b"]',
    "string_type": 'Input should be text, in quotes like "7"',
    "model_type": "Input should be a table, whose keys are set like table.key=value",
}


def load_settings[S: BaseModel](
    cls: SettingsClass[S], *, config: Path | None = None, sets: Sequence[str] | None = (), **flags: Any
) -> S:
    """Return validated settings from a file, overrides and flags, in increasing precedence.

    Args:
        cls: The settings class, or a function that selects it from the merged values.
        config: A TOML file.
        sets: `KEY=VALUE` overrides, as passed to `--set`.
        **flags: Values by setting name. None means unset, and a mapping sets keys of a nested table.
    """
    values = merge_tables(
        read_toml(config) if config else {}, parse_overrides(sets or ()), _drop_unset(flags)
    )
    return validate_settings(cls, values, f"{config} and the command line" if config else "the command line")


def read_toml(path: Path) -> dict[str, Any]:
    """Return the parsed TOML file at `path`. Raises `InputError` if it is invalid or exceeds 1 MiB."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is over the 1 MiB limit for settings. Check that it is the right file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Write lines like name = "text".') from None


def parse_overrides(sets: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings into nested tables: `a.b=1` becomes `{"a": {"b": 1}}`.

    A value that is not valid TOML is kept as a string.
    """
    tables = []
    for item in sets:
        key, separator, text = (part.strip() for part in item.partition("="))
        if not separator or not all(key.split(".")):
            raise InputError(f"--set {item!r} is not KEY=VALUE. Write it like --set steps=200.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError, RecursionError:
            value = text
        tables.append(_expand_dotted_key(key, value))
    return merge_tables(*tables)


def merge_tables(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `tables` recursively. Later values take precedence, and lists are replaced whole."""
    result: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merge_tables(result[key], value) if both_tables else value
    return result


def validate_settings[S: BaseModel](selector: SettingsClass[S], values: Mapping[str, Any], source: str) -> S:
    """Return `values` as an instance of the class that `selector` is or selects.

    Raises:
        InputError: Lists every invalid value, and names `source` as their origin.
    """
    cls: type[S] = selector if isinstance(selector, type) else selector(values)
    try:
        return cls.model_validate(_coerce_values(cls, values))
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(cls, details) for details in error.errors())
        raise InputError(f"Invalid settings in {source}: {' '.join(messages)}") from None


def _coerce_values(cls: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert strings to booleans and None before the model's validators run, to which "off" is truthy."""
    result = dict(values)
    for name in values.keys() & cls.model_fields.keys():
        field = cls.model_fields[name]
        value = values[name]
        # To `label_field`, "none" is a value: the labels have no class field.
        null_strings = ("null",) if name == "label_field" else ("none", "None", "null")
        if isinstance(value, str) and field.annotation is bool:
            with suppress(ValidationError):
                result[name] = TypeAdapter(bool).validate_python(value)
        elif value in null_strings and type(None) in get_args(field.annotation):
            result[name] = None  # TOML has no null.
        elif isinstance(value, Mapping) and (table := _get_table_class(field)):
            # Changing one key of a table keeps this stage's defaults for the other keys.
            default = field.get_default(call_default_factory=True)
            stage_defaults = default.model_dump(exclude_unset=True) if isinstance(default, BaseModel) else {}
            result[name] = merge_tables(stage_defaults, _coerce_values(table, value))
    return result


def _get_table_class(field: FieldInfo) -> type[BaseModel] | None:
    annotation: Any = field.annotation
    types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return next((option for option in types if hasattr(option, "model_fields")), None)


def _drop_unset(flags: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        key: _drop_unset(value) if isinstance(value, Mapping) else value for key, value in flags.items()
    }
    return {key: value for key, value in values.items() if value not in (None, {})}


def _expand_dotted_key(dotted_key: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted_key.partition(".")
    return {key: _expand_dotted_key(rest, value) if rest else value}


def _format_error(cls: type[BaseModel], details: ErrorDetails) -> str:
    name = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        names = list(_list_setting_names(cls))
        nested_matches = [candidate for candidate in names if candidate.endswith(f".{name}")]
        if suggestions := nested_matches or difflib.get_close_matches(name, names, n=1):
            hint = f"Did you mean {' or '.join(suggestions)}?"
        else:
            hint = f"The settings are: {', '.join(names)}."
        return f"There is no setting {name!r}. {hint}"
    if details["type"] == "missing":
        return f"{name} is required."
    # pydantic's names for a union's members
    name = re.sub(r"\.(constrained-\w+|(literal|tuple)\[.*)$", "", name)
    cause = _HINTS.get(details["type"]) or details["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{name} = {details['input']!r}: {cause}." if name else f"{cause}."


def _list_setting_names(cls: type[BaseModel]) -> Iterator[str]:
    for name, field in cls.model_fields.items():
        if table := _get_table_class(field):
            yield from (f"{name}.{inner}" for inner in _list_setting_names(table))
        else:
            yield name
