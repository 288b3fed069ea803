"""From a pipeline to the steps that it needs, each once. Nothing here touches data."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fsodkit.errors import InputError
from fsodkit.formats.presets import find_preset
from fsodkit.pipeline.file import Pipeline
from fsodkit.pipeline.stages import STAGES, Stage
from fsodkit.settings.base import Settings
from fsodkit.settings.load import merge_tables, validate_settings
from fsodkit.settings.pipeline import AxisValue, RunKey, StageTables, TableSettings
from fsodkit.settings.prepare_splits import PrepareSplitsSettings

MAX_RUNS = 10_000
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Step:
    """One call of a stage."""

    number: int
    stage: Stage
    settings: Settings
    files: dict[str, Any]
    options: dict[str, str]
    """Its other plain arguments."""
    inputs: dict[str, int]
    """The number of the step that gives each argument."""
    explicit_settings: dict[str, Any]
    """Its table, with the placeholders filled."""


@dataclass(frozen=True)
class Run:
    """One variant at one point of the matrix."""

    key: RunKey
    steps: dict[str, Step]
    """By stage name."""


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    """In the order that they run."""
    runs: list[Run]
    table: TableSettings


def make_plan(pipeline: Pipeline, variants: Sequence[str] = (), device: str | None = None) -> Plan:
    """Check every setting of every run. `variants` limits the plan to those named."""
    settings = pipeline.settings
    names = list(settings.variants) or [pipeline.path.stem]
    if unknown := set(variants) - set(names):
        raise InputError(f"{pipeline.path} has no variant {min(unknown)!r}. It has: {'; '.join(names)}.")
    names = [name for name in names if name in variants or not variants]
    if (count := len(names) * math.prod(map(len, settings.matrix.values()))) > MAX_RUNS:
        raise InputError(f"{pipeline.path} has {count:,} runs, over the limit of {MAX_RUNS:,}. Split it up.")

    steps: dict[str, Step] = {}
    runs = [
        _plan_run(
            pipeline,
            RunKey(variant=name, values=dict(zip(settings.matrix, point, strict=True))),
            device,
            steps,
        )
        for point in itertools.product(*settings.matrix.values())
        for name in names
    ]
    used = {step.stage.name for step in steps.values()}
    for name, table in merge_tables(*pipeline.overrides).items():
        if table and name not in used:
            raise InputError(
                f"--set changes {name}, which no run has. Leave that out, or add --set {name}=true."
            )
    _check_axes_have_effect(pipeline, runs)
    return Plan(list(steps.values()), runs, settings.table)


def describe_run(key: RunKey) -> str:
    return ", ".join([key.variant, *(f"{axis}={value}" for axis, value in key.values.items())])


def _plan_run(pipeline: Pipeline, run_key: RunKey, device: str | None, steps: dict[str, Step]) -> Run:
    """Adds to `steps` those that no earlier run has."""
    location = f"{pipeline.path} ({describe_run(run_key)})"
    tables, dropped = _merge_stage_tables(pipeline, run_key)
    names: dict[str, AxisValue] = dict(run_key.values)
    names |= {
        name: str(_substitute_placeholders(path, run_key.values, location))
        for name, path in pipeline.settings.paths.items()
    }
    run_steps: dict[str, Step] = {}
    latest: dict[str, int] = {}
    for stage in (stage for stage in STAGES.values() if stage.name in tables):
        stage_location = f"[{stage.name}] of {location}"
        explicit_settings = _substitute_placeholders(tables[stage.name], names, stage_location)
        files = _collect_files(stage, explicit_settings, stage_location)
        values = {
            key: value
            for key, value in explicit_settings.items()
            if key not in stage.files + stage.file_lists
        }
        options: dict[str, str] = {}
        if device and stage.uses_device:
            (values if stage.is_training else options)["device"] = device
        if stage.name == "finetune" and "base-train" in dropped and "model" not in files:
            options["model"] = "none"
        inputs = _resolve_inputs(
            [argument for argument in stage.input_names if argument not in options | files],
            latest,
            stage_location,
        )
        settings = validate_settings(stage.settings, values, stage_location)
        if isinstance(settings, PrepareSplitsSettings) and settings.preset:
            find_preset(settings.preset)
        # What these two leave unstated follows the model that they are given.
        explicit_keys = sorted(settings.model_fields_set) if stage.name in ("finetune", "ttl") else []
        identity = repr((stage.name, settings.model_dump_json(), explicit_keys, files, inputs))
        step = Step(len(steps) + 1, stage, settings, files, options, inputs, explicit_settings)
        run_steps[stage.name] = steps.setdefault(identity, step)
        latest[stage.output_name] = run_steps[stage.name].number
    return Run(run_key, run_steps)


def _resolve_inputs(arguments: Sequence[str], latest: Mapping[str, int], location: str) -> dict[str, int]:
    for argument in arguments:
        if argument not in latest:
            producer = next(stage.name for stage in STAGES.values() if stage.output_name == argument)
            raise InputError(f"{location} has no {argument} to work on. Add a [{producer}] table.")
    return {argument: latest[argument] for argument in arguments}


def _merge_stage_tables(pipeline: Pipeline, key: RunKey) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """The table of each stage that this run has, and the stages that are set to false. Later layers win."""
    settings = pipeline.settings
    matching = [settings.when.get(axis, {}).get(str(value), {}) for axis, value in key.values.items()]
    layers: list[tuple[StageTables, bool]] = [
        (pipeline.stages, True),
        *((layer, False) for layer in matching),
        (settings.variants.get(key.variant, {}), True),
        *((layer, False) for layer in pipeline.overrides),
    ]
    tables: dict[str, dict[str, Any]] = {name: {} for name in STAGES}
    running: dict[str, bool] = {"evaluate": True}
    for layer, table_adds_stage in layers:
        for name, entry in layer.items():
            if isinstance(entry, bool):
                running[name] = entry
            else:
                tables[name] = merge_tables(tables[name], entry)
                running |= {name: True} if table_adds_stage else {}
    if not running["evaluate"]:
        raise InputError(f"{pipeline.path}: every run ends with evaluate. Remove evaluate = false.")
    dropped = {name for name, runs in running.items() if not runs}
    return {name: tables[name] for name in running.keys() - dropped}, dropped


def _substitute_placeholders(value: Any, names: Mapping[str, AxisValue], location: str) -> Any:
    """Replace each `{name}`. Text that is one placeholder and nothing else takes the value's type."""
    if isinstance(value, dict):
        return {key: _substitute_placeholders(inner, names, location) for key, inner in value.items()}
    if isinstance(value, list):
        return [_substitute_placeholders(inner, names, location) for inner in value]
    if not isinstance(value, str):
        return value
    if unknown := [name for name in _PLACEHOLDER.findall(value) if name not in names]:
        raise InputError(f"{location}: {value!r} uses {{{unknown[0]}}}. Define it in [matrix] or [paths].")
    full_match = _PLACEHOLDER.fullmatch(value)
    return names[full_match[1]] if full_match else _PLACEHOLDER.sub(lambda match: str(names[match[1]]), value)


