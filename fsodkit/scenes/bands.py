"""Band selection: which bands of a raster are a model's input channels."""

import logging
import re
from functools import cache

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import BandLayout, InputSpec, count_channels, format_bands

log = logging.getLogger(__name__)

MAX_BAND_COUNT = 64
_RGB = ("red", "green", "blue")
_FALSE_COLOUR = ("nir", "red", "green")
# Searched in order in a description's lower-case words, so that `red edge` is not `red`.
_NAME_PATTERNS = {
    "rededge": r"\bred ?edge\b",
    "coastal": r"\b(coastal|aerosol|(deep|ultra) blue)\b",
    "swir": r"\b(swir|short ?wave)\b",
    "thermal": r"\b(thermal|tir|lwir)\b",
    "nir": r"\b(nir|near ?(infra ?red|ir)|infra ?red)\b|^(n|ir)$",
    "red": r"\bred\b|^r$",
    "green": r"\bgreen\b|^g$",
    "blue": r"\bblue\b|^b$",
    "yellow": r"\byellow\b",
    "pan": r"\bpan(chromatic)?\b",
    **{polarisation: rf"\b{polarisation}\b" for polarisation in ("vv", "vh", "hh", "hv")},
}


def read_band_layout(raster: DatasetReader) -> BandLayout:
    """Return the band names that `raster` states. A description takes precedence over a colour tag."""
    described = [_normalise_name(text or "") for text in raster.descriptions]
    tagged = [_normalise_name(tag.name) for tag in raster.colorinterp]
    names = [
        tag if tag in _NAME_PATTERNS and tag not in described and name not in _NAME_PATTERNS else name
        for name, tag in zip(described, tagged, strict=True)
    ]
    # Repeated names, such as two `swir` bands, are numbered from the second.
    unique_names = [
        f"{name}{names[: index + 1].count(name)}" if name and name in names[:index] else name
        for index, name in enumerate(names)
    ]
    has_rgb_tags = tuple(names[:3]) == _RGB and not set(_RGB) & set(described)
    return BandLayout(names=tuple(unique_names), is_default_rgb=has_rgb_tags and raster.dtypes[0] == "uint8")


def select_bands(path: str, raster: DatasetReader, layout: BandLayout, spec: InputSpec) -> tuple[int, ...]:
    """Return the 1-based indices of the bands that `spec` selects: one, or three and any extra bands.

    Raises:
        InputError: `raster`, whose bands `layout` describes, lacks a required band. `path` names it.
    """
    bands = match_bands(path, layout, spec)
    if bands is None:
        return _select_default_bands(raster, layout, spec)
    if len(bands) > MAX_BAND_COUNT:
        raise InputError(
            f"{path}: {len(bands)} bands are selected, above the limit of {MAX_BAND_COUNT}. "
            "List fewer in --bands."
        )
    if len(bands) == 2 or not all(1 <= band <= raster.count for band in bands):
        raise InputError(
            f"{path}: invalid bands {format_bands(bands)}: expected band indices in the range "
            f"1-{raster.count}. Give --bands three indices for red, green and blue, then any others; "
            "one for grey; or 'all'."
        )
    if len(bands) > 3 and raster.colorinterp[0] == ColorInterp.palette:
        raise InputError(f"{path}: a palette image has three channels, not {len(bands)}. Omit --bands.")
    return bands


def match_bands(path: str, layout: BandLayout, spec: InputSpec) -> tuple[int, ...] | None:
    """Return the indices in `layout` of the bands that the model was trained on; None for the default.

    Raises:
        InputError: `layout` names its bands, and a required one is not among them. `path` names the raster.
    """
    assert spec.bands != "all", "`Scene` resolves it to indices"
    if spec.bands and count_channels(spec.bands) > 3 and spec.band_layouts:
        return _match_extra_bands(path, layout, spec, spec.bands)
    if not spec.band_layouts or any(_is_same_layout(layout, known) for known in spec.band_layouts):
        return spec.bands
    training_layout = spec.band_layouts[0]
    training_bands = spec.bands or _find_bands(training_layout, _RGB)
    if training_bands is None or (spec.bands is None and len(layout.names) < 3):
        return None
    candidates = _infer_band_names(training_layout, training_bands)
    for names in candidates:
        if bands := _find_bands(layout, names):
            return bands

    has_same_count = len(layout.names) == len(training_layout.names)
    stated_names = set(filter(None, layout.names))
    required_names = {name for names in candidates for name in names}
    has_known_names = bool(stated_names & _NAME_PATTERNS.keys())
    if stated_names & required_names or (has_known_names and required_names & _NAME_PATTERNS.keys()):
        missing = [name for name in candidates[-1] if name not in stated_names]
        raise InputError(
            f"{path}: has no band named {', '.join(missing)}. The model was trained on "
            f"{', '.join(candidates[-1])}, and the bands of this raster are "
            f"{', '.join(name or 'unnamed' for name in layout.names)}. Select the bands with --bands."
        )
    if spec.bands is None and not has_same_count:
        return None
    if len(layout.names) == len(training_bands) == 1:
        return (1,)
    if stated_names and not has_same_count:
        raise InputError(
            f"{path}: has {len(layout.names)} bands, and the model was trained on bands "
            f"{format_bands(training_bands)} of {len(training_layout.names)}, whose names match none of "
            "this raster's. Select the bands with --bands."
        )
    _warn_once(
        f"The bands of a {len(layout.names)}-band scene cannot be matched by name: using bands "
        f"{format_bands(training_bands)}, as in training. --bands selects others."
    )
    return training_bands


