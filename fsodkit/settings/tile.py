"""Settings of `tile`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fsodkit.settings.base import Bands, Settings
from fsodkit.settings.prepare_splits import LabelFormat


class TileGridSettings(Settings):
    """The tile grid, the tile format and the handling of truncated objects."""

    size: int = Field(800, ge=1, le=16_384)
    """A tile's side in pixels. A scene with a shorter side gives shorter tiles."""
    overlap: int = Field(200, ge=0)
    """Pixels shared by neighbouring tiles. An object no larger than this is whole in some tile."""
    format: Literal["tif", "png", "jpg"] = "tif"
    """`tif` keeps every band and value; `png` and `jpg` hold the 8-bit image that a model receives."""
    min_visible: float = Field(0.5, ge=0, le=1)
    """A truncated object with less than this fraction of its area in a tile becomes an ignore region."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap >= self.size:
            raise ValueError(
                f"overlap ({self.overlap}) must be less than size ({self.size}); "
                f"try --overlap {self.size // 4}"
            )
        return self


class TileSettings(TileGridSettings):
    """Settings of `tile`: the tile grid, and how scenes and labels are read."""

    bands: Bands | None = None
    """The bands used as red, green and blue, then any extra bands; one band as grey; or `all`.
    From 1. Unset: from the file's metadata."""
    alpha: Literal["auto", "mask", "data"] = "auto"
    """How to interpret a band tagged alpha. `auto` inspects its values, since near-infrared
    bands often have that tag."""
    scaling: Literal["robust", "percentile"] = "robust"
    """How values beyond 8 bits are stretched. `percentile` includes clouds and undeclared fill values."""
    label_format: LabelFormat | None = None
    """The label format. Unset: detected from the layout."""
    label_field: str | None = None
    """The field of a vector layer that holds the class."""
