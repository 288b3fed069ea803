"""A NumPy array behind the part of rasterio's dataset interface that `Scene` uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.transform import Affine

from fsodkit.errors import InputError

type Span = tuple[tuple[int, int], tuple[int, int]]

_RGBA = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha)
_MAX_USUAL_BAND_COUNT = 16


class ArrayRaster:
    """An (H, W, C) or (H, W) array, tagged as rasterio tags a new GeoTIFF. Only windows are copied.

    A pixel of a masked array is invalid if all its bands are masked.
    """

    name = "<array>"
    transform = Affine.identity()
    gcps = ((), None)
    rpcs = None

    def __init__(self, array: NDArray[Any]) -> None:
        _validate_array(array)
        self._array = array if array.ndim == 3 else array[..., None]
        self.height, self.width, self.count = self._array.shape
        self.indexes = tuple(range(1, self.count + 1))
        dtype = {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
        self.dtypes = (dtype,) * self.count
        self.nodatavals = self.descriptions = (None,) * self.count
        self.block_shapes = [(1, 1)] * self.count
        is_rgb = dtype == "uint8" and self.count in (3, 4)
        self.colorinterp = _RGBA[: self.count] if is_rgb else (ColorInterp.undefined,) * self.count
        flag = MaskFlags.all_valid if np.ma.getmask(array) is np.ma.nomask else MaskFlags.per_dataset
        self.mask_flag_enums = ([flag],) * self.count

    def get_tag_item(self, name: str) -> None:
        """Return None: an array has no metadata."""

    def overviews(self, band: int) -> list[int]:
        """Return no decimation factor: an array has no overviews."""
        return []

    def read(
        self, indexes: Sequence[int], window: Span, out_shape: tuple[int, int] | None = None
    ) -> NDArray[Any]:
        """Return the (len(indexes), H, W) values of `window`, which is a row range and a column range."""
        pixels = np.ma.getdata(self._crop(window, out_shape))
        values = np.stack([pixels[..., index - 1] for index in indexes], dtype=self.dtypes[0])
        return values * np.uint8(255) if pixels.dtype == bool else values

    def read_masks(self, band: int, window: Span, out_shape: tuple[int, int]) -> NDArray[Any]:
        """Return the (H, W) validity mask of `window`."""
        return ~np.ma.getmaskarray(self._crop(window, out_shape)).all(axis=-1)

    def _crop(self, window: Span, out_shape: tuple[int, int] | None) -> NDArray[Any]:
        """Return the (H, W, C) window, resampled to `out_shape` by nearest neighbour as in GDAL."""
        pixels = self._array[slice(*window[0]), slice(*window[1])]
        if out_shape is None or out_shape == pixels.shape[:2]:
            return pixels
        rows, columns = (
            ((np.arange(count) + 0.5) * length / count).astype(int)
            for count, length in zip(out_shape, pixels.shape[:2], strict=True)
        )
        return pixels[rows[:, None], columns]


def _validate_array(array: NDArray[Any]) -> None:
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"Invalid array shape {array.shape}: expected a non-empty (H, W, C) or (H, W).")
    if array.dtype.kind not in "biuf":
        raise InputError(f"Invalid array dtype {array.dtype}: expected booleans, integers or floats.")
    if array.ndim == 3 and array.shape[0] <= _MAX_USUAL_BAND_COUNT < array.shape[2]:
        raise InputError(
            f"Invalid array shape {array.shape}: expected (H, W, C), and this looks like (C, H, W). "
            "Pass array.transpose(1, 2, 0)."
        )
