"""The benchmark harness: cached inputs, timed commands and recorded metrics."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.peers.environment import PeerEnvironment
from benchmarks.results import JobResult, Metric, Run, has_bf16

ROOT = Path(__file__).parents[1]
FSODKIT = (sys.executable, "-m", "fsodkit")

_MAX_REPEATS = 3
_REPEAT_THRESHOLD_SECONDS = 5


class JobFailedError(Exception):
    """A command failed or produced an incorrect result."""


class JobUnavailableError(Exception):
    """A dataset or hardware feature that the job requires is missing."""


class InputsReady(Exception):
    """Raised at a job's first timed command under `--inputs-only`, so a job builds its inputs first."""


@dataclass(frozen=True)
class Options:
    work: Path
    data: Path
    model: Path | None
    size: Literal["full", "short", "smoke"]
    inputs_only: bool = False
    dota: Path | None = None


@dataclass
class Bench:
    """The context of one job."""

    options: Options
    scratch: Path
    """Deleted when the job ends."""
    result: JobResult

    @property
    def smoke(self) -> bool:
        return self.options.size == "smoke"

    @property
    def peers(self) -> PeerEnvironment:
        return PeerEnvironment(self.options.work / "peers")

    @property
    def output_directory(self) -> Path:
        """The workspace or output directory of a timed command; emptied before each repetition."""
        return self.scratch / "out"

    @property
    def nwpu(self) -> Path:
        directory = self.options.data / "nwpu-vhr10"
        if not directory.is_dir():
            raise JobUnavailableError(
                "NWPU VHR-10 is missing. Put it in FSODKIT_TEST_DATA (or --data) as `nwpu-vhr10`."
            )
        return directory

    def select_size[T](self, full: T, *, smoke: T, short: T | None = None) -> T:
        """Return the value for the selected run size. `short` defaults to `full`."""
        return {"full": full, "short": full if short is None else short, "smoke": smoke}[self.options.size]

    def should_compare_precisions(self) -> bool:
        """Return whether to time fp32 separately: in a smoke run, or if bf16 is native."""
        if not (has_fast_path := self.smoke or has_bf16()):
            self.add_note("No native bf16, so no second precision was timed.")
        return has_fast_path

    def get_input(self, write: Callable[..., None], *sources: Path, **parameters: Any) -> Path:
        """Return the directory of `write(directory, *sources, **parameters)`, cached by `parameters`."""
        name = "-".join([write.__name__, *(f"{key}_{value}" for key, value in sorted(parameters.items()))])
        directory = self.options.work / "inputs" / name
        if not directory.exists():
            log(f"  building {name}")
            staging_directory = self.scratch / name
            staging_directory.mkdir()
            write(staging_directory, *sources, **parameters)
            directory.parent.mkdir(exist_ok=True)
            staging_directory.rename(directory)
        return directory

    def build_artifact(self, *args: object) -> Path:
        """Run the stage `args` untimed, in a persistent workspace, and return its artifact's path."""
        workspace = self.options.work / "inputs" / ("smoke-workspace" if self.smoke else "workspace")
        log(f"  {args[0]}, untimed")
        return Path(run_command([*FSODKIT, *args, "-w", workspace]).stdout.strip())

    def time_command(self, name: str, command: Sequence[object], *, repeat: bool = True) -> Run:
        """Run and record `command`. With `repeat`, a fast one runs three times and the median is recorded."""
        if self.options.inputs_only:
            raise InputsReady
        runs = [self._run_once(name, command)]
        if repeat and not self.smoke and runs[0].seconds < _REPEAT_THRESHOLD_SECONDS:
            runs += [self._run_once(name, command) for _ in range(_MAX_REPEATS - 1)]
        run = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
        run.repeats = len(runs)
        log(f"  {name}: {run.seconds:.2f} s, {run.peak_mb:.0f} MB")
        self.result.runs.append(run)
        return run

    def time_stage(self, name: str, *args: object, workspace: Path | None = None) -> Run:
        """Time a stage in an empty workspace, or once in `workspace`. The run's `output` is its summary."""
        command = [*FSODKIT, *args, "-w", workspace or self.output_directory / "workspace", "--json"]
        run = self.time_command(name, command, repeat=workspace is None)
        run.output = run.output["summary"] | {key: run.output[key] for key in ("artifact", "reused")}
        run.output.pop("scenes", None)  # one record per image
        return run

    def time_peer(self, package: str, name: str, script: str, *args: object) -> Run | None:
        """Time `peers/<script>.py`; None if `package` is not installed."""
        version = self.peers.version(package)
        if version is None:
            self.add_note(f"Not run: {package} is not installed (see --install-peers).")
            return None
        command = [self.peers.python, "-m", f"benchmarks.peers.{script}", *args]
        return self.time_command(f"{package} {version}{name and ', '}{name}", command)

    def add_note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def add_metric(self, name: str, value: float | None, unit: str, **target: float) -> None:
        """Record `value` in `unit`. `target` may hold `min_value` and `max_value`."""
        self.result.metrics.append(Metric(name=name, value=value, unit=unit, **target))

    def add_ratio(
        self, name: str, numerator: float | None, denominator: float | None, **target: float
    ) -> None:
        """Record `numerator / denominator`, or "not run" if either is None."""
        self.add_metric(
            name, None if numerator is None or denominator is None else numerator / denominator, "×", **target
        )

    def _run_once(self, name: str, command: Sequence[object]) -> Run:
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir()
        measurements_path = self.scratch / "measured.json"
        launcher = sys.executable, "-I", "-S", ROOT / "benchmarks" / "measure.py", measurements_path
        last_line = run_command([*launcher, *command], name).stdout.strip().rpartition("\n")[2]
        output = json.loads(last_line) if last_line.startswith("{") else {}
        return Run(name=name, output=output, **json.loads(measurements_path.read_text()))


def run_command(command: Sequence[object], name: str = "A command") -> subprocess.CompletedProcess[str]:
    """Run `command` in the repository root. Raise `JobFailedError` on a non-zero exit status."""
    process = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        log(" ".join(process.args), process.stderr[-2000:])
        raise JobFailedError(f"{name} exited with {process.returncode}.")
    return process


def log(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr, flush=True)