def _collect_files(stage: Stage, table: Mapping[str, Any], location: str) -> dict[str, Any]:
    """An empty path is no path, so that a variant or `--set` can take one away."""
    files: dict[str, Any] = {}
    for key in (key for key in stage.file_lists + stage.files if table.get(key, "") not in ("", [])):
        is_list = key in stage.file_lists
        paths = table[key] if is_list and isinstance(table[key], list) else [table[key]]
        if not all(isinstance(path, str) for path in paths):
            raise InputError(f"{location}: {key} = {table[key]!r} is not a path. Write it in quotes.")
        paths = [*map(os.path.expanduser, paths)]  # a Path would take a slash from a URL
        files[key] = paths if is_list else paths[0]
    if "sources" in stage.file_lists and "sources" not in files:
        raise InputError(f'{location} names no data. Add a line like sources = "path/to/dataset".')
    return files


def _check_axes_have_effect(pipeline: Pipeline, runs: list[Run]) -> None:
    """An axis that changes nothing would fill the table with copies, or show a spread of zero."""
    for axis, values in pipeline.settings.matrix.items():
        final_steps: dict[AxisValue, list[int]] = {value: [] for value in values}
        for run in runs:
            final_steps[run.key.values[axis]].append(run.steps["evaluate"].number)
        for first, second in itertools.combinations(values, 2):
            if final_steps[first] == final_steps[second]:
                raise InputError(
                    f"{pipeline.path}: {axis} = {first!r} and {axis} = {second!r} give the same runs. Use "
                    f'"{{{axis}}}" in a stage\'s table, or choose one value: --set matrix.{axis}={first}.'
                )
