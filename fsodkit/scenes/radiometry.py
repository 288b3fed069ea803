"""From a scene's stored values to the 8-bit picture that a model sees."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fsodkit.scenes.input_spec import Scaling
from fsodkit.structures.boxes import Window

_FLOAT_FILL = 1e30  # beyond this a float is a fill value, declared or not


class Radiometry(BaseModel):
    """How one scene becomes a picture. Fitted once, and shared by all its windows and tiles."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bands: tuple[int, ...]
    """The bands shown as red, green and blue, then any extra bands; or one shown as grey. From 1."""
    stretch: tuple[tuple[float, float], ...] | None = None
    """For each of `bands`, the values shown as 0 and as 255. None leaves 8-bit values as they are."""
    gamma: float = 1.0
    """The power applied after the stretch; under 1 it lifts the shadows."""
    alpha: int | None = None
    """The band that really is transparency."""
    fill_values: tuple[float, ...] = Field((), exclude_if=lambda values: not values)
    """Nodata values that the file does not declare."""

    def drop_extra_bands(self) -> Self:
        """Return the radiometry of the display bands alone."""
        stretch = self.stretch and self.stretch[:3]
        return self.model_copy(update={"bands": self.bands[:3], "stretch": stretch})


def compute_valid_mask(
    band: NDArray[Any], nodata: float | None, fill_values: tuple[float, ...] = ()
) -> NDArray[np.bool_]:
    """Return where `band` holds a measurement: not `nodata`, in `fill_values`, NaN or beyond ±1e30."""
    is_float = band.dtype.kind in "fc"
    valid = np.abs(band) < _FLOAT_FILL if is_float else np.ones(band.shape, bool)
    for value in fill_values if nodata is None else (nodata, *fill_values):
        if is_float and abs(value) < _FLOAT_FILL:
            valid &= band != value
        elif not is_float and float(value).is_integer():
            valid &= band != int(value)
    return valid


def apply_stretch(band: NDArray[Any], low: float, high: float, gamma: float) -> NDArray[np.uint8]:
    """One band as 8 bits, with `low` as 0 and `high` as 255."""
    if band.dtype.kind in "iu" and band.dtype.itemsize == 2:
        return _table(band.dtype.str, low, high, gamma).take(band.view(np.uint16))
    return _curve(band, low, high, gamma)


@lru_cache(maxsize=64)
def _table(dtype: str, low: float, high: float, gamma: float) -> NDArray[np.uint8]:
    return _curve(np.arange(1 << 16, dtype=np.uint16).view(dtype), low, high, gamma)


def _curve(band: NDArray[Any], low: float, high: float, gamma: float) -> NDArray[np.uint8]:
    values = band.astype(np.result_type(band, np.float32))
    np.fmin(np.fmax(values, low, out=values), high, out=values)  # unlike clip, this sends NaN to `low`
    return (np.minimum((values - low) / (high - low), 1) ** gamma * 255 + 0.5).astype(np.uint8)


MAX_SAMPLE_SIZE_PX = 1024

_PATCH_SIZE_PX = 64
_PATCH_COUNT = 12


def plan_patches(width: int, height: int) -> list[Window]:
    """Return windows of equal size: the whole of a small scene, else an even grid of patches."""
    if width * height <= MAX_SAMPLE_SIZE_PX**2:
        return [(0, 0, width, height)]
    return [(x0, y0, x1, y1) for y0, y1 in _plan_spans(height) for x0, x1 in _plan_spans(width)]


def plan_edges(width: int, height: int) -> list[list[Window]]:
    """Return one-pixel-wide windows along each of the four edges, from corner to corner."""
    columns = [(0, 1), *_plan_spans(width), (width - 1, width)]
    rows = [(0, 1), *_plan_spans(height), (height - 1, height)]
    horizontal = [[(x0, y, x1, y + 1) for x0, x1 in columns] for y in (0, height - 1)]
    vertical = [[(x, y0, x + 1, y1) for y0, y1 in rows] for x in (0, width - 1)]
    return horizontal + vertical


