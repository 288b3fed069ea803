"""Benchmark results: their JSON schema and Markdown rendering."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class _Record(BaseModel):
    """A record whose JSON keys are its fields' aliases."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Run(_Record):
    """The measurements of one command, from process start to exit."""

    name: str
    seconds: float
    cpu_seconds: float
    peak_mb: float
    read_mb: float | None
    repeats: int = 1
    output: dict[str, Any] = Field({}, alias="said")
    """The JSON object on the last line of stdout."""
    note: str = ""


class Metric(_Record):
    """A ratio or a quantity, with optional target bounds."""

    name: str
    value: float | None
    """None if a required peer was not run."""
    unit: str
    min_value: float | None = Field(None, alias="at_least")
    max_value: float | None = Field(None, alias="at_most")

    @property
    def missed(self) -> bool:
        return self.value is not None and (
            (self.min_value is not None and self.value < self.min_value)
            or (self.max_value is not None and self.value > self.max_value)
        )


class JobResult(_Record):
    job: str
    hardware: str
    commit: str
    notes: list[str] = []
    runs: list[Run] = []
    metrics: list[Metric] = Field([], alias="figures")
    failed: bool = False


def _read_cpuinfo() -> str:
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.exists() else ""


def _list_gpus() -> list[str]:
    return _capture_stdout("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()


def has_bf16() -> bool:
    """Return whether bf16 is native, without the slow import of torch. Any GPU counts."""
    return bool(re.search("avx512_bf16|amx_bf16", _read_cpuinfo()) or _list_gpus())


def describe_hardware() -> str:
    model_match = re.search(r"model name\s*: (.*)", _read_cpuinfo())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    threads = os.environ.get("OMP_NUM_THREADS")
    parts = [
        model_match[1] if model_match else platform.processor(),
        f"{cores} cores",
        f"{memory_gb:.0f} GB",
        *(_list_gpus() or ["no GPU"]),
        "bf16" if has_bf16() else "no native bf16",
        f"{platform.system()} on {platform.machine()}",
        f"Python {platform.python_version()}",
        *(f"{name} {version(name)}" for name in ("torch", "torchvision", "rasterio")),
        *([f"OMP_NUM_THREADS={threads}"] if threads else []),
    ]
    return ", ".join(parts)


def get_commit() -> str:
    return (
        _capture_stdout("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
        or "unknown"
    )


def _capture_stdout(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return ""


def render_markdown(results: Sequence[JobResult], *, check_targets: bool) -> str:
    """Return a table of all metrics and their targets, then a table of commands per job."""
    machines = list(dict.fromkeys(result.hardware for result in results))
    metrics = [
        _format_metric_row(result.job, metric, check_targets)
        for result in results
        for metric in result.metrics
    ]
    blocks = [f"Hardware: {'; or '.join(machines)}."]
    if not check_targets:
        blocks.append("Smoke run: the timings are not meaningful and targets are not checked.")
    if metrics:
        blocks.append(_render_table(("Job", "Metric", "Result", "Target", "Met"), metrics))
    for result in results:
        hardware_suffix = f" on {result.hardware}" * (len(machines) > 1)
        blocks += [
            f"### {result.job}",
            " ".join([*result.notes, f"Commit {result.commit}{hardware_suffix}."]),
        ]
        if result.runs:
            header = "Command", "Time, s", "CPU, s", "Peak, MB", "Runs", "Notes"
            blocks.append(_render_table(header, map(_format_run_row, result.runs)))
    return "\n\n".join(blocks)


def _format_metric_row(job: str, metric: Metric, check_targets: bool) -> list[str]:
    limits = ("≥", metric.min_value), ("≤", metric.max_value)
    target = ", ".join(f"{sign} {limit:,g}{metric.unit}" for sign, limit in limits if limit is not None)
    if metric.value is None:
        return [job, metric.name, "not run", target, ""]
    met = ("**no**" if metric.missed else "yes") if target and check_targets else ""
    return [job, metric.name, _format_number(metric.value) + metric.unit, target, met]


def _format_run_row(run: Run) -> list[str]:
    return [
        run.name,
        *map(_format_number, (run.seconds, run.cpu_seconds, run.peak_mb)),
        str(run.repeats),
        run.note,
    ]


def _format_number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
