"""The bodies of the page's requests."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel

from fsodkit.review.detections import MIN_SCORE
from fsodkit.review.features import Box, Role
from fsodkit.settings.count import MAX_PLOTS
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import normalize_class_name


def _check_class_name(name: str) -> str:
    if not name.isprintable() or not normalize_class_name(name):
        raise ValueError("expected printable text other than spaces and underscores")
    return name


ClassName = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=100), AfterValidator(_check_class_name)
]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, alias_generator=to_camel)


class NewFeature(_Request):
    role: Role
    box: Box
    label: str = ""


class EditRequest(_Request):
    add: list[NewFeature] = []
    remove: list[tuple[Role, int]] = []


class ClassRequest(_Request):
    name: ClassName
    old_name: str | None = None


class ThresholdRequest(_Request):
    min_score: float = Field(ge=MIN_SCORE, le=1)


class Area(_Request):
    image: int
    box: Box


class ProposalRequest(_Request):
    skipped: list[Area] = Field([], max_length=1000)


class SampleRequest(_Request):
    plot_count: int = Field(ge=2, le=MAX_PLOTS)


class PlotRequest(_Request):
    is_checked: bool


class ExportRequest(_Request):
    suffix: Literal[".gpkg", ".geojson", ".csv"]
    geometry: Geometry = "box"
