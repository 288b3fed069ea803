"""Settings of `find`."""

from typing import Any

from pydantic import Field, field_validator

from fsodkit.settings.base import Length
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.settings.predict import ScanSettings
from fsodkit.settings.prepare_splits import LabelFormat

FINETUNE_DEFAULTS = {"shots": "all"}


class FindSettings(GeometrySettings):
    """Settings of `find`: the format of the examples, fine-tuning and inference."""

    label_format: LabelFormat | None = None
    """The label format of the examples. Unset: detected from the file."""
    label_field: str | None = None
    """The field of the examples that holds the class. Unset: found by its name."""
    object_size: Length | None = None
    """The side of the square around each point example: `20px`, or `4.5m`. Unset: from the segmenter."""
    min_score: float | None = Field(None, ge=0, le=1)
    """The minimum score written to the output file. Unset: the model's threshold."""
    finetune: FinetuneSettings = Field(
        default_factory=lambda: FinetuneSettings.model_validate(FINETUNE_DEFAULTS)
    )
    """Settings for fine-tuning on the examples."""
    scan: ScanSettings = Field(default_factory=ScanSettings)
    """Inference settings, as in `predict`. Its `bands` and `alpha` are used in training too."""

    @field_validator("finetune", mode="before")
    @classmethod
    def _apply_defaults(cls, finetune: Any) -> Any:
        """Apply `FINETUNE_DEFAULTS` to the unset keys of `finetune`, whether it is a model or a dict."""
        if isinstance(finetune, FinetuneSettings):
            return type(finetune).model_validate(FINETUNE_DEFAULTS | finetune.model_dump(exclude_unset=True))
        return FINETUNE_DEFAULTS | finetune if isinstance(finetune, dict) else finetune
