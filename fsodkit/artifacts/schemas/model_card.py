"""What a `model` artifact says about itself, readable without torch."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError, model_validator

from fsodkit.artifacts.store import Artifact
from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import AlphaMode, BandLayout, InputSpec, Scaling, count_channels
from fsodkit.settings.detector import DetectorSettings

CARD_FILE = "model.json"


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    detector: DetectorSettings
    dense: bool = False
    """Whether it is the one-stage detector of `find`, which takes only its backbone from `detector`."""
    base_heads: DetectorSettings | None = None
    """The base model's settings, if its heads are kept to answer for the base classes."""
    second_opinion: bool = False
    classes: tuple[str, ...]
    """In the order of the classifier's rows: base classes, then novel."""
    novel: tuple[str, ...] = ()
    resolution_m: PositiveFloat | None = None
    """Ground metres a pixel of the training scenes, if they were georeferenced."""
    scale: PositiveFloat = 1
    """Model pixels a scene pixel, at that resolution."""
    bands: tuple[int, ...] | None = None
    """The three display bands and any extra bands, or one band. None selects red, green and blue."""
    alpha: AlphaMode = "auto"
    """What a band tagged alpha was taken for in training."""
    band_layouts: tuple[BandLayout, ...] = ()
    """The band layouts of the training scenes, most frequent first."""
    scaling: Scaling = "percentile"
    """The stretch used in training. A card without this key was trained with `percentile`."""
    overhead: bool = True
    """Whether its imagery has no upright direction."""
    min_score: float = 0.65
    """The default threshold of `predict`."""
    object_px: float
    """The median side of the training objects, in model pixels."""
    largest_px: float
    """The longest side among them."""
    learned_from_test: bool = False
    """Whether `ttl` has seen the test images (never their labels)."""
    groups: tuple[ModelCard, ...] = ()
    """If classes were added to a model, a card for each class group, oldest first. Each has its own weights.
    The first reports all its classes, and each other its novel classes. The fields above are then those of
    the last group, except that `classes` and `novel` span the groups and `min_score` is the first's."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.groups and self.classes != _list_reported_classes(self.groups):
            raise ValueError("classes differs from the classes of groups")
        return self

    @classmethod
    def from_groups(cls, groups: Sequence[ModelCard]) -> ModelCard:
        """Return the card of the model that consists of `groups`."""
        if len(groups) == 1:
            return groups[0]
        changes = {
            "classes": _list_reported_classes(groups),
            "novel": tuple(name for group in groups for name in group.novel),
            "min_score": groups[0].min_score,
            "groups": tuple(groups),
        }
        return groups[-1].model_copy(update=changes)

    def list_groups(self) -> tuple[ModelCard, ...]:
        """Return `groups`, or this card if it is the only group."""
        return self.groups or (self,)

    @property
    def latest_group(self) -> ModelCard:
        """The group that was trained last, to which the stored shots belong."""
        return self.list_groups()[-1]

    def get_group_classes(self, index: int) -> tuple[str, ...]:
        """Return the classes that the group `index` reports."""
        group = self.list_groups()[index]
        return group.novel if index else group.classes

    @property
    def channel_count(self) -> int:
        """The number of channels in the model's input."""
        return count_channels(self.bands)

    @property
    def oriented_classes(self) -> tuple[str, ...]:
        """The classes whose detections have a learned oriented box as their polygon."""
        if self.groups:
            return tuple(
                name
                for index, group in enumerate(self.groups)
                for name in self.get_group_classes(index)
                if name in group.oriented_classes
            )
        labels = self.detector.oriented_labels + (self.base_heads.oriented_labels if self.base_heads else ())
        return tuple(name for label, name in enumerate(self.classes) if label in labels)

    @property
    def input_spec(self) -> InputSpec:
        """The preprocessing that the model was trained with."""
        return InputSpec(
            bands=self.bands,
            channel_count=self.channel_count,
            band_layouts=self.band_layouts,
            alpha=self.alpha,
            scaling=self.scaling,
        )


def _list_reported_classes(groups: Sequence[ModelCard]) -> tuple[str, ...]:
    return (*groups[0].classes, *(name for group in groups[1:] for name in group.novel))


def read_card(model: Artifact) -> ModelCard:
    try:
        return ModelCard.model_validate_json(model.file(CARD_FILE).read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{model.path / CARD_FILE} is damaged ({error}). Copy the model again.") from error
