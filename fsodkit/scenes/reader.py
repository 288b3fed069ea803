"""The scene reader: windows of stored values, and the rendered images that models receive."""

from collections.abc import Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from fsodkit.credentials import redact_credentials
from fsodkit.errors import InputError
from fsodkit.scenes.array_raster import ArrayRaster
from fsodkit.scenes.bands import find_alpha_band, match_bands, read_band_layout, select_bands
from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.input_spec import AlphaMode, BandLayout, BandSelection, InputSpec, format_bands
from fsodkit.scenes.opening import open_raster, report_read_errors
from fsodkit.scenes.pixels import MaskedImage, RasterBlock, read_resampled
from fsodkit.scenes.radiometry import (
    MAX_SAMPLE_SIZE_PX,
    PixelSample,
    Radiometry,
    apply_stretch,
    compute_valid_mask,
    fit_stretch,
    is_transparency,
    plan_edges,
    plan_patches,
)
from fsodkit.scenes.tile_metadata import TileMetadata
from fsodkit.structures.boxes import Window

type SceneSource = str | Path | NDArray[Any] | DatasetReader

_MIN_VALID_SAMPLE_FRACTION = 0.02
_ALPHA_SAMPLE_SIZE_PX = 256


class Scene:
    """An open raster. It holds one GDAL handle: give each thread or process its own, from the path.

    Args:
        path: A path or URL; an (H, W, C) or (H, W) array; or an open rasterio dataset, which stays open.
        bands: 1-based band indices, or `all`, that override those of `input_spec`.
        radiometry: A radiometry already fitted to this scene.
        alpha: How a band tagged alpha is interpreted; overrides `input_spec`.
        input_spec: The preprocessing of the model that receives the images.
    """

    def __init__(
        self,
        path: SceneSource,
        bands: BandSelection | None = None,
        radiometry: Radiometry | None = None,
        *,
        alpha: AlphaMode | None = None,
        input_spec: InputSpec | None = None,
    ) -> None:
        self._owns_raster = isinstance(path, str | PathLike)
        self.raster = raster = _open_source(path)
        self.path: str = str(path) if self._owns_raster else redact_credentials(raster.name)
        self.width: int = raster.width
        self.height: int = raster.height
        self.input_spec = (input_spec or InputSpec()).override(bands, alpha)
        self._explicit_radiometry = radiometry
        with report_read_errors(self.path):
            self.dtype: str = raster.dtypes[0]
            self.nodata: tuple[float | None, ...] = raster.nodatavals
            self.tile_metadata = TileMetadata.from_raster(raster)
            self.rendered = bool(self.tile_metadata and self.tile_metadata.rendered)
            flags = set(raster.mask_flag_enums[0])
            self.masked = flags != {MaskFlags.nodata} and not flags & {MaskFlags.all_valid, MaskFlags.alpha}
            self.palette = self._read_palette()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._owns_raster:
            self.raster.close()

    @property
    def is_stored_in_rows(self) -> bool:
        """Whether each block of the file spans its width, as in a striped TIFF, a PNG or a JPEG."""
        return self.raster.block_shapes[0][1] >= self.width

    @cached_property
    def georeference(self) -> Georeference | None:
        """None unless the file gives both a position and its coordinate system."""
        return self.position if self.position and self.position.crs else None

    @cached_property
    def position(self) -> Georeference | None:
        with report_read_errors(self.path):
            return Georeference.from_raster(self.raster)

    @cached_property
    def band_layout(self) -> BandLayout:
        """The band names that the raster states; for a tile, those of its scene."""
        return (self.tile_metadata and self.tile_metadata.band_layout) or read_band_layout(self.raster)

    @cached_property
    def radiometry(self) -> Radiometry:
        """The selected bands and their stretch: explicit, from the tile's metadata, or fitted on demand."""
        if self.dtype.startswith("complex"):
            raise InputError(
                f"{self.path}: complex data ({self.dtype}) has no picture. Convert it to amplitude first: "
                f"`gdal_translate DERIVED_SUBDATASET:LOGAMPLITUDE:{Path(self.path).name} amplitude.tif`."
            )
        if self._explicit_radiometry:
            return self._explicit_radiometry
        spec = self.input_spec
        if spec.bands == "all":
            bands = self._list_all_bands()
            spec.check_channel_count(bands, f"{self.path}: ")
            spec = spec.override(bands)
        return self._get_tile_radiometry(spec) or self.fit_radiometry(spec)

    def fit_radiometry(self, spec: InputSpec) -> Radiometry:
        """Fit the radiometry that `spec` specifies. Reads no pixels of an 8-bit scene without alpha."""
        with report_read_errors(self.path):
            bands = select_bands(self.path, self.raster, self.band_layout, spec)
            alpha = find_alpha_band(self.raster)
            if alpha and alpha in bands and spec.band_layouts and spec.alpha == "auto":
                self._validate_data_band(alpha, bands)
            if alpha in bands or spec.alpha == "data":
                alpha = None
            needs_stretch = self.dtype != "uint8" and self.palette is None
            if not needs_stretch and not alpha:
                return Radiometry(bands=bands)
            is_robust = spec.scaling == "robust"
            block = self._read_sample(bands, alpha, from_overview=is_robust and not needs_stretch)
            values = np.stack([block.get_band(band) for band in bands])
            if alpha and spec.alpha == "auto" and not is_transparency(block.get_band(alpha), values):
                alpha = None
            selection = Radiometry(bands=bands, alpha=alpha)
            if not needs_stretch:
                return selection
            valid = np.stack(
                [compute_valid_mask(block.get_band(band), self.nodata[band - 1]) for band in bands]
            )
            valid &= self.compute_valid_mask(block, alpha, bands[:3])
            edges = self._read_edges(bands) if is_robust else ()
            return fit_stretch(selection, PixelSample(values, valid, edges), spec.scaling)

    def picture(
        self, window: Sequence[int] | NDArray[Any], size: tuple[int, int] | None = None
    ) -> MaskedImage:
        """Return the (H, W, 3) display channels of `read_pixels`, and its (H, W) validity mask."""
        pixels, valid = self.read_pixels(window, size)
        return pixels[..., :3], valid

    def read_pixels(
        self, window: Sequence[int] | NDArray[Any], size: tuple[int, int] | None = None
    ) -> MaskedImage:
        """Return the model's input for a window: (H, W, C) uint8 pixels and an (H, W) validity mask.

        The three display channels come first, then any extra bands.

        Args:
            window: `x0, y0, x1, y1` in scene pixels.
            size: The output width and height in pixels. A reduced read uses the file's overviews.
        """
        x0, y0, x1, y1 = map(int, window)
        bounds = (x0, y0, x1, y1)
        if size is None or tuple(size) == (x1 - x0, y1 - y0):
            return self.render(
                self.read(
                    bounds, _list_required_bands(self.render_radiometry.bands, self.render_radiometry.alpha)
                )
            )
        size = (int(size[0]), int(size[1]))
        factor = self._select_overview_factor(min((x1 - x0) / size[0], (y1 - y0) / size[1]))
        if factor == 1:
            return read_resampled(self.read_pixels, bounds, size)
        overview_size = (round((x1 - x0) / factor), round((y1 - y0) / factor))
        return read_resampled(
            partial(self._read_overview, bounds, overview_size), (0, 0, *overview_size), size
        )

    def read(
        self, window: Sequence[float], bands: Sequence[int] | None = None, **options: Any
    ) -> RasterBlock:
        """Stored values of the window `x0, y0, x1, y1`; `options` go to rasterio's `read`."""
        x0, y0, x1, y1 = window
        if not (0 <= x0 < x1 <= self.width and 0 <= y0 < y1 <= self.height):
            raise ValueError(f"window {window} is not within {self.width} × {self.height} px")
        indexes = tuple(bands or self.raster.indexes)
        span = ((y0, y1), (x0, x1))
        with report_read_errors(self.path):
            values = self.raster.read(indexes, window=span, **options)
            mask = (
                self.raster.read_masks(1, out_shape=values.shape[1:], window=span) > 0
                if self.masked
                else None
            )
        return RasterBlock(values, indexes, mask)

    def compute_valid_mask(
        self, block: RasterBlock, alpha: int | None, bands: Sequence[int], fill_values: tuple[float, ...] = ()
    ) -> NDArray[np.bool_]:
        """Return the (H, W) mask of pixels that are not masked and have data in any of `bands`."""
        valid = compute_valid_mask(block.get_band(bands[0]), self.nodata[bands[0] - 1], fill_values)
        for band in bands[1:]:
            if not valid.all():
                valid |= compute_valid_mask(block.get_band(band), self.nodata[band - 1], fill_values)
        if block.mask is not None:
            valid &= block.mask
        if alpha:
            valid &= block.get_band(alpha) > 0
        if self.palette is not None:
            valid &= self.palette[:, 3].take(block.values[0], mode="clip") > 0
        return valid

    def render(self, block: RasterBlock) -> MaskedImage:
        """Render `block` as an image. Once `radiometry` is fitted, any thread may call it."""
        radiometry = self.render_radiometry
        valid = self.compute_valid_mask(block, radiometry.alpha, radiometry.bands[:3], radiometry.fill_values)
        planes = [block.get_band(band) for band in radiometry.bands]
        if self.palette is not None:
            planes = [self.palette[:, i].take(planes[0], mode="clip") for i in range(3)]
        elif radiometry.stretch:
            planes = [
                apply_stretch(plane, *ends, radiometry.gamma)
                for plane, ends in zip(planes, radiometry.stretch, strict=True)
            ]
        pixels = np.stack(planes * 3 if len(planes) == 1 else planes, axis=-1)
        # Plain 8-bit nodata keeps its colour: in many files 255 also marks real, saturated pixels.
        blanks_invalid = radiometry.stretch or radiometry.alpha or self.masked or self.palette is not None
        if blanks_invalid and not self.rendered and not valid.all():
            pixels *= valid[..., None]
        return pixels, valid

    @property
    def render_radiometry(self) -> Radiometry:
        """What `render` applies to this file: `radiometry`, unless the file is already rendered."""
        radiometry = self.radiometry
        if self.tile_metadata and self.tile_metadata.rendered:
            return Radiometry(bands=(1, 2, 3), alpha=4 if self.tile_metadata.count == 4 else None)
        return radiometry

    def _list_all_bands(self) -> tuple[int, ...]:
        """Return the default display bands, then every other band but a transparency mask."""
        spec = self.input_spec.model_copy(update={"bands": None, "channel_count": None})
        default = self._get_tile_radiometry(spec) or self.fit_radiometry(spec)
        excluded = (*default.bands, default.alpha)
        others = tuple(band for band in range(1, len(self.band_layout.names) + 1) if band not in excluded)
        if not others or self.palette is not None:
            return default.bands
        return (default.bands * 3 if len(default.bands) == 1 else default.bands) + others

    def _get_tile_radiometry(self, spec: InputSpec) -> Radiometry | None:
        """Return the radiometry that a tile stores for its scene; None if one must be fitted."""
        metadata = self.tile_metadata
        if metadata is None:
            return None
        stored = metadata.fsodkit_radiometry
        if spec.scaling == "percentile" and metadata.percentile_radiometry:
            if metadata.rendered:
                raise InputError(
                    f"{self.path}: this tile was rendered with scaling=robust, and the model requires "
                    "scaling=percentile. Run `fsodkit tile` again with --format tif or with "
                    "--set scaling=percentile, or use the scene itself."
                )
            stored = metadata.percentile_radiometry
        has_source_layout = metadata.band_layout or not metadata.rendered
        bands = (
            match_bands(self.path, self.band_layout, spec) if spec.bands and has_source_layout else spec.bands
        )
        if spec.channel_count == 3 or bands == stored.bands[:3]:
            stored = stored.drop_extra_bands()
        if bands in (None, stored.bands):
            return stored
        if metadata.rendered or stored.stretch:
            raise InputError(
                f"{self.path}: this tile was cut to show bands {format_bands(stored.bands)}. "
                "For others, run `fsodkit tile` again with --bands, or use the scene itself."
            )
        return None

    def _validate_data_band(self, alpha: int, bands: tuple[int, ...]) -> None:
        """Raise `InputError` if band `alpha`, where the training scenes had data, is a binary mask."""
        block = self._read_sample(bands, alpha, from_overview=True)
        is_opaque = block.get_band(alpha) == 255
        is_binary = (is_opaque | (block.get_band(alpha) == 0)).all()
        if is_binary and (block.values[:, is_opaque] < 255).any():
            raise InputError(
                f"{self.path}: band {alpha} is a transparency mask, and the model was trained on data in "
                f"bands {format_bands(bands)}. Select the bands with --bands."
            )

    def _read_sample(self, bands: tuple[int, ...], alpha: int | None, *, from_overview: bool) -> RasterBlock:
        """Return patches spread over the scene, with values of shape (bands, patches, H, W)."""
        indexes = _list_required_bands(bands, alpha)
        if from_overview and self.raster.overviews(1):
            return self._read_decimated(indexes, _ALPHA_SAMPLE_SIZE_PX)
        sample = _stack_blocks([self.read(patch, indexes) for patch in plan_patches(self.width, self.height)])
        has_data = self.compute_valid_mask(sample, None, bands) & sample.values.any(axis=0)
        if has_data.size == self.width * self.height or has_data.mean() >= _MIN_VALID_SAMPLE_FRACTION:
            return sample
        # The scene is nearly all nodata, so the patches may have missed the data.
        return self._read_decimated(indexes, MAX_SAMPLE_SIZE_PX)

    def _read_decimated(self, bands: Sequence[int], max_size_px: int) -> RasterBlock:
        shape = (min(self.height, max_size_px), min(self.width, max_size_px))
        return _stack_blocks([self.read((0, 0, self.width, self.height), bands, out_shape=shape)])

    def _read_edges(self, bands: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
        return tuple(
            np.hstack([self.read(window, bands).values.reshape(len(bands), -1) for window in edge])
            for edge in plan_edges(self.width, self.height)
        )

    def _select_overview_factor(self, reduction: float) -> int:
        """Return the largest overview decimation factor up to `reduction`; 1 for full resolution."""
        # Overviews have undeclared fill values averaged into the data.
        if self.input_spec.scaling == "percentile" or self.render_radiometry.fill_values:
            return 1
        with report_read_errors(self.path):
            factors: list[int] = self.raster.overviews(self.render_radiometry.bands[0])
        return max((factor for factor in factors if factor <= reduction * 1.01), default=1)

    def _read_overview(self, bounds: Window, overview_size: tuple[int, int], window: Window) -> MaskedImage:
        """Return `window` of the image that the scene's `bounds` give at `overview_size` (width, height).

        The read is by nearest neighbour, since GDAL's other methods use any band tagged alpha as a mask.
        """
        origin = np.tile(bounds[:2], 2)
        extent = np.tile(bounds[2:], 2) - origin
        source_window = origin + np.array(window) * extent / np.tile(overview_size, 2)
        width = window[2] - window[0]
        height = window[3] - window[1]
        tagged_alpha = find_alpha_band(self.raster)
        indexes = _list_required_bands(self.render_radiometry.bands, tagged_alpha)
        block = self.read(source_window.tolist(), indexes, out_shape=(height, width))
        # GDAL also used that mask to build the overview, which is blank where a data band tagged alpha is 0.
        if tagged_alpha and not self.render_radiometry.alpha and not block.values.any(axis=0).all():
            return read_resampled(
                self.read_pixels, tuple(source_window.round().astype(int).tolist()), (width, height)
            )
        return self.render(block)

    def _read_palette(self) -> NDArray[np.uint8] | None:
        """(N, 4) colours with their opacity."""
        if self.raster.colorinterp[0] != ColorInterp.palette or self.dtype not in ("uint8", "uint16"):
            return None
        try:
            return np.array(list(self.raster.colormap(1).values()), np.uint8)
        except ValueError:  # tagged as a palette, with no table
            return None


def _open_source(source: SceneSource) -> DatasetReader:
    if isinstance(source, str | PathLike):
        return open_raster(str(source))
    if isinstance(source, np.ndarray):
        return ArrayRaster(source)
    if not hasattr(source, "read_masks"):
        raise InputError(
            f"Invalid scene of type {type(source).__name__}: expected a path, a NumPy array or an open "
            "rasterio dataset."
        )
    if source.closed:
        raise InputError(f"{source.name}: the dataset is closed. Pass an open dataset, or its path.")
    return source


def _list_required_bands(bands: tuple[int, ...], alpha: int | None) -> list[int]:
    return sorted({*bands, alpha or bands[0]})


def _stack_blocks(blocks: list[RasterBlock]) -> RasterBlock:
    masks = [block.mask for block in blocks if block.mask is not None]
    values = np.stack([block.values for block in blocks], axis=1)
    return RasterBlock(values, blocks[0].bands, np.stack(masks) if masks else None)
