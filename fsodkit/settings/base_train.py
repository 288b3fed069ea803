"""Settings of `base-train`."""

from pydantic import Field, PositiveFloat

from fsodkit.settings.base import Bands
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.training import Optimiser, TrainingSettings


class BaseTrainSettings(TrainingSettings):
    """Settings of `base_train`: the detector, its input bands and the shared training settings."""

    detector: DetectorSettings = Field(default_factory=DetectorSettings)
    """The detector to train."""
    optimiser: Optimiser = "whitened"
    """`whitened` is AdamW with each layer's dominant input directions damped."""
    learning_rate: PositiveFloat = 1e-3
    """For a batch size of 16; scaled with `batch`."""
    bands: Bands | None = None
    """The bands used as red, green and blue, then any extra bands; one band as grey; or `all`.
    Unset: from the file's colour interpretation."""
    oriented: bool = True
    """Learn oriented boxes for the classes whose labels are polygons or oriented boxes, if `overhead`."""
