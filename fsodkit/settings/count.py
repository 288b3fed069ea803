"""Settings of `count`."""

from typing import Literal

from pydantic import Field

from fsodkit.settings.base import Settings

MAX_PLOTS = 1000


class CountSettings(Settings):
    """Settings of `count`: what is counted, and how plots are drawn and read."""

    min_score: float | None = Field(None, ge=0, le=1)
    """The minimum score counted. Unset: that of `--plots`, else the model's for an artifact, 0 for a file."""
    sample: int | None = Field(None, ge=2, le=MAX_PLOTS)
    """How many plots to draw for checking."""
    seed: int | None = Field(None, ge=0, lt=2**31)
    """The seed of the draw. Unset: that of `--plots`, else 0."""
    plot_detections: int = Field(24, ge=1, le=1000)
    """The maximum number of detections in a plot."""
    checked: Literal["auto", "marked", "all"] = "auto"
    """Which plots `--truth` covers. `auto`: those whose field `checked` is set, or all if none is."""
    zone_field: str | None = None
    """The field of `--zones` that holds a zone's name. Unset: found by name."""
    label_field: str | None = None
    """The field that holds the class, in a file of detections and in `--truth`. Unset: found by name."""
