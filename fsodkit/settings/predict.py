"""Settings of `predict`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fsodkit.settings.base import Bands, Settings
from fsodkit.settings.geometry import GeometrySettings

DEFAULT_WINDOW_PX = 1280


class ScanSettings(Settings):
    """Settings of sliding-window inference."""

    window: int | None = Field(None, ge=128, le=8192)
    """The maximum side of an inference window, in model pixels. Lower it to use less memory.
    Unset: 1280, or up to 2048 for the default backbone where the overlap is large."""
    overlap: int | None = Field(None, ge=32)
    """The overlap of adjacent windows, in model pixels. Unset: enough for the model's largest objects."""
    miss_tolerance: float = Field(0.02, ge=0, le=1)
    """On a CPU, the search of a large scene stops when the rest would add at most this fraction to its
    confident detections. 0, or a `window` or `overlap`, searches everything."""
    scale: float | None = Field(None, ge=1 / 64, le=16)
    """The scenes' pixel size divided by that of the training imagery. Unset: from their georeference."""
    bands: Bands | None = None
    """The bands used as red, green and blue, then any extra bands; one band as grey; or `all`.
    Unset: as in training."""
    alpha: Literal["auto", "mask", "data"] | None = None
    """How to interpret a band tagged alpha, as in `tile`. Unset: as in training."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it natively, and else, on x86, int8 in a ConvNeXt backbone."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        window = self.window or DEFAULT_WINDOW_PX
        if self.overlap and self.overlap > window // 2:
            raise ValueError(f"overlap {self.overlap} is more than half of window {window}")
        return self


class PredictSettings(GeometrySettings, ScanSettings):
    """Settings of `predict`: the inference settings, and the output's shape and score threshold."""

    min_score: float | None = Field(None, ge=0, le=1)
    """The minimum score written to the output file. Unset: the model's own threshold."""

    @property
    def scan(self) -> ScanSettings:
        """The inference settings alone."""
        return ScanSettings(**self.model_dump(include=set(ScanSettings.model_fields)))
