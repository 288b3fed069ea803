"""Planning the scan of a scene: its scale and its windows. Whatever must be refused is refused here."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.errors import InputError, format_list
from fsodkit.inference.merge import EDGE_PX
from fsodkit.scenes.reader import Scene
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.predict import DEFAULT_WINDOW_PX, ScanSettings
from fsodkit.structures.boxes import Ints

log = logging.getLogger(__name__)

MAX_MODEL_PX = 1e12
"""The largest scene, in model pixels: about a million windows."""
_RESOLUTION_TOLERANCE = 0.05
"""Resolutions this close are not worth resampling for."""
_MAX_ASPECT_RATIO = 5 / 3
"""Of a photograph at the full `short_side`: the usual 1333 px for 800."""
_MIN_OBJECT_PX = 3
MIN_OVERLAP_PX = 96
_OVERLAPS_PER_WINDOW = 8
_MAX_DEFAULT_WINDOW_PX = 2048
_CANDIDATE_PX = 640
SCREENED_WINDOW_COUNTS = range(500, 50_000)
"""Fewer teach a screen too little. The features of more would take over 8 GB of temporary space."""


@dataclass(frozen=True)
class ScanPlan:
    """How one scene is scanned."""

    path: str
    windows_px: Ints
    """(N, 4) in scene pixels, row by row."""
    scale: float
    """Model pixels per scene pixel."""
    overlap_px: float
    """The minimum overlap of neighbouring windows, in scene pixels."""
    resolution_m: float | None = None
    """Of the scene, if it is georeferenced."""
    aoi_px: shapely.Geometry | None = None
    """Only objects whose centre is in this area are kept."""
    candidates_px: Ints | None = None
    """(M, 4) smaller windows, of which a screen may select some instead. None if it would not pay."""


def plan_scan(
    scene: Scene, card: ModelCard, settings: ScanSettings, aoi_px: shapely.Geometry | None = None
) -> ScanPlan:
    """Return the plan for running the model of `card` on `scene`, without the windows outside `aoi_px`."""
    scale = card.scale * settings.scale if settings.scale else compute_scale(card, scene)
    if scene.width * scene.height * scale**2 > MAX_MODEL_PX:
        raise InputError(
            f"{scene.path}: at the model's resolution it has more than {MAX_MODEL_PX:.0e} pixels. "
            "Cut out the part that you need, or give a lower --scale."
        )
    overlap = compute_overlap(card, settings)
    windows = plan_windows(scene.width, scene.height, scale, compute_window(card, settings), overlap)
    resolution_m = scene.georeference.resolution_m if scene.georeference else None
    candidates = _plan_candidates(scene, card, settings, scale, aoi_px)
    windows = _filter_windows(windows, aoi_px)
    return ScanPlan(scene.path, windows, scale, overlap / scale, resolution_m, aoi_px, candidates)


def _plan_candidates(
    scene: Scene, card: ModelCard, settings: ScanSettings, scale: float, aoi_px: shapely.Geometry | None
) -> Ints | None:
    """A screen reads windows in any order, which is slow in a file that is stored in whole rows."""
    is_requested = settings.miss_tolerance and not settings.window and not settings.overlap
    if not is_requested or not _has_default_backbone(card) or scene.is_stored_in_rows:
        return None
    windows = plan_windows(scene.width, scene.height, scale, _CANDIDATE_PX, MIN_OVERLAP_PX)
    windows = _filter_windows(windows, aoi_px)
    return windows if len(windows) in SCREENED_WINDOW_COUNTS else None


def _filter_windows(windows: Ints, aoi_px: shapely.Geometry | None) -> Ints:
    if aoi_px is None:
        return windows
    shapely.prepare(aoi_px)
    return windows[shapely.intersects(aoi_px, shapely.box(*windows.T))]


def _has_default_backbone(card: ModelCard) -> bool:
    return card.detector.backbone == DetectorSettings().backbone


def plan_windows(width: int, height: int, scale: float, window: int, overlap: int) -> Ints:
    """Return the fewest (N, 4) windows, in scene pixels, that cover a scene of `width` × `height`.

    They are all one size, the smallest that gives the overlap, so nothing is padded and little is seen twice.

    Args:
        scale: Model pixels per scene pixel.
        window: The maximum side of a window, in model pixels.
        overlap: The minimum overlap of neighbours, in model pixels.
    """
    overlap_px = math.ceil(overlap / scale)
    max_side_px = max(math.floor(window / scale), overlap_px + 1)
    lefts, window_width = _divide_axis(width, max_side_px, overlap_px)
    tops, window_height = _divide_axis(height, max_side_px, overlap_px)
    x, y = (axis.ravel() for axis in np.meshgrid(lefts, tops))
    return np.column_stack([x, y, x + window_width, y + window_height])


def _divide_axis(length: int, max_side: int, overlap: int) -> tuple[Ints, int]:
    count = max(math.ceil((length - overlap) / (max_side - overlap)), 1)
    side = math.ceil((length + (count - 1) * overlap) / count)
    return np.arange(count) * (length - side) // max(count - 1, 1), side


def compute_scale(card: ModelCard, scene: Scene) -> float:
    """Return the model pixels per scene pixel that give `scene` the ground resolution of training.

    Raises:
        InputError: The model's objects would be too small to see, or larger than the scene.
    """
    if short_side := card.detector.short_side:
        shorter, longer = sorted((scene.width, scene.height))
        return min(short_side / shorter, _MAX_ASPECT_RATIO * short_side / longer)
    if card.resolution_m is None or scene.georeference is None:
        return card.scale
    ratio = scene.georeference.resolution_m / card.resolution_m
    if abs(ratio - 1) <= _RESOLUTION_TOLERANCE:
        return card.scale
    object_px = card.object_px / card.scale / ratio if ratio > 0 else math.inf
    if ratio > 2 and object_px < _MIN_OBJECT_PX:
        problem = f"span {object_px:.2g} px, too few to see. Use finer imagery"
    elif not ratio >= 0.5 and object_px > max(scene.width, scene.height):
        problem = "be larger than the whole scene. Use a wider scene"
    else:
        return card.scale * ratio
    raise InputError(
        f"{scene.path}: its pixels are {scene.georeference.resolution_m:.3g} m and the model learned from "
        f"{card.resolution_m:.3g} m, so a typical object would {problem} or, if its georeference is wrong, "
        "correct that. `predict --scale 1` assumes the training resolution."
    )


def compute_overlap(card: ModelCard, settings: ScanSettings) -> int:
    """Return `settings.overlap`, or else enough model pixels for the largest objects to be whole in a window.

    The default stops at a quarter of the window: larger objects are merged from their fragments.
    """
    if settings.overlap:
        return settings.overlap
    window = settings.window or DEFAULT_WINDOW_PX
    return min(max(round(card.largest_px + 2 * EDGE_PX), MIN_OVERLAP_PX), window // 4)


def compute_window(card: ModelCard, settings: ScanSettings) -> int:
    """Return `settings.window`, or else a side in model pixels of which the overlap wastes little.

    Only the default backbone is known to need little memory, and time that is linear in the window's area.
    """
    if settings.window or not _has_default_backbone(card):
        return settings.window or DEFAULT_WINDOW_PX
    side = _OVERLAPS_PER_WINDOW * compute_overlap(card, settings)
    return min(max(side, DEFAULT_WINDOW_PX), _MAX_DEFAULT_WINDOW_PX)


def log_plans(plans: Sequence[ScanPlan], card: ModelCard, settings: ScanSettings) -> None:
    """Log which scenes are resampled or have no resolution, and whether objects exceed the overlap."""
    if not settings.scale and not card.detector.short_side:
        if resampled := [plan for plan in plans if plan.scale != card.scale]:
            paths = format_list([plan.path for plan in resampled])
            message = "Resampling %s from %.3g m a pixel to the model's %.3g m"
            log.info(message, paths, resampled[0].resolution_m, card.resolution_m)
        if card.resolution_m and (unplaced := [plan.path for plan in plans if not plan.resolution_m]):
            message = (
                "%s: no georeference, so pixels are taken to be %.3g m, as in training. If not, give --scale."
            )
            log.warning(message, format_list(unplaced), card.resolution_m)
    overlap = compute_overlap(card, settings)
    if card.largest_px > overlap and any(len(plan.windows_px) > 1 for plan in plans):
        message = (
            "The model's largest objects (%.0f px) exceed the overlap (%d px), and are joined from pieces."
        )
        log.log(logging.WARNING if settings.overlap else logging.INFO, message, card.largest_px, overlap)
