"""The preprocessing that a model was trained with. Imports neither rasterio nor torch."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from fsodkit.errors import InputError

AlphaMode = Literal["auto", "mask", "data"]
Scaling = Literal["robust", "percentile"]
BandSelection = tuple[int, ...] | Literal["all"]


def count_channels(bands: Sequence[int] | None) -> int:
    """Return the channel count of the image that the band indices `bands` give. One band gives three."""
    return max(3, len(bands or ()))


def format_bands(bands: Sequence[int]) -> str:
    """Return `bands` as the value of --bands."""
    return ",".join(map(str, bands))


class BandLayout(BaseModel):
    """What a raster states about its bands."""

    model_config = ConfigDict(frozen=True)

    names: tuple[str | None, ...]
    """The normalised name of each band, such as `red` or `nir`; None where the raster states none."""
    is_default_rgb: bool = False
    """Whether `red`, `green` and `blue` are only the tags that writers give to any three 8-bit bands."""


class InputSpec(BaseModel):
    """How a raster is converted to a model's 8-bit input."""

    model_config = ConfigDict(frozen=True)

    bands: BandSelection | None = None
    """The 1-based indices of the three display bands and any extra bands, or of one band. None selects red,
    green and blue by name. `all` adds every other data band to those."""
    channel_count: int | None = None
    """The number of channels that the model takes; None if there is no model."""
    band_layouts: tuple[BandLayout, ...] = ()
    """The layouts of the training scenes, most frequent first. They give `bands` their meaning, by which
    other layouts are matched. If empty, `bands` applies to every raster as it is."""
    alpha: AlphaMode = "auto"
    """How a band tagged alpha is interpreted. `auto` decides from its values."""
    scaling: Scaling = "robust"
    """`robust` excludes fill values and clouds from the stretch, and preserves 8-bit values in any type.
    `percentile` does neither, matches only exact band names and never reads overviews."""

    def override(self, bands: BandSelection | None = None, alpha: AlphaMode | None = None) -> Self:
        """Return a copy with the explicit `bands` and `alpha`; None keeps the present value.

        For a model with extra bands, `all` selects those of its training, in their order.

        Raises:
            InputError: `bands` gives another number of channels than `channel_count`.
        """
        spec = self
        if bands == "all":
            if self.channel_count in (None, 3):
                spec = spec.model_copy(update={"bands": bands, "band_layouts": ()})
        elif bands:
            self.check_channel_count(bands)
            spec = spec.model_copy(update={"bands": tuple(bands), "band_layouts": ()})
        if alpha:
            spec = spec.model_copy(update={"alpha": alpha})
        return spec

    def check_channel_count(self, bands: Sequence[int], prefix: str = "") -> None:
        """Raise `InputError`, with `prefix`, unless the band indices `bands` fit `channel_count`."""
        if self.channel_count not in (None, count_channels(bands)):
            raise InputError(
                f"{prefix}--bands selects {format_bands(bands)}, and the model takes {self.channel_count} "
                f"bands. Give --bands {self.channel_count} indices, omit it, or train with these bands."
            )
