"""The published benchmarks, from `presets.toml`."""

import tomllib
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import numpy as np

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import format_quoted_list
from fsodkit.structures.dataset import Dataset, normalize_class_name


@dataclass(frozen=True)
class Preset:
    """A benchmark's classes, class split, image sets and evaluation protocol."""

    name: str
    classes: list[str]
    novel: list[str]
    protocol: str
    unit: str = "scene"
    """The evaluation unit: `scene` or `tile`."""
    train: list[str] | None = None
    """Patterns of the training image sets, as `find_image_set` takes them."""
    test: list[str] | None = None
    """Patterns of the test image sets."""

    def find_unknown_classes(self, classes: tuple[str, ...]) -> list[str]:
        """Return the `classes` that this benchmark lacks, ignoring case and separators."""
        known = set(map(normalize_class_name, self.classes))
        return [name for name in classes if normalize_class_name(name) not in known]

    def apply(self, dataset: Dataset) -> Dataset:
        """Return `dataset` relabelled with this benchmark's classes, in its spelling and order."""
        if unknown := self.find_unknown_classes(dataset.classes):
            compatible = [
                name
                for name, preset in load_presets().items()
                if not preset.find_unknown_classes(dataset.classes)
            ]
            hint = (
                f"These presets fit: {format_quoted_list(compatible)}"
                if compatible
                else "Use --novel instead of --preset"
            )
            raise InputError(
                f"The labels have {format_quoted_list(unknown)}, which preset {self.name} lacks. {hint}."
            )
        keys = list(map(normalize_class_name, self.classes))
        label_map = np.array([keys.index(normalize_class_name(name)) for name in dataset.classes], np.int64)
        instances = replace(dataset.instances, labels=label_map[dataset.instances.labels])
        return replace(dataset, classes=tuple(self.classes), instances=instances)


@cache
def load_presets() -> dict[str, Preset]:
    """Return the presets by name. Each inherits the values of its dataset's table in `presets.toml`."""
    text = files("fsodkit.formats").joinpath("presets.toml").read_text("utf-8")
    presets = {}
    for dataset_values in tomllib.loads(text).values():
        for name, preset_values in dataset_values.pop("presets").items():
            presets[name] = Preset(name, **dataset_values | preset_values)
    return presets


def find_preset(name: str) -> Preset:
    """Return the preset `name`, ignoring case and separators. Raises `InputError` if there is none."""
    for preset in load_presets().values():
        if normalize_class_name(preset.name) == normalize_class_name(name):
            return preset
    raise InputError(f"There is no preset {name!r}. Use one of: {', '.join(load_presets())}.")
