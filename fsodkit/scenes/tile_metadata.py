"""A scene's radiometry and band layout, stored in the metadata of each of its tiles."""

from typing import Self

from pydantic import BaseModel, ValidationError
from rasterio.io import DatasetReader

from fsodkit.scenes.input_spec import BandLayout, Scaling
from fsodkit.scenes.radiometry import Radiometry

METADATA_TAG = "COMMENT"
"""The one item that GeoTIFF, PNG and JPEG can all hold inside the file."""


class TileMetadata(BaseModel):
    """Makes a tile render exactly as its window of the scene does."""

    fsodkit_radiometry: Radiometry
    rendered: bool
    """The file holds the rendered image, as a PNG or JPEG tile does, not the scene's values."""
    dtype: str
    count: int
    scaling: Scaling = "percentile"
    """The method by which `fsodkit_radiometry` was fitted."""
    percentile_radiometry: Radiometry | None = None
    """The scene's radiometry for models with `percentile` scaling, if it differs."""
    band_layout: BandLayout | None = None
    """The scene's band layout, which a rendered tile no longer has."""

    @classmethod
    def from_raster(cls, raster: DatasetReader) -> Self | None:
        """The raster's tile metadata, unless another program has since changed its type or bands."""
        try:  # a JPEG's comment is a creation option, and rasterio writes those in capitals
            metadata = cls.model_validate_json((raster.get_tag_item(METADATA_TAG) or "").lower())
        except ValidationError:
            return None
        return metadata if (metadata.dtype, metadata.count) == (raster.dtypes[0], raster.count) else None
