"""The reference page of the settings: `python -m fsodkit.settings.reference > docs/settings.md`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from fsodkit.settings.base_train import BaseTrainSettings
from fsodkit.settings.count import CountSettings
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.evaluate import EvaluateSettings
from fsodkit.settings.export import ExportSettings
from fsodkit.settings.find import FindSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.predict import PredictSettings
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.settings.tile import TileSettings
from fsodkit.settings.training import TrainingSettings
from fsodkit.settings.ttl import TtlSettings

_INTRODUCTION = """# Settings

Change a setting with its flag (see `--help`), with `--set KEY=VALUE`, in a `--config FILE.toml`,
or in a [pipeline](pipelines.md). Flags override `--set`, which overrides the file.
A dotted key sets a nested value, as in `--set detector.channels=256`.
This page is written by `python -m fsodkit.settings.reference`.
"""
_SECTIONS: dict[str, type[BaseModel]] = {
    "prepare-splits": PrepareSplitsSettings,
    "tile": TileSettings,
    "All training stages": TrainingSettings,
    "base-train": BaseTrainSettings,
    "detector": DetectorSettings,
    "finetune": FinetuneSettings,
    "ttl": TtlSettings,
    "find": FindSettings,
    "predict": PredictSettings,
    "evaluate": EvaluateSettings,
    "count": CountSettings,
    "export": ExportSettings,
}


def _format_rows(settings: type[BaseModel]) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        if TrainingSettings in settings.__bases__ and name not in settings.__annotations__:
            continue
        value = field.get_default(call_default_factory=True)
        if field.is_required():
            default = "required"
        elif isinstance(value, BaseModel):
            default = "a table"
        else:
            default = "" if value is None else f"`{json.dumps(value)}`"
        description = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            description += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
        yield f"| `{name}` | {default} | {description} |\n"


def render_reference() -> str:
    """Return the Markdown text of docs/settings.md."""
    tables = (
        f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(_format_rows(settings))}"
        for title, settings in _SECTIONS.items()
    )
    return _INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(render_reference(), end="")
