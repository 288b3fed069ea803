"""Settings of `ttl`."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fsodkit.settings.training import Fraction, Optimiser, Part, TrainingSettings

WITHOUT_BASE_HEADS: dict[str, Any] = {
    "optimiser": "adamw",
    "learning_rate": 2e-4,
    "student_crops": 0,
    "repeat": 0,
}
"""Defaults for adapting the whole detector."""
WITHOUT_SECOND_OPINION: dict[str, Any] = {"upper": 0.75, "ignore_above": 0.25, "sure": None}
"""Score thresholds for a model without a rescorer."""
WITHOUT_ADDITIONS: dict[str, Any] = WITHOUT_BASE_HEADS | {
    "score": "probability",
    "upper": 0.9,
    "lower": 0.7,
    "ignore_above": None,
    "sure": None,
    "student_view": "weak",
    "partial_labels": False,
    "trains": tuple(part for part in get_args(Part) if part != "backbone"),
}


class TtlSettings(TrainingSettings):
    """Settings of `ttl`. `additions` and the input model change the defaults of the others."""

    mode: Literal["epoch", "stream"] = "epoch"
    """`stream` keeps what was predicted for each image before learning from it, and that is scored."""
    additions: bool = True
    """If false, the settings below default to the paper's method without fsodkit's additions."""
    steps: PositiveInt | None = None
    """Unset: one pass over the images; on a CPU, over a bounded sample of their windows."""
    stop_at: float = Field(1, gt=0, le=1)
    """Stop after this fraction of the steps, with the model that a full run has at that point."""
    batch: PositiveInt = 1
    """Unlabelled windows per step."""
    shot_views: PositiveInt = 2
    """Samples of the shots for each unlabelled window."""
    optimiser: Optimiser = "whitened"
    """Addition: AdamW with each layer's dominant input directions damped."""
    learning_rate: PositiveFloat = 6e-4
    """For a batch size of 16; scaled with `batch`."""
    decay_at: tuple[Fraction, ...] | None = ()
    """Fractions of the steps at which the learning rate falls tenfold."""
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.2)
    """The range of a sample's random scale."""
    window: int = Field(1280, ge=128, le=4096)
    """The longest side of an unlabelled window, in model pixels."""
    trains: tuple[Part, ...] = Field(get_args(Part), min_length=1)
    """The trainable parts. The backbone is frozen if the model has a base branch."""
    supervised_weight: float = Field(1, ge=0)
    """The weight of the loss on the shots."""
    pseudo_weight: float = Field(0.5, ge=0)
    """λ1, the weight of the loss on hard pseudo-labels."""
    kl_weight: float = Field(0.1, ge=0)
    """λ2, the weight of the loss on soft labels; 0 for no soft labels."""
    score: Literal["detection", "probability"] = "detection"
    """What the thresholds apply to: (addition) the score that `predict` gives, or the class probability."""
    upper: Fraction = 0.7
    """Detections scoring above it become hard labels."""
    lower: Fraction = 0.6
    """Detections scoring between it and `upper` get soft labels."""
    temperature: PositiveFloat = 0.1
    """Divides the cosines ahead of the soft label's softmax."""
    prototypes: Literal["dynamic", "static"] = "dynamic"
    """Whether the class prototypes, and the rescorer if there is one, are updated from the data."""
    ema: Fraction | None = None
    """The teacher's momentum. Unset: it averages over half of the steps."""
    student_view: Literal["weak", "strong", "turned"] = "turned"
    """The teacher's sample; that with colour jitter, blur and erasing; or (addition) rotated anew."""
    ignore_above: Fraction | None = 0.45
    """Addition: a detection above this score that gets no label is ignored instead of being background."""
    sure: Fraction | None = 0.9
    """Addition: a novel class is learned only if the images give it three detections above this score."""
    student_crops: NonNegativeInt = 2
    """Addition: a `turned` sample is this many crops around the teacher's detections; 0 for the
    whole window."""
    repeat: Fraction = 0.6
    """Addition: the fraction of shots shown repeated, side by side."""
    class_balance: Fraction = 1
    """0 samples the shots uniformly; 1 samples their classes uniformly."""
    partial_labels: bool = True
    """Addition: around a shot, unlabelled regions are not used as background."""

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, explicit: Any) -> Any:
        without_additions = isinstance(explicit, dict) and not explicit.get("additions", True)
        return WITHOUT_ADDITIONS | explicit if without_additions else explicit

    @model_validator(mode="after")
    def _check_losses(self) -> TtlSettings:
        if self.kl_weight and self.lower > self.upper:
            raise ValueError(f"lower = {self.lower} is above upper = {self.upper}")
        return self

    def adapt_to_model(self, has_base_branch: bool, has_rescorer: bool) -> Self:
        """Return the settings with the defaults for a model that lacks a base branch or a rescorer."""
        defaults = {} if has_base_branch else WITHOUT_BASE_HEADS
        defaults = defaults | ({} if has_rescorer else WITHOUT_SECOND_OPINION)
        return self.model_validate(defaults | self.model_dump(exclude_unset=True))
