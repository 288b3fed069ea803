"""The speed of a training step."""

from benchmarks.harness import Bench
from benchmarks.inputs.imagery import write_samples
from benchmarks.inputs.models import (
    R50,
    build_r50_training_command,
    get_base_model,
    get_sample_options,
    get_weights,
)
from benchmarks.results import Run, has_bf16


def compare_with_peers(bench: Bench) -> None:
    """`base-train` of R50-FPN, against a bare loop over torchvision's."""
    steps, size_px, batch = bench.select_size((20, 384, 4), short=(5, 384, 4), smoke=(1, 128, 1))
    command = build_r50_training_command(bench, steps, size_px, batch)
    backbone = get_weights(bench, R50)
    arrays = bench.get_input(write_samples, bench.nwpu, count=steps * batch, size_px=size_px) / "samples.npz"
    bench.add_note(
        f"R50-FPN, {steps} steps of {batch} samples of {size_px} px. Throughput excludes start-up and saving."
    )

    def compute_throughput(run: Run | None) -> float | None:
        if run is None:
            return None
        images_per_second = batch / run.output["seconds_per_step"]
        run.note = f"{images_per_second:.2f} images per second"
        return images_per_second

    first_run = bench.time_stage("fsodkit base-train", *command)
    peer_arguments = "stock_train", backbone, arrays, len(first_run.output["classes"]), batch, steps
    fsodkit_throughput = compute_throughput(first_run)
    peer_throughput = compute_throughput(bench.time_peer("torchvision", "bare loop", *peer_arguments, "fp32"))
    bench.add_ratio(
        "images per second, against the bare loop", fsodkit_throughput, peer_throughput, min_value=2.5
    )
    if bench.should_compare_precisions():
        baseline = compute_throughput(
            bench.time_stage("fsodkit base-train, fp32", *command, "--set=precision=fp32")
        )
        bench.add_ratio("images per second in fp32, against the bare loop", baseline, peer_throughput)
    if has_bf16():  # emulated bf16 would be many times slower than the peer's fp32
        autocast = compute_throughput(
            bench.time_peer("torchvision", "bare loop under autocast", *peer_arguments, "bf16")
        )
        bench.add_ratio("images per second, against the loop under autocast", fsodkit_throughput, autocast)


def time_self_training(bench: Bench) -> None:
    """An ST-FSOD step, against a plain fine-tuning step."""
    steps, shots = bench.select_size((100, 10), short=(30, 10), smoke=(1, 1))
    command = "finetune", "--model", get_base_model(bench), f"--shots={shots}", f"--steps={steps}"
    command += "--set=mining_rounds=0", *get_sample_options(bench)
    bench.add_note(f"{steps} steps on the same samples and trainable parts, with no mining rounds.")
    baseline = bench.time_stage(
        "fsodkit finetune, no teachers", *command, "--set=st_rpn=false", "--set=st_bbh=false"
    )
    self_training_run = bench.time_stage("fsodkit finetune, ST-FSOD", *command)
    for run in (baseline, self_training_run):
        run.note = f"{run.output['seconds_per_step']:.3f} s per step"
    times = self_training_run.output["seconds_per_step"], baseline.output["seconds_per_step"]
    bench.add_ratio("time of an ST-FSOD step, against a plain one", *times, max_value=1.2)
