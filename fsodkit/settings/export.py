"""Settings of `export`."""

from typing import Literal

from pydantic import PositiveInt

from fsodkit.settings.base import Settings


class ExportSettings(Settings):
    """What an exported file contains."""

    include_imagery: bool = False
    """For `.zip`: include the shots' crops, which `ttl` needs, and the training scenes' thumbnails."""
    tile_size: PositiveInt | None = None
    """For `.onnx`: the side of the input, in pixels of the training imagery. Unset: 1024 model pixels."""
    geometry: Literal["box", "oriented"] | None = None
    """For `.onnx`: `box` or `oriented`. Unset: `oriented` if the model has learned oriented boxes."""
