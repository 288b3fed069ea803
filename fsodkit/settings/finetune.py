"""Settings of `finetune`, and each method's defaults."""

from typing import Any, Literal, Self, get_args

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fsodkit.settings.base import Bands
from fsodkit.settings.detector import DetectorSettings, Objectness
from fsodkit.settings.geometry import DEFAULT_SEGMENTER
from fsodkit.settings.training import Dropout, Fraction, Optimiser, Part, TrainingSettings

WITHOUT_BASE_HEADS: dict[str, Any] = {
    "optimiser": "adamw",
    "learning_rate": 1e-3,
    "collage": 0.5,
    "mining_rounds": 2,
    "rpn_threshold": 0.3,
    "box_threshold": 0.9,
    "ignore_iou": 0.5,
    "pseudo_rule": "novel",
}
"""Defaults for training the whole detector."""
WITHOUT_ADDITIONS: dict[str, Any] = {
    "keep_base": False,
    "second_opinion": False,
    "optimiser": "adamw",
    "oriented": False,
    "objectness": "sampled",
    "zoom": (0.5, 1.4),
    "adapt_zoom": False,
    "repeat": 0,
    "partial_labels": False,
    "collage": 0,
    "mining_rounds": 0,
    "rotate": 0,
    "rpn_threshold": 0.8,
    "box_threshold": 0.8,
    "ignore_iou": 0.7,
    "pseudo_rule": "paper",
    "dropout": 0.3,
    "trains": tuple(part for part in get_args(Part) if part != "backbone"),
}
FROM_EXAMPLES: dict[str, Any] = {
    "optimiser": "muon",
    "learning_rate": 5.5e-3,
    "weight_decay": 0.1,
    "clip": 3,
    "batch": 8,
    "decay_at": (0.92,),
    "zoom": (0.75, 1.35),
    "rotate": 0.5,
    "recolour": 0.25,
    "collage": 0.35,
    "mining_rounds": 7,
    "mining_threshold": 0.6,
}
"""Defaults for data with no base classes."""
_BASELINE = {"additions": False, "balanced_sampling": False, "st_rpn": False, "st_bbh": False}
METHODS: dict[str, dict[str, Any]] = {
    "st-fsod": {},
    "tfa": _BASELINE | {"trains": ("box_outputs",), "learning_rate": 4e-3},
    "defrcn": _BASELINE
    | {
        "trains": get_args(Part),
        "decouple": 0.001,
        "classifier": None,
        "classifier_dropout": 0.8,
        "learning_rate": 2e-3,
    },
}


