"""The latency of commands that have no work to do."""

import re
import shutil
import sys

from benchmarks.harness import FSODKIT, Bench, JobFailedError, run_command
from benchmarks.inputs.imagery import write_images
from benchmarks.inputs.models import get_default_model, get_detector_options, get_sample_options, get_splits
from benchmarks.inputs.workspace import write_artifacts
from benchmarks.jobs.tile import get_scene, get_scene_size


def time_help_and_reuse(bench: Bench) -> None:
    """`--help`, and stages that are reused."""
    path = get_scene(bench, get_scene_size(bench))
    small_dataset = bench.get_input(write_images, bench.nwpu, count=1, size_px=512)
    stages = (
        ("tile", path),
        (
            "base-train",
            "--data",
            get_splits(bench),
            "--steps=1",
            *get_detector_options(bench),
            *get_sample_options(bench),
        ),
        ("predict", small_dataset / "images", "--model", get_default_model(bench)),
    )
    bench.add_note(f"The scene of `tile` is a file of {path.stat().st_size / 1e6:,.0f} MB.")
    bench.add_metric(
        "time of --help",
        bench.time_command("fsodkit --help", [*FSODKIT, "--help"]).seconds,
        " s",
        max_value=0.3,
    )
    _assert_torch_not_imported("--help")
    for stage in stages:
        args = *stage, "-w", bench.scratch / "workspace", "--json"
        run_command([*FSODKIT, *args])
        _assert_torch_not_imported(*args)
        run = bench.time_command(f"fsodkit {stage[0]}, reused", [*FSODKIT, *args])
        if not run.output["reused"]:
            raise JobFailedError(f"{stage[0]} was not reused.")
        run.output = {}
        run.note = "" if run.read_mb is None else f"read {run.read_mb:.0f} MB, Python's modules included"
        bench.add_metric(f"time of {stage[0]}, reused", run.seconds, " s", max_value=1)


def _assert_torch_not_imported(*args: object) -> None:
    imports = run_command([sys.executable, "-X", "importtime", *FSODKIT[1:], *args]).stderr
    if re.search(r"\|\s+torch$", imports, re.MULTILINE):
        raise JobFailedError(f"`fsodkit {args[0]}` imported torch with no work to do.")


def time_large_workspace(bench: Bench) -> None:
    """A workspace of 1,000 artifacts."""
    count = bench.select_size(1000, smoke=10)
    cached_workspace = bench.get_input(write_artifacts, count=count)
    small_dataset = bench.get_input(write_images, bench.nwpu, count=1, size_px=512)
    workspace = shutil.copytree(cached_workspace, bench.scratch / "workspace")
    bench.add_note(f"A workspace of {count:,} artifacts.")
    for name in ("fsodkit tile, one small image", "the same, reused"):
        run = bench.time_stage(name, "tile", small_dataset / "images", workspace=workspace)
    bench.add_metric("time of tile, reused", run.seconds, " s", max_value=1)
    for command in ("list", f"show model:v{count}", "verify", "prune"):
        bench.time_command(f"fsodkit {command}", [*FSODKIT, *command.split(), "-w", workspace], repeat=False)