def _plan_spans(length: int) -> list[tuple[int, int]]:
    if length <= _PATCH_COUNT * _PATCH_SIZE_PX:
        return [(0, length)]
    centres = ((2 * index + 1) * length // (2 * _PATCH_COUNT) for index in range(_PATCH_COUNT))
    return [(centre - _PATCH_SIZE_PX // 2, centre + _PATCH_SIZE_PX // 2) for centre in centres]


type Mask = NDArray[np.bool_]

_PERCENTILES = (0.5, 99.5)  # narrow tails, because the targets are often small and bright
_MIN_MEDIAN = 0.35
_MIN_GAMMA = 0.6

_POSITIVE_FILL_VALUES = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
_DATA_RANGE_BY_FILL_VALUE = {-1: (-0.2, 2), 1: (256, np.inf), 255: (-2, 2)}
"""Values that are fill only beside data in this range: reflectance, or 16-bit counts."""
_MAX_NEGATIVE_FILL_VALUE = -99
_MIN_FILL_GAP = 0.25  # between a fill value and the data, as a fraction of the data's range
_MIN_FILL_EDGE_FRACTION = 0.25

_BYTE_WHITE_LEVELS = (255.0, 1.0, 65535.0)
_MIN_BYTE_MAXIMUM = 32  # a smaller maximum indicates counts or class indices
_MIN_RESAMPLED_BYTE_MAXIMUM = 200

_MIN_CLOUD_SIZE_PX = 15
_CLOUD_MARGIN_PX = 16
_MAX_CLOUD_FRACTION = 0.6
_MIN_CLOUD_COMPACTNESS = 0.6  # the fraction of the brightest pixels that lie in large regions
_MIN_CLOUD_SEPARATION = 3  # the ratio of the median to the 90th percentile of the background
_MAX_CLOUD_TEXTURE = 0.15  # the median relative difference between neighbours; SAR speckle exceeds it
_MIN_CLOUD_RATIO = {1: 5, 3: 3}  # to the background, by band count: in one band, land is 4 times water


class PixelSample(NamedTuple):
    """Patches of the selected bands."""

    values: NDArray[Any]
    """(bands, patches, H, W) stored values."""
    valid: Mask
    """(bands, patches, H, W): where a band holds a measurement that no mask hides."""
    edges: tuple[NDArray[Any], ...]
    """(bands, length) values along each edge of the scene, from corner to corner."""

    def slice_bands(self, start: int, stop: int) -> PixelSample:
        """Return the sample of the bands from position `start` up to `stop`."""
        edges = tuple(edge[start:stop] for edge in self.edges)
        return PixelSample(self.values[start:stop], self.valid[start:stop], edges)


def fit_stretch(selection: Radiometry, sample: PixelSample, scaling: Scaling) -> Radiometry:
    """Return `selection`, which holds the bands and alpha, with a stretch fitted to `sample`.

    Each extra band is fitted alone, since it may have its own units, and has no effect on the display bands.
    """
    display = _fit_band_group(selection.drop_extra_bands(), sample.slice_bands(0, 3), scaling)
    stretch = display.stretch or ()
    for index, band in enumerate(selection.bands[3:], 3):
        extra = _fit_band_group(Radiometry(bands=(band,)), sample.slice_bands(index, index + 1), scaling)
        stretch += extra.stretch or ()
    return display.model_copy(update={"bands": selection.bands, "stretch": stretch})


def _fit_band_group(selection: Radiometry, sample: PixelSample, scaling: Scaling) -> Radiometry:
    """Return `fit_stretch` for three bands or one."""
    # A nodata border of zeros is often undeclared.
    valid = sample.valid & sample.values.any(axis=0)
    if scaling == "robust":
        fill_values = _find_fill_values(sample, valid)
        selection = selection.model_copy(update={"fill_values": fill_values})
        valid &= compute_valid_mask(sample.values, None, fill_values)
        if white_level := _find_byte_white_level(sample.values[valid], len(selection.bands)):
            return selection.model_copy(update={"stretch": ((0.0, white_level),) * len(selection.bands)})
        valid &= ~_find_clouds(sample.values, valid.all(axis=0))
    bands = [band[mask] for band, mask in zip(sample.values, valid, strict=True)]
    stretch = tuple(map(_compute_limits, bands))
    scaled = [apply_stretch(band, *limits, 1) for band, limits in zip(bands, stretch, strict=True)]
    return selection.model_copy(update={"stretch": stretch, "gamma": _compute_gamma(np.concatenate(scaled))})


def is_transparency(alpha: NDArray[Any], colours: NDArray[Any]) -> bool:
    """Return whether most non-zero values of `alpha` are fully opaque, which near-infrared is not.

    `colours` holds the selected bands of the same pixels along its first axis.
    """
    visible = alpha[alpha > 0]
    if not visible.size:  # a mask that hides every pixel is plausible only over constant bands
        return all(band.min() == band.max() for band in colours)
    return bool((visible == visible.max()).mean() >= 0.75)


def _compute_limits(values: NDArray[Any]) -> tuple[float, float]:
    """Return the values that map to 0 and 255: percentiles, else the extremes, else a range from zero."""
    if not values.size:
        return 0.0, 1.0
    minimum, low, high, maximum = np.percentile(values.astype(np.float64), (0, *_PERCENTILES, 100)).tolist()
    candidates = ((low, high), (minimum, maximum), (min(minimum, 0.0), max(maximum, 0.0)), (0.0, 1.0))
    return next(limits for limits in candidates if limits[0] < limits[1])


def _compute_gamma(scaled: NDArray[np.uint8]) -> float:
    """Return the gamma that raises the median of linear radiance towards that of a photograph."""
    median = np.clip(np.median(scaled) / 255 if scaled.size else 1, 0.01, _MIN_MEDIAN)
    return round(max(float(np.log(_MIN_MEDIAN) / np.log(median)), _MIN_GAMMA), 2)


def _find_fill_values(sample: PixelSample, valid: Mask) -> tuple[float, ...]:
    """Return the undeclared nodata values: constant in all bands and far outside the range of the data.

    A positive one must also cover a corner or part of an edge,
    or a line of a patch, unlike a saturated object.
    """
    values = sample.values[valid]
    candidates = {
        value
        for value in _POSITIVE_FILL_VALUES
        if _is_on_border(value, sample.edges) or (sample.values == value).all(axis=(0, -1)).any()
    }
    for value, (minimum, maximum) in _DATA_RANGE_BY_FILL_VALUE.items():
        if _is_on_border(value, sample.edges):
            others = values[values != value]
            if others.size and minimum <= others.min() and others.max() <= maximum:
                candidates.add(value)
    is_constant = (sample.values == sample.values[0]).all(axis=0) & valid.all(axis=0)
    constants = sample.values[0][is_constant]
    negatives, counts = np.unique(constants[constants <= _MAX_NEGATIVE_FILL_VALUE], return_counts=True)
    is_frequent = counts >= max(2, 0.05 * counts.sum())
    for value, count in zip(negatives[is_frequent].tolist(), counts[is_frequent], strict=True):
        # In negative data, such as depth or decibels, a frequent value has frequent neighbours.
        if np.isclose(constants, value, rtol=0.05).sum() < 1.5 * count:
            candidates.add(value)
    data = values[~np.isin(values, list(candidates))].astype(np.float64)
    if not candidates or not data.size:
        return tuple(sorted(map(float, candidates)))
    low, high = np.percentile(data, (1, 99))
    gap = _MIN_FILL_GAP * (high - low)
    return tuple(sorted(float(value) for value in candidates if not low - gap <= value <= high + gap))


def _is_on_border(value: int, edges: tuple[NDArray[Any], ...]) -> bool:
    matches = ((edge == value).all(axis=0) for edge in edges)
    return any(match[0] or match[-1] or match.mean() >= _MIN_FILL_EDGE_FRACTION for match in matches)


def _find_byte_white_level(values: NDArray[Any], band_count: int) -> float | None:
    """Return the value that represents 255 if `values` are those of an 8-bit image, else None."""
    if not values.size or values.min() < 0:
        return None
    maximum = float(values.max())
    for white_level in _BYTE_WHITE_LEVELS:
        if _MIN_BYTE_MAXIMUM <= maximum * 255 / white_level <= 255:
            levels = values * np.float64(255 / white_level)
            if np.abs(levels - levels.round()).max() < 0.07:  # the rounding error of float16
                return white_level
    is_resampled_rgb = band_count == 3 and _MIN_RESAMPLED_BYTE_MAXIMUM <= maximum <= 255
    return 255.0 if is_resampled_rgb else None


def _find_clouds(values: NDArray[Any], valid: Mask) -> Mask:
    """Return the (patches, H, W) mask of clouds: large, smooth and far above the background in every band.

    Small bright objects alone, and land beside dark water, give an empty mask.
    """
    no_clouds = np.zeros_like(valid)
    if min(valid.shape[1:]) < _MIN_CLOUD_SIZE_PX:
        return no_clouds
    brightness = np.where(valid, values, 0).mean(axis=0, dtype=np.float32)
    eroded = _erode(brightness, _MIN_CLOUD_SIZE_PX)
    cloud_level = float(eroded.max())
    darker = brightness[valid & (brightness < cloud_level / 2)]
    if not darker.size or (background_level := float(np.median(darker))) <= 0:
        return no_clouds

    threshold = (cloud_level * background_level) ** 0.5
    bright = brightness > threshold
    background = valid & ~bright
    regions = _dilate(eroded > threshold, _MIN_CLOUD_SIZE_PX)
    core_medians = np.median(values[:, eroded > (cloud_level + threshold) / 2], axis=1)
    background_medians = np.median(values[:, background], axis=1)
    differences = np.abs(np.diff(brightness, append=brightness[..., -1:]))
    is_cloudy = (
        bright.sum() <= _MAX_CLOUD_FRACTION * valid.sum()
        and regions[brightness > cloud_level / 2].mean() >= _MIN_CLOUD_COMPACTNESS
        and (core_medians >= _MIN_CLOUD_RATIO[len(values)] * background_medians).all()
        and np.median(brightness[regions])
        >= _MIN_CLOUD_SEPARATION * np.percentile(brightness[background], 90)
        and np.median(differences[regions] / brightness[regions]) <= _MAX_CLOUD_TEXTURE
    )
    if not is_cloudy:
        return no_clouds

    # A cloud with a soft edge also brightens a margin that is below the threshold.
    perimeter = background & _dilate(regions, 3)
    margin = background & _dilate(regions, 2 * _CLOUD_MARGIN_PX + 1)
    has_soft_edge = perimeter.any() and np.median(brightness[perimeter]) > 0.75 * threshold
    return bright | margin if has_soft_edge and margin.sum() < 0.75 * background.sum() else bright


def _dilate(masks: Mask, size: int) -> Mask:
    return ~_erode(~masks, size)


def _erode(patches: NDArray[Any], size: int) -> NDArray[Any]:
    """Return the minimum over a square of odd `size` around each pixel of the (N, H, W) `patches`."""
    radius = size // 2
    result = np.pad(patches, ((0, 0), (radius, radius), (radius, radius)), mode="edge")
    for axis in (1, 2):
        result = np.moveaxis(sliding_window_view(result, size, axis=axis), -1, 0).min(axis=0)
    return result
