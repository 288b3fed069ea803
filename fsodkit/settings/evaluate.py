"""Settings of `evaluate`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fsodkit.settings.base import Length
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.settings.predict import ScanSettings
from fsodkit.settings.prepare_splits import LabelFormat
from fsodkit.settings.tile import TileGridSettings

Protocol = Literal["voc07", "voc12", "coco", "isaid", "coco-uncapped"]

DEFAULT_PROTOCOL: Protocol = "coco-uncapped"
"""Used when neither the user nor a preset sets a protocol."""
DEFAULT_MIN_SCORE = 0.5
"""Used when there is no model to supply a threshold."""


class EvaluateSettings(GeometrySettings):
    """Settings of `evaluate`: the protocol, the ground-truth format and how a model is run."""

    protocol: Protocol | None = None
    """How detections are matched and AP is computed. Unset: the preset's, else `coco-uncapped`."""
    unit: Literal["scene", "tile"] | None = None
    """Score whole scenes, or each tile alone. Unset: the preset's, else `scene`."""
    sample_fraction: float = Field(1, gt=0, le=1)
    """Score a model on only this fraction of its test scenes or tiles: a random sample, always the same."""
    engine: Literal["hotcoco", "pycocotools"] = "hotcoco"
    """The library for COCO-style AP. `pycocotools` is the slower reference; results are equal."""
    min_score: float | None = Field(None, ge=0, le=1)
    """The threshold for precision, recall and F1; AP uses every score. Unset: the model's, else 0.5."""
    max_distance: Length | None = None
    """For points, the distance within which two match: `6m`, or `10px`. Unset: half the object's size."""
    novel: tuple[str, ...] = ()
    """For external detections, the classes to report as novel."""
    complete_truth: bool = False
    """Score against `--truth` even if it seems to cover only a small part of the imagery."""
    label_format: LabelFormat | None = None
    """The format of `--truth`. Unset: detected from the layout."""
    label_field: str | None = None
    """The field of a `--truth` layer, or the column of a CSV, that holds the class. Unset: found by name."""
    scan: ScanSettings = ScanSettings()
    """How the model is run, as in `predict`."""
    tile: TileGridSettings = TileGridSettings()
    """The tiles that are scored when the unit is `tile`."""

    @model_validator(mode="after")
    def _check_max_distance(self) -> Self:
        if self.max_distance and self.geometry != "point":
            raise ValueError("max_distance applies only to --geometry point")
        return self
