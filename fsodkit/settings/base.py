"""The base class of all settings."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt

Bands = tuple[PositiveInt, ...] | Literal["all"]


def _normalize_length(value: Any) -> str:
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*(m|px)?\s*", str(value).lower())
    if not match or not float(match[1]):
        raise ValueError("expected a positive distance in metres or pixels, such as 6m or 10px")
    return f"{float(match[1]):g}{match[2] or 'px'}"


Length = Annotated[str, BeforeValidator(_normalize_length)]
"""A length in metres or pixels, as `6m` or `10px`. A plain number is in pixels."""


def parse_length(length: str) -> tuple[float, bool]:
    """Return the value of a validated `Length`, and whether it is in metres."""
    return float(length.rstrip("pxm")), length.endswith("m")


class Settings(BaseModel):
    """A frozen model that rejects unknown keys. Attribute docstrings are published in docs/settings.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
