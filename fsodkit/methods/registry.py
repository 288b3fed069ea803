"""Finding the class behind `finetune --method NAME`: one of fsodkit's, or a plug-in's entry point."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
lazy from importlib.metadata import entry_points

from fsodkit.errors import InputError
from fsodkit.settings.finetune import METHODS, FinetuneSettings
lazy from fsodkit.methods.base import FinetuneMethod
lazy from fsodkit.methods.st_fsod import StFsod

ENTRY_POINT_GROUP = "fsodkit.methods"


def load_plugin(name: str) -> type[FinetuneMethod]:
    """Return the class that an installed package registers as the method `name`. It imports torch."""
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise InputError(
            f"There is no method {name!r}. Choose from {', '.join([*METHODS, *sorted(plugins.names)])}, "
            "or install the package that provides it."
        )
    method_class = plugins[name].load()
    if not (isinstance(method_class, type) and issubclass(method_class, FinetuneMethod)):
        raise InputError(
            f"The entry point {name} = {plugins[name].value} is not a subclass of "
            f"fsodkit.methods.base.FinetuneMethod."
        )
    return method_class


def get_settings_class(values: Mapping[str, Any]) -> type[FinetuneSettings]:
    """Return the class that validates the `finetune` settings `values`, by the method that they name."""
    name = values.get("method")
    return (
        load_plugin(name).settings_class
        if isinstance(name, str) and name not in METHODS
        else FinetuneSettings
    )


def get_method_class(settings: FinetuneSettings) -> type[FinetuneMethod]:
    """Return the class that runs `settings`.
    A built-in method takes any other's parts through its settings."""
    if settings.method not in METHODS:
        return load_plugin(settings.method)
    return StFsod if settings.st_rpn or settings.st_bbh else FinetuneMethod


def list_source_files(name: str) -> list[Path]:
    """Return the Python files of the package behind the method `name`, so that editing it ends reuse."""
    if name in METHODS:
        return []
    package = sys.modules[load_plugin(name).__module__.partition(".")[0]]
    if not hasattr(package, "__path__"):
        return [Path(str(package.__file__))]
    return sorted(file for directory in package.__path__ for file in Path(directory).rglob("*.py"))
