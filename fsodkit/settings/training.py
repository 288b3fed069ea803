"""Settings shared by the three training stages: the schedule, the optimiser and the samples."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fsodkit.settings.base import Settings

Fraction = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Optimiser = Literal["adamw", "whitened", "muon", "sgd"]
Part = Literal["backbone", "neck", "proposer", "novel_proposer", "affine", "box_features", "box_outputs"]


class TrainingSettings(Settings):
    """The base class of the settings of `base_train`, `finetune` and `ttl`."""

    seed: NonNegativeInt = 0
    """Seeds the weights, the samples and the dropout."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for CUDA when present."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it natively."""
    steps: PositiveInt | None = None
    """Optimiser steps. Unset: derived from the dataset size and the device."""
    batch: PositiveInt = 4
    """Samples per step."""
    accumulate: PositiveInt = 1
    """Split each batch into this many passes, to reach a large batch in little memory."""
    workers: NonNegativeInt | None = None
    """Processes that draw the samples of `base-train` and `finetune`; 0 for a thread. The model is the same.
    Unset: with CUDA, half of the cores, up to 8; else 0."""
    optimiser: Optimiser = "adamw"
    """`whitened` is AdamW with each layer's dominant input directions damped, and `muon` orthogonalizes the
    update of each wide layer. SGD has momentum 0.9."""
    learning_rate: PositiveFloat = 1.2e-3
    """For a batch size of 16. Scaled with `batch`: linearly for SGD, by the square root for AdamW."""
    backbone_rate: float = Field(0.3, ge=0)
    """The backbone's learning rate, as a multiple of the heads'."""
    weight_decay: float = Field(0.05, ge=0)
    """Applied to weights, not to biases or scales."""
    warmup: Fraction = 0.04
    """The fraction of the steps over which the learning rate rises from a tenth."""
    decay_at: tuple[Fraction, ...] | None = None
    """Fractions of the steps at which the learning rate falls tenfold. Unset: cosine decay."""
    clip: float = Field(10, ge=0)
    """The largest gradient norm; 0 for no limit."""
    crop: int | None = Field(None, ge=64, le=4096, multiple_of=32)
    """A sample's side in pixels. Unset: a small size, and a larger one for the objects that need it."""
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.65, 1.5)
    """The range of a sample's random scale."""
    overhead: bool | None = None
    """Rotate samples by right angles as well as flip them; false for upright photographs.
    Unset: the input model's value, else true."""
    rotate: Fraction = 0
    """The fraction of samples rotated by any angle. Without a polygon, a rotated box is an estimate."""
    recolour: Fraction = 0.3
    """The strength of colour jitter: random changes in brightness, contrast and colour."""
    focus: Fraction = 0.85
    """The fraction of samples cropped to contain an object; the rest are cropped at random."""
    class_balance: Fraction = 0.5
    """0 samples images uniformly; 1 samples classes uniformly."""

    @property
    def is_overhead(self) -> bool:
        """Whether the imagery has no upright direction. It is true where `overhead` is unset."""
        return self.overhead is not False

    @model_validator(mode="after")
    def _check_consistency(self) -> TrainingSettings:
        if self.batch % self.accumulate:
            raise ValueError(f"accumulate = {self.accumulate} must divide batch = {self.batch}")
        if self.zoom[0] > self.zoom[1]:
            raise ValueError("zoom must be [smallest, largest]")
        return self
