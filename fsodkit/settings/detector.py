"""Detector architecture settings and their named presets."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fsodkit.settings.base import Settings

Objectness = Literal["dense", "sampled"]

SAMPLED_PROPOSAL_COUNT = 1000
"""Faster R-CNN's number of proposals in prediction."""
_ANCHORS = {
    "proposer": "anchors",
    "pool_samples": 2,
    "class_boxes": True,
    "classifier": "linear",
    "rois": 512,
    "train_proposals": 1000,
    "proposals": SAMPLED_PROPOSAL_COUNT,
}
_FPN = _ANCHORS | {"channels": 256, "strides": (4, 8, 16, 32, 64), "neck_norm": False, "hidden": 1024}
_C4 = _ANCHORS | {
    "neck": "c4",
    "strides": (16,),
    "frozen_stride": 8,
    "affine": True,
    "proposer_gradient": 0.0,
    "box_gradient": 0.75,
    "train_proposals": 2000,
}
DETECTORS: dict[str, dict[str, Any]] = {
    "light": {},
    "r50-fpn": _FPN | {"backbone": "resnet50.tv_in1k"},
    "r101-fpn": _FPN | {"backbone": "resnet101.tv_in1k"},
    "r101-c4": _C4 | {"backbone": "resnet101.tv_in1k"},
}


class DetectorSettings(Settings):
    """The detector's architecture. `name` selects a preset for the other settings."""

    name: Literal["light", "r50-fpn", "r101-fpn", "r101-c4"] = "light"
    """The preset that supplies defaults for the settings below; the defaults shown are those of `light`."""
    backbone: str = "convnext_pico.d1_in1k"
    """A timm model."""
    frozen_stride: int = Field(4, ge=0)
    """The backbone's stages up to this stride are never trained."""
    neck: Literal["fpn", "c4"] = "fpn"
    """A feature pyramid, or the stride-16 map with the backbone's last stage as the box head."""
    strides: tuple[Literal[4, 8, 16, 32, 64], ...] = Field((8, 16, 32), min_length=1)
    """The strides of the pyramid's levels."""
    channels: PositiveInt = 128
    """The number of channels in each pyramid level."""
    neck_norm: bool = True
    """Normalise each position of the pyramid's inputs, to remove the backbone's activation scale."""
    proposer: Literal["points", "anchors"] = "points"
    """Anchor-free proposals, or Faster R-CNN's anchors."""
    objectness: Objectness = "dense"
    """With `points`. `dense`: every point trains, and objectness limits the proposals and multiplies the
    score. `sampled`, as anchors always are: 256 train, and the top 1,000 are scored by class probability."""
    novel_proposer: bool = False
    """A second RPN for the novel classes; `finetune` sets it."""
    train_proposals: PositiveInt = 96
    """Proposals that an RPN keeps for a training sample."""
    proposals: PositiveInt = 4000
    """Proposals that an RPN keeps in prediction, for each 800 × 800 px."""
    rois: PositiveInt = 48
    """RoIs of a sample that train the box head, a quarter of them foreground."""
    pool_samples: PositiveInt = 1
    """Samples along each side of a RoIAlign bin."""
    hidden: PositiveInt = 512
    """The width of the box head's two layers."""
    classifier: Literal["cosine", "linear"] = "cosine"
    """The box head's last layer."""
    class_boxes: bool = False
    """A box regressor for each class instead of one for all."""
    oriented_labels: tuple[int, ...] = Field((), exclude_if=lambda labels: not labels)
    """The classes for which the box head also regresses an oriented box; training sets it."""
    affine: bool = False
    """DeFRCN's learned scale and shift ahead of each head."""
    proposer_gradient: float = Field(1, ge=0)
    """The fraction of the proposal loss's gradient that reaches the features."""
    box_gradient: float = Field(1, ge=0)
    """The fraction of the box head's gradient that reaches the features."""
    calibration: bool = False
    """DeFRCN's prototype calibration of novel scores; `finetune` sets it."""
    similarity_weight: float = Field(0.5, ge=0, le=1)
    """With `second_opinion`, the weight of the similarity in a novel score; `finetune` sets it."""
    odds_factor: PositiveFloat = Field(1, exclude_if=lambda factor: factor == 1)
    """Multiplies the odds of each score, so that the default threshold suits it; `base-train` sets it."""
    short_side: PositiveInt | None = None
    """Resize every image to this short side, as is done for VOC and COCO photographs."""

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, explicit: Any) -> Any:
        if not isinstance(explicit, dict):
            return explicit
        defaults = {"proposals": SAMPLED_PROPOSAL_COUNT} if explicit.get("objectness") == "sampled" else {}
        return defaults | DETECTORS.get(str(explicit.get("name")), {}) | explicit

    @model_validator(mode="after")
    def _check_consistency(self) -> DetectorSettings:
        if list(self.strides) != sorted(set(self.strides)):
            raise ValueError("strides must be strictly increasing")
        if self.neck == "c4" and self.strides != (16,):
            raise ValueError("a c4 neck has strides = [16]")
        return self
