"""Options shared by the training commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fsodkit.cli.options import DEVICE

StepsOption = Annotated[
    int | None, Option("--steps", help="Optimiser steps. Default: derived from the data and device.")
]
TrainingDeviceOption = Annotated[str | None, DEVICE]
DetectorOption = Annotated[
    str | None, Option("--detector", metavar="NAME", help="light, r50-fpn, r101-fpn or r101-c4.")
]
BackboneOption = Annotated[
    str | None,
    Option("--backbone", metavar="NAME_OR_FILE", help="A timm model, or a weights file named after one."),
]

_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_GENERIC_STEMS = ("model", "pytorch_model", "weights")


def parse_backbone(text: str | None) -> tuple[str | None, Path | None]:
    """Return the timm model name and the weights file in the `--backbone` value `text`.

    A generic file name such as `model.safetensors` gives no model name, so the detector keeps its default.
    """
    if text is None or not (text.lower().endswith(_WEIGHT_SUFFIXES) or Path(text).is_file()):
        return text, None
    path = Path(text)
    name = None if path.stem in _GENERIC_STEMS else path.stem
    return name, path
