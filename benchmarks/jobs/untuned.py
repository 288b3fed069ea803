"""Every command on input shapes that it was not tuned on, and on ten times the area."""

from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.inputs.imagery import write_dense_tile, write_images, write_mosaic
from benchmarks.inputs.models import (
    build_split_command,
    get_default_model,
    get_detector_options,
    get_sample_options,
)
from benchmarks.jobs import predict, tile
from benchmarks.results import Run


def _get_inputs(bench: Bench) -> dict[str, Path]:
    nwpu = bench.nwpu
    count = bench.select_size(1000, smoke=16)
    objects = bench.select_size(2000, smoke=50)
    inputs = {
        "one image of 512 px": bench.get_input(write_images, nwpu, count=1, size_px=512),
        f"{count:,} images of 256 px": bench.get_input(write_images, nwpu, count=count, size_px=256),
        f"a tile with {objects:,} objects": bench.get_input(write_dense_tile, nwpu, objects=objects),
    }
    for scene_type, name, (width, height) in (
        (
            "striped",
            "striped TIFF",
            bench.select_size((10_000, 10_000), short=(8000, 1500), smoke=(900, 512)),
        ),
        ("png", "PNG", bench.select_size((20_000, 20_000), short=(20_000, 1500), smoke=(900, 512))),
        ("16-bit", "16-bit scene", bench.select_size((10_000, 10_000), short=(3000, 3000), smoke=(900, 512))),
    ):
        directory = bench.get_input(write_mosaic, nwpu, width=width, height=height, scene_type=scene_type)
        inputs[f"a {name} of {width:,} × {height:,} px"] = directory
    return inputs


def time_detection(bench: Bench) -> None:
    """`prepare-splits`, `tile`, `predict` and `evaluate` on six unusual inputs."""
    model = get_default_model(bench)
    detections_path = bench.scratch / "detections.csv"
    for name, directory in _get_inputs(bench).items():
        workspace = bench.scratch / directory.name
        bench.time_stage(f"prepare-splits, {name}", *build_split_command(directory), workspace=workspace)
        _count_tiles(bench.time_stage(f"tile, {name}", "tile", workspace=workspace))
        options = "--min-score=0", "--overwrite"
        predict.time_predict(
            bench, f"predict, {name}", directory / "images", model, *options, output_path=detections_path
        )
        files = ["--detections", detections_path, "--truth", directory / "labels.csv"]
        files += ["--images", directory / "images"]
        bench.time_stage(f"evaluate, {name}", "evaluate", *files, workspace=workspace)


def time_training(bench: Bench) -> None:
    """A few steps of `base-train`, `finetune` and `ttl` on the same inputs."""
    steps = bench.select_size(20, short=4, smoke=1)
    detector = get_detector_options(bench)
    inputs = {
        name: (bench.build_artifact(*build_split_command(directory)), directory)
        for name, directory in _get_inputs(bench).items()
    }
    bench.add_note(f"{steps} steps each, with one shot and no mining rounds.")
    for name, (data, directory) in list(inputs.items())[: bench.select_size(None, smoke=1)]:
        for stage, *args in (
            ("base-train", "--data", data, *detector, *get_sample_options(bench)),
            ("finetune", "--data", data, "--shots=1", "--set=mining_rounds=0", *get_sample_options(bench)),
            ("ttl", directory / "images", "--set=sure=none"),
        ):
            command = stage, *args, f"--set=steps={steps}"
            run = bench.time_stage(f"{stage}, {name}", *command, workspace=bench.scratch / directory.name)
            run.note = f"{run.output['seconds_per_step']:.2f} s per step"


def measure_scaling(bench: Bench) -> None:
    """Time and memory of `tile` and `predict` at ten times the area."""
    model = get_default_model(bench)
    scenes = {
        stage: {size_px: tile.get_scene(bench, size_px) for size_px in (round(large / 10**0.5), large)}
        for stage, large in (("tile", tile.get_scene_size(bench)), ("predict", predict.get_scene_size(bench)))
    }
    for stage, paths in scenes.items():
        small, large = (
            predict.time_predict(bench, f"predict, {size_px:,} px", path, model)
            if stage == "predict"
            else _count_tiles(bench.time_stage(f"tile, {size_px:,} px", "tile", path))
            for size_px, path in paths.items()
        )
        bench.add_ratio(f"time of {stage} at ten times the area", large.seconds, small.seconds, max_value=12)
        bench.add_ratio(
            f"memory of {stage} at ten times the area", large.peak_mb, small.peak_mb, max_value=1.25
        )


def _count_tiles(run: Run) -> Run:
    run.note = f"{run.output['tiles']:,} tiles"
    return run