class FinetuneSettings(TrainingSettings):
    """Settings of `finetune`. `method`, `additions` and `keep_base` change the defaults of the others."""

    shots: PositiveInt | Literal["all"]
    """K: labelled objects of each novel class. `all` uses every label."""
    seed: NonNegativeInt = 0
    """Seeds shot sampling, and training unless `train_seed` is given."""
    train_seed: NonNegativeInt | None = None
    """Seeds training only. Unset: `seed`."""
    method: str = "st-fsod"
    """`st-fsod`, `tfa`, `defrcn` or a plug-in's name. The defaults shown below are those of `st-fsod`."""
    additions: bool = True
    """If false, the settings below default to the paper's method without fsodkit's additions."""
    keep_classes: bool = True
    """If false, and the data has no base classes, the given model supplies only initial weights, and the
    result has only the data's classes. `find` always sets it to false."""
    detector: DetectorSettings | None = None
    """The detector to build when there is no base model."""
    bands: Bands | None = None
    """The input bands, as in `base-train`. Unset: those selected for the data, else the base model's."""
    oriented: bool = True
    """Addition: learn oriented boxes, as in `base-train`."""
    optimiser: Optimiser = "whitened"
    """Addition: AdamW with each layer's dominant input directions damped."""
    learning_rate: PositiveFloat = 2e-3
    """For a batch size of 16; scaled with `batch`."""
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.7, 1.7)
    """The range of a sample's random scale. One that mostly reduces the shots teaches boxes that are too
    small, which mining reinforces."""
    adapt_zoom: bool = True
    """Addition: widen `zoom` where the base classes vary much in size. Setting `zoom` switches it off."""
    trains: tuple[Part, ...] = Field(get_args(Part), min_length=1)
    """The trainable parts. With no base model, all are trained. With `keep_base`, the backbone is frozen."""
    classifier: Literal["cosine", "linear"] | None = "cosine"
    """Unset: the base model's classifier type."""
    objectness: Objectness | None = None
    """Replaces `detector.objectness`. Unset: the base model's."""
    balanced_sampling: bool = True
    """Samples alternate between the shots and all the base data; if false,
    they come from K shots of every class."""
    st_rpn: bool = True
    """ST-RPN: a novel RPN, with an EMA teacher whose confident proposals are not background."""
    st_bbh: bool = True
    """ST-BBH: an EMA teacher box head that labels background RoIs."""
    rpn_threshold: Fraction = 0.8
    """The teacher's objectness above which a proposal is ignored."""
    ignore_iou: Fraction = 0.7
    """The overlap with such a proposal above which the student's is left out of the loss."""
    box_threshold: Fraction = 0.8
    """The teacher's probability above which a RoI with an IoU under 0.2 with every label takes its class."""
    pseudo_rule: Literal["paper", "novel"] = "paper"
    """`paper` is Eq. 5. `novel` gives novel labels only, and no loss where the teacher is uncertain."""
    ema: Fraction | None = None
    """The teachers' momentum. Unset: they average over a tenth of the steps."""
    dropout: Dropout = 0.1
    """On the input of each student that has a teacher."""
    novel_steps: NonNegativeInt = 0
    """TFA on COCO: steps on the novel shots alone, ahead of `steps`, that initialize the novel outputs."""
    novel_learning_rate: PositiveFloat = 0.01
    """The constant learning rate of `novel_steps`, for a batch size of 16."""
    decouple: float | None = Field(None, ge=0)
    """DeFRCN: the fraction of the box head's gradient that reaches the features; none of the RPN's does."""
    classifier_dropout: Dropout = 0
    """DeFRCN: dropout on the classifier's input."""
    calibration: bool = False
    """DeFRCN: calibrate novel scores by their similarity to the shots under an ImageNet classifier."""
    keep_base: bool = True
    """Addition: the frozen base model detects its classes; a copy of its heads learns the rest.
    If false, or with no base model, the defaults change to suit training the whole detector."""
    second_opinion: bool = True
    """Addition: novel scores are averaged with a similarity to the shots under the pretrained backbone."""
    similarity_weight: Fraction = 0.3
    """The weight of that similarity in the average."""
    repeat: Fraction = 0.6
    """Addition: the fraction of novel objects shown repeated, side by side."""
    partial_labels: bool = True
    """Addition: around a shot, unlabelled regions may hold novel objects, so are not background.
    With no base classes, it selects the method and the detector of `find`."""
    collage: Fraction = 0.8
    """Addition: the fraction of novel samples made by copy-paste of shots onto base imagery."""
    overlay: Fraction | None = None
    """Addition: the fraction of those samples that first get one large shot, even on top of labels.
    Unset: from 0 to 0.7, as the base classes vary more in size."""
    rotate: Fraction = 0.4
    """Addition: the fraction of novel samples rotated by any angle."""
    object_px: PositiveFloat = 32
    """With no base classes: scenes are resampled so that a typical shot is at least this many px across."""
    segmenter: str = DEFAULT_SEGMENTER
    """The SAM 2.1 model whose masks refine the pseudo-labels, or `none`."""
    mining_rounds: NonNegativeInt = 2
    """Addition: the number of times that the model mines the training images for unlabelled novel objects."""
    mining_threshold: Fraction = 0.75
    """The minimum score of a mined pseudo-label, as a fraction of the mean of its class's ten best."""

    @model_validator(mode="wrap")
    @classmethod
    def _apply_presets(cls, explicit: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Fill in the defaults that `method`, `additions` and `keep_base` imply. They do not count as set."""
        if not isinstance(explicit, dict):
            return validate(explicit)
        values = METHODS.get(str(explicit.get("method")), {}) | explicit
        if "zoom" in values:
            values = {"adapt_zoom": False} | values
        if not values.get("additions", True):
            values = WITHOUT_ADDITIONS | values
        if not values.get("keep_base", True):
            values = WITHOUT_BASE_HEADS | values
        settings = validate(values)
        settings.model_fields_set.intersection_update(explicit)
        return settings

    @property
    def training_seed(self) -> int:
        """The seed for all randomness except shot sampling."""
        return self.seed if self.train_seed is None else self.train_seed

    def adapt_to_inputs(self, has_base_model: bool, has_base_classes: bool) -> Self:
        """Return the settings with the additions disabled whose base model or base classes are absent."""
        possible = {"keep_base": has_base_model and has_base_classes, "second_opinion": has_base_classes}
        disabled = {name: False for name, is_possible in possible.items() if not is_possible}
        defaults = FROM_EXAMPLES if self.learns_from_examples(has_base_classes) else {}
        return self.model_validate(defaults | self.model_dump(exclude_unset=True) | disabled)

    def learns_from_examples(self, has_base_classes: bool) -> bool:
        """Return whether the dense detector is trained, by the method of `find`."""
        return self.method in METHODS and self.partial_labels and not has_base_classes
