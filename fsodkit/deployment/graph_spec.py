"""The input and output of an exported graph, and the metadata that the QGIS plugin Deepness reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.errors import InputError
from fsodkit.inference.planning import compute_overlap
from fsodkit.settings.export import ExportSettings
from fsodkit.settings.predict import ScanSettings
from fsodkit.structures.oriented_boxes import ORIENTED_NMS_IOU

_DEFAULT_WINDOW_PX = 1024
_MIN_WINDOW_PX = 64
_MAX_WINDOW_PX = 2048
_MAX_DEFAULT_TILE_PX = 4096
_NMS_IOU = 0.5


@dataclass(frozen=True)
class GraphSpec:
    """The shapes of a graph's input and output."""

    tile_size: int
    """The side of the input, in pixels of `resolution_m`."""
    window_sizes: tuple[int, ...]
    """For each class group, the side to which the graph resizes the input, in model pixels."""
    resolution_m: float | None
    """Of the input: the finest at which a class group was trained."""
    band_count: int
    class_count: int
    is_oriented: bool

    @classmethod
    def from_card(cls, card: ModelCard, settings: ExportSettings) -> Self:
        """Return the spec for the model of `card`, or raise `InputError` if `settings` do not suit it."""
        if settings.geometry == "oriented" and not card.oriented_classes:
            raise InputError(
                "--geometry oriented: the model has not learned oriented boxes, and a graph does not include "
                "the segmenter. Omit --geometry, or train on oriented boxes or polygons."
            )
        groups = card.list_groups()
        if any(group.detector.neck == "c4" and not group.dense for group in groups):
            raise InputError("A detector with neck = c4 cannot be exported as a graph. Export a .zip.")
        if len({group.bands or (1, 2, 3) for group in groups}) > 1:
            raise InputError(
                "The model's classes were trained on different bands, and a graph has one input. "
                "Export a .zip, or a model of each band selection."
            )
        resolution_m = min((group.resolution_m for group in groups if group.resolution_m), default=None)
        scales = [
            group.scale * (resolution_m / group.resolution_m if resolution_m and group.resolution_m else 1)
            for group in groups
        ]
        # A model of photographs resizes every image to one size, whatever the size of the input.
        tile_size = settings.tile_size or card.detector.short_side or _select_tile_size(scales)
        window_sizes = tuple(
            group.detector.short_side or round(tile_size * scale)
            for group, scale in zip(groups, scales, strict=True)
        )
        if min(window_sizes) < _MIN_WINDOW_PX or max(window_sizes) > _MAX_WINDOW_PX:
            raise InputError(
                f"invalid --tile-size {tile_size}: the model resizes it to "
                f"{' and '.join(map(str, sorted(set(window_sizes))))} px, expected "
                f"{_MIN_WINDOW_PX}-{_MAX_WINDOW_PX}. Give another size, or export a .zip."
            )
        return cls(
            tile_size=tile_size,
            window_sizes=window_sizes,
            resolution_m=resolution_m,
            band_count=len(card.bands) if card.bands else 3,
            class_count=len(card.classes),
            is_oriented=bool(card.oriented_classes) and settings.geometry != "box",
        )


def _select_tile_size(scales: Sequence[float]) -> int:
    """Return the default side of the input, for class groups that resize it by `scales`."""
    tile_size = min(round(_DEFAULT_WINDOW_PX / max(scales)), _MAX_DEFAULT_TILE_PX)
    return max(tile_size, math.ceil(_MIN_WINDOW_PX / min(scales)))


def build_deepness_metadata(card: ModelCard, spec: GraphSpec) -> dict[str, Any]:
    """Return the values, by key, from which Deepness fills in its parameters."""
    windows = [max(size, 2 * _MIN_WINDOW_PX) for size in spec.window_sizes]
    overlap_fraction = max(
        compute_overlap(group, ScanSettings(window=window)) / window
        for group, window in zip(card.list_groups(), windows, strict=True)
    )
    metadata = {
        "model_type": "Detector",
        "det_type": "YOLO_Ultralytics_obb" if spec.is_oriented else "YOLO_Ultralytics",
        "class_names": dict(enumerate(card.classes)),
        "tile_size": spec.tile_size,
        "tiles_overlap": math.ceil(100 * overlap_fraction),
        "det_conf": card.min_score,
        "det_iou_thresh": ORIENTED_NMS_IOU if spec.is_oriented else _NMS_IOU,
        "standardization_mean": [0.0] * spec.band_count,
        "standardization_std": [1.0] * spec.band_count,
    }
    return metadata | ({"resolution": round(100 * spec.resolution_m, 4)} if spec.resolution_m else {})
