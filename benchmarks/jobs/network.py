"""The network's throughput relative to the hardware's peak, and the accuracy cost of its fast path."""

import sys

from benchmarks.harness import Bench, JobUnavailableError
from benchmarks.inputs.models import get_default_model, get_r50_model
from benchmarks.jobs.predict import get_grid, get_scene_size
from benchmarks.jobs.tile import get_scene


def compare_with_matmul(bench: Bench) -> None:
    """The detectors' GFLOP/s against a matrix multiplication's, in bf16 and fp32."""
    size_px = get_grid(bench)[0]
    models = (get_default_model(bench), get_r50_model(bench))
    scene = get_scene(bench, get_scene_size(bench))
    command = sys.executable, "-m", "benchmarks.network", size_px, scene, *models
    output = bench.time_command("all network measurements", command, repeat=False).output
    bench.add_note(
        f"One tile of {size_px} px, from pixels to boxes; square matrices of size {output['matrix_size']:,}."
    )
    for precision, matmul_gflops in output["matmul_gflops"].items():
        bench.add_metric(f"matrix multiplication, {precision}", matmul_gflops, " GFLOP/s")
        for model in output["models"]:
            name = f"`{model['name']}`, {precision}"
            seconds = model[precision]
            bench.add_metric(f"{name}: a tile of {model['gflop']:.3g} GFLOP", 1000 * seconds, " ms")
            bench.add_metric(
                f"{name}: fraction of matmul throughput", 100 * model["gflop"] / seconds / matmul_gflops, "%"
            )


def compare_precisions(bench: Bench) -> None:
    """One model's scores on its test set, on the fast path and in fp32."""
    if not bench.should_compare_precisions():
        raise JobUnavailableError("there is no fast path to compare.")
    command = "evaluate", "--model", get_default_model(bench)
    runs = (
        bench.time_stage("fsodkit evaluate", *command),
        bench.time_stage("fsodkit evaluate, fp32", *command, "--set=scan.precision=fp32"),
    )
    bench.add_note("{images:,} test {unit}s under `{protocol}`.".format(**runs[0].output))
    for group, metric in (("all", "ap50"), ("all", "ap"), ("novel", "ap50")):
        scores = [run.output["metrics"][group][metric] for run in runs]
        if None not in scores:
            for run, score in zip(runs, scores, strict=True):
                run.note += f"{run.note and ', '}{group}.{metric} {100 * score:.2f}"
            difference = 100 * abs(scores[0] - scores[1])
            bench.add_metric(f"{group}.{metric}, fast against fp32", difference, " points", max_value=0.5)
