"""The schema of a pipeline file. Each stage's table is validated by that stage's settings class."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictFloat, StrictInt, StrictStr, field_validator

from fsodkit.settings.base import Settings

AxisValue = StrictInt | StrictFloat | StrictStr
StageTables = dict[str, dict[str, Any] | bool]
"""By stage name: a table of files and settings, or whether the stage runs."""


class TableSettings(Settings):
    """The `[table]` section of a pipeline file: the columns of the results table."""

    title: str = ""
    """The table's caption."""
    metrics: tuple[str, ...] = Field(("novel.ap50", "base.ap50"), min_length=1)
    """The metrics shown, named as in `evaluate --json`, such as `all.ap` or `classes.ship.ap50`."""
    timing: tuple[Literal["seconds_per_step", "tiles_per_second"], ...] = ()
    """Columns for the time of a step in the last training stage, and for the speed of prediction."""


class PipelineSettings(Settings):
    """The sections of a pipeline file that do not belong to a stage."""

    paths: dict[str, str] = Field(default_factory=dict)
    """Named data paths, for use as `{name}`."""
    matrix: dict[str, Annotated[tuple[AxisValue, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Each axis's values, for use as `{axis}`. Every combination runs."""
    when: dict[str, dict[str, StageTables]] = Field(default_factory=dict)
    """By axis, then by value: changes to the stages for that value alone."""
    variants: dict[str, StageTables] = Field(default_factory=dict)
    """The table's rows: each one's changes to the stages."""
    table: TableSettings = Field(default_factory=TableSettings)

    @field_validator("matrix", mode="before")
    @classmethod
    def _wrap_scalars(cls, matrix: Any) -> Any:
        if not isinstance(matrix, dict):
            return matrix
        return {axis: values if isinstance(values, list) else [values] for axis, values in matrix.items()}

    @field_validator("matrix")
    @classmethod
    def _check_unique_values(
        cls, matrix: dict[str, tuple[AxisValue, ...]]
    ) -> dict[str, tuple[AxisValue, ...]]:
        for axis, values in matrix.items():
            if len(set(values)) < len(values):
                raise ValueError(f"{axis} has a value twice, which would count one run as two")
        return matrix


class RunKey(Settings):
    """The variant and matrix values that identify a run."""

    variant: str
    values: dict[str, AxisValue]
    """The value of each matrix axis."""


class ResultsSettings(Settings):
    """The settings stored with a `results` artifact."""

    table: TableSettings
    places: tuple[RunKey, ...]
    """The run key of each input evaluation, in input order."""