def find_alpha_band(raster: DatasetReader) -> int | None:
    """Return the index of the band tagged alpha. GDAL's masks only use the second or fourth band."""
    tags = raster.colorinterp
    return tags.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in tags[1:] else None


def _match_extra_bands(
    path: str, layout: BandLayout, spec: InputSpec, training_bands: tuple[int, ...]
) -> tuple[int, ...]:
    """Return `match_bands` for more than three `training_bands`."""
    if layout in spec.band_layouts:
        return training_bands
    training_names = spec.band_layouts[0].names
    bands = list(match_bands(path, layout, spec.model_copy(update={"bands": training_bands[:3]})) or ())
    for band in training_bands[3:]:
        name = training_names[band - 1]
        conventional_name = "nir" if band == len(training_names) == 4 else None
        matched = _find_bands(layout, (name or conventional_name or "",))
        if matched:
            bands += matched
            continue
        is_available = len(layout.names) == len(training_names) and band not in bands
        if not is_available or (name and layout.names[band - 1]):
            raise InputError(
                f"{path}: has no band that matches band {band} ({name or 'unnamed'}) of the training scenes. "
                f"The model takes {len(training_bands)} bands, and this raster has {len(layout.names)}: "
                f"{', '.join(name or 'unnamed' for name in layout.names)}. "
                f"Use a scene with those bands, or give --bands {len(training_bands)} indices."
            )
        if name != layout.names[band - 1]:
            _warn_once(f"Band {band} cannot be matched by name: using the same index as in training.")
        bands.append(band)
    return tuple(bands)


def _normalise_name(description: str) -> str | None:
    """Return a key of `_NAME_PATTERNS`, another name such as `b4`, or None for a mere index."""
    words = [word.lstrip("0") or "0" for word in re.findall(r"[a-z]+|[0-9]+", description.casefold())]
    text = " ".join(words)
    for name, pattern in _NAME_PATTERNS.items():
        if re.search(pattern, text):
            return name
    return None if re.fullmatch(r"(band|layer|channel)? ?\d*", text) else "".join(words)


def _is_same_layout(layout: BandLayout, other: BandLayout) -> bool:
    return layout == other or (layout.is_default_rgb and other.is_default_rgb)


def _find_bands(layout: BandLayout, names: tuple[str, ...]) -> tuple[int, ...] | None:
    if not set(names) <= set(layout.names):
        return None
    return tuple(layout.names.index(name) + 1 for name in names)


def _infer_band_names(layout: BandLayout, bands: tuple[int, ...]) -> list[tuple[str, ...]]:
    """Return the possible names of the training `bands`: those stated, then those implied by convention."""
    raw = tuple(name for band in bands if (name := layout.names[band - 1]))
    is_complete = len(raw) == len(bands)
    if is_complete and set(raw) & _NAME_PATTERNS.keys() and not layout.is_default_rgb:
        return [raw]
    candidates = [raw] if is_complete else []
    if sorted(bands) == [1, 2, 3]:
        conventional: tuple[str, ...] = _RGB
    elif len(layout.names) == 4 and bands in ((4, 3, 2), (4, 1, 2)):
        conventional = _FALSE_COLOUR
    else:
        return candidates
    return [conventional] if layout.is_default_rgb else [*candidates, conventional]


def _select_default_bands(raster: DatasetReader, layout: BandLayout, spec: InputSpec) -> tuple[int, ...]:
    """Return the bands named red, green and blue; else the first three, or the first."""
    if raster.count == 1:
        return (1,)
    layouts = [layout]
    if spec.scaling == "percentile":
        descriptions = tuple((text or "").strip().casefold() for text in raster.descriptions)
        tags = tuple(tag.name for tag in raster.colorinterp)
        layouts = [BandLayout(names=descriptions), BandLayout(names=tags)]
    for candidate in layouts:
        if bands := _find_bands(candidate, _RGB):
            return bands
    data_bands = [band for band in raster.indexes if band != find_alpha_band(raster)]
    bands = tuple(data_bands[:3] if len(data_bands) >= 3 else data_bands[:1])
    if len(data_bands) > 1:
        _warn_once(
            f"No band of a {raster.count}-band scene is named red, green and blue: showing "
            f"{format_bands(bands)} as {'red, green and blue' if len(bands) == 3 else 'grey'}. "
            "--bands selects others."
        )
    return bands


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
