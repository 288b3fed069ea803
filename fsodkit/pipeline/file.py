"""Finding and reading a pipeline file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsodkit
from fsodkit.errors import InputError
from fsodkit.evaluation.gates import GROUPS, METRICS
from fsodkit.pipeline.stages import STAGES
from fsodkit.settings.load import merge_tables, parse_overrides, read_toml, validate_settings
from fsodkit.settings.pipeline import PipelineSettings, StageTables


@dataclass(frozen=True)
class Pipeline:
    path: Path
    settings: PipelineSettings
    stages: StageTables
    """The file's top-level stage tables."""
    overrides: list[StageTables]
    """What each `--set` says of stages. They are applied last, so that they reach every variant."""


def list_bundled_pipelines() -> dict[str, Path]:
    """By name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(fsodkit.__file__).parent
    directory = package / "pipelines" if (package / "pipelines").is_dir() else package.parent / "pipelines"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def find_pipeline(name: str | Path) -> Path:
    """A file; failing that, a shipped pipeline, named as `nwpu`, `nwpu.toml` or `pipelines/nwpu.toml`."""
    path = Path(name).expanduser()
    bundled = list_bundled_pipelines()
    if path.is_file():
        return path
    stem = path.as_posix().removeprefix("pipelines/").removesuffix(".toml")
    if stem not in bundled:
        raise InputError(
            f"There is no pipeline file {name}. Give a TOML file, or one of the shipped pipelines: "
            f"{', '.join(bundled)}."
        )
    return bundled[stem]


def read_pipeline(name: str | Path, sets: Sequence[str] = ()) -> Pipeline:
    """Read and validate the pipeline file or bundled pipeline `name`, with `KEY=VALUE` overrides `sets`."""
    path = find_pipeline(name)
    stages, rest = _split_stage_tables(read_toml(path), str(path))
    parts = [_split_stage_tables(parse_overrides([item]), "--set") for item in sets]
    overrides = [part[0] for part in parts]
    changes = merge_tables(*(part[1] for part in parts))
    for section in ("paths", "variants"):
        _check_changed_names(section, changes, rest, path)
    settings = validate_settings(
        PipelineSettings, merge_tables(rest, changes), f"{path} and --set" if changes else str(path)
    )
    if clash := settings.paths.keys() & settings.matrix.keys():
        raise InputError(f"{path}: {min(clash)!r} is in both [paths] and [matrix]. Rename one.")
    for variant, tables in settings.variants.items():
        _check_stage_names(tables, f"{path}, variant {variant!r}")
    for axis, by_value in settings.when.items():
        if axis not in settings.matrix:
            raise InputError(f"{path}: [when.{axis}] names no axis of [matrix]. Add the axis, or rename it.")
        for value, tables in by_value.items():
            _check_stage_names(tables, f"{path}, [when.{axis}.{value}]")
    _check_metrics(settings.table.metrics, path)
    return Pipeline(path, settings, stages, overrides)


def _split_stage_tables(document: dict[str, Any], location: str) -> tuple[StageTables, dict[str, Any]]:
    """The stages' tables, and the rest."""
    sections = PipelineSettings.model_fields
    stages = {key: value for key, value in document.items() if key not in sections}
    for key, value in stages.items():
        if key not in STAGES or not isinstance(value, dict | bool):
            raise InputError(
                f"{location}: {key!r} is not a table of a pipeline. Start a key with one of "
                f"{', '.join([*STAGES, *sections])}, as in finetune.steps or paths.data."
            )
    return stages, {key: value for key, value in document.items() if key in sections}


def _check_stage_names(tables: StageTables, location: str) -> None:
    if unknown := tables.keys() - STAGES.keys():
        raise InputError(f"{location}: {min(unknown)!r} is not a stage. The stages are {', '.join(STAGES)}.")


def _check_metrics(names: Sequence[str], path: Path) -> None:
    for name in names:
        group, _, metric = name.rpartition(".")
        if metric not in METRICS or not (group in GROUPS or group.startswith("classes.")):
            raise InputError(
                f"{path}, [table]: {name!r} is not a metric. Write it like novel.ap50, from "
                f"{', '.join(GROUPS)} or classes.NAME, and one of {', '.join(METRICS)}."
            )


def _check_changed_names(section: str, changes: dict[str, Any], document: dict[str, Any], path: Path) -> None:
    """A misspelt name in `--set` would otherwise add a path that nothing uses, or a row."""
    changed = changes.get(section, {})
    declared = document.get(section, {})
    if (
        isinstance(changed, dict)
        and isinstance(declared, dict)
        and (unknown := changed.keys() - declared.keys())
    ):
        raise InputError(
            f"--set: {path} has no {section}.{min(unknown)}. "
            f"Its {section} are: {', '.join(declared) or 'none'}."
        )
