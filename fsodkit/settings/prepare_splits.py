"""Settings of `prepare-splits`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fsodkit.settings.base import Settings

LabelFormat = Literal[
    "coco", "csv", "cvat", "dota", "isaid", "label-studio", "labelme", "nwpu", "vector", "voc", "yolo"
]
UnlabelledPolicy = Literal["auto", "background", "skip"]

DEFAULT_TEST_FRACTION = 0.25


class PrepareSplitsSettings(Settings):
    """Settings of `prepare_splits`: the class split, the scene split and how labels are read."""

    preset: str | None = None
    """A published benchmark, such as `nwpu-1`: its classes, novel classes, image sets and scoring."""
    novel: tuple[str, ...] = ()
    """The few-shot classes, whatever their case and separators. The others are base classes."""
    test_fraction: float | None = Field(None, ge=0, lt=1)
    """The fraction of scenes sampled for testing. Unset: the test list, the preset's or the dataset's own
    set, or a quarter."""
    validation_fraction: float | None = Field(None, gt=0, lt=1)
    """Exclude the test scenes, and evaluate on this fraction of the training scenes instead."""
    seed: int = Field(0, ge=0)
    """Seeds only the sampling of test and validation scenes."""
    label_format: LabelFormat | None = None
    """The label format. Unset: detected from the layout."""
    label_field: str | None = None
    """The field of a layer, or the column of a CSV, that holds the class. Unset: found by its name."""
    unlabelled: UnlabelledPolicy = "auto"
    """Images that the labels never mention are left out (`skip`) or kept as having no objects
    (`background`). `auto` keeps them for CSV, layers and YOLO, which have no entry for an empty image."""
    ignore_declared_size: bool = False
    """Accept labels that declare another width or height than their image has."""
    allow_empty_classes: bool = False
    """Accept a novel or preset class with no training object, as in a sample of a dataset."""

    @model_validator(mode="after")
    def _check_class_split(self) -> Self:
        if self.preset and self.novel:
            raise ValueError("a preset has its own novel classes; give either preset or novel")
        return self
