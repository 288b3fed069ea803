"""`predict` against torchvision's R50-FPN, alone and in two slicers; and the seam merge in isolation."""

import sys
from pathlib import Path

from benchmarks.harness import Bench, JobFailedError
from benchmarks.inputs.imagery import write_images, write_mosaic
from benchmarks.inputs.models import R50, get_default_model, get_r50_model, get_weights
from benchmarks.jobs.tile import OVERLAP, SIZE, get_scene
from benchmarks.results import Run
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact


def get_grid(bench: Bench) -> tuple[int, int, int]:
    """Return the tile size and overlap in pixels, and the tile count per axis."""
    return bench.select_size((SIZE, OVERLAP, 10), smoke=(192, 48, 2))


def get_scene_size(bench: Bench) -> int:
    size, overlap, tiles_per_axis = get_grid(bench)
    return overlap + tiles_per_axis * (size - overlap)


def time_predict(
    bench: Bench, name: str, images: Path, model: Path, *options: object, output_path: Path | None = None
) -> Run:
    """Time `predict` with `--scale=1`, so that the model's training resolution causes no resampling."""
    output_options = "-o", output_path or bench.output_directory / "detections.gpkg"
    run = bench.time_stage(name, "predict", images, "--model", model, "--scale=1", *output_options, *options)
    summary = run.output
    run.note = f"{summary['windows']:,} windows, {summary['windows_per_second']:.3g} per second"
    run.note += f"; {summary['detections']:,} boxes"
    return run


def compare_with_peers(bench: Bench) -> None:
    """A scene of 100 tiles, against torchvision's R50-FPN: bare, in SAHI and in supervision."""
    size, overlap, tiles_per_axis = get_grid(bench)
    tile_count = tiles_per_axis**2
    measured_tile_count = bench.select_size(tiles_per_axis**2, short=8, smoke=2)
    path = get_scene(bench, get_scene_size(bench))
    default_model = get_default_model(bench)
    r50 = get_r50_model(bench)
    strip_width = overlap + measured_tile_count * (size - overlap)
    strip = bench.get_input(write_mosaic, bench.nwpu, width=strip_width, height=size) / "images"
    peer_arguments = get_weights(bench, R50), path, len(read_card(Artifact.open(r50)).classes), size, overlap
    bench.add_note(
        f"A scene of {get_scene_size(bench):,} px: {tile_count} tiles of {size} px that overlap by {overlap}."
    )
    if measured_tile_count < tile_count:
        bench.add_note(
            f"Each R50-FPN, fsodkit's too, ran on {measured_tile_count} of the {tile_count} tiles. "
            "Their ratios use the total time extrapolated from the measured rate, shown in the notes."
        )

    def estimate_total_seconds(
        run: Run, processed_count: int, seconds_per_tile: float, expected: int
    ) -> float:
        if processed_count != expected:
            raise JobFailedError(f"{run.name} processed {processed_count} tiles; expected {expected}.")
        seconds = run.seconds + (tile_count - processed_count) * seconds_per_tile
        run.note += f"; estimated {seconds:.0f} s for {tile_count}" * (processed_count < tile_count)
        return seconds

    def time_fsodkit(name: str, model: Path, *options: str, count: int = tile_count) -> float:
        options += f"--set=window={size}", f"--set=overlap={overlap}"
        run = time_predict(
            bench, f"fsodkit predict, {name}", path if count == tile_count else strip, model, *options
        )
        return estimate_total_seconds(run, run.output["windows"], 1 / run.output["windows_per_second"], count)

    def time_peer(package: str, name: str) -> float | None:
        max_tiles = measured_tile_count if measured_tile_count < tile_count else 0
        run = bench.time_peer(package, name, "stock_predict", package, *peer_arguments, max_tiles)
        if run is None:
            return None
        run.note = "{tiles} tiles, {seconds_per_tile:.2f} s and {proposals:,.0f} proposals each".format(
            **run.output
        )
        return estimate_total_seconds(
            run, run.output["tiles"], run.output["seconds_per_tile"], measured_tile_count
        )

    torchvision_seconds = time_peer("torchvision", "bare forward passes")
    sahi_seconds = time_peer("sahi", "get_sliced_prediction")
    supervision_seconds = time_peer("supervision", "InferenceSlicer")
    default_seconds = time_fsodkit("default detector", default_model)
    bench.add_ratio("speed, against bare R50-FPN", torchvision_seconds, default_seconds, min_value=4)
    bench.add_ratio("speed, against SAHI", sahi_seconds, default_seconds, min_value=5)
    bench.add_ratio("speed, against supervision", supervision_seconds, default_seconds)
    r50_seconds = time_fsodkit("R50-FPN", r50, count=measured_tile_count)
    bench.add_ratio("speed of R50-FPN, against SAHI", sahi_seconds, r50_seconds, min_value=2.5)
    if bench.should_compare_precisions():
        fp32_seconds = time_fsodkit("default detector, fp32", default_model, "--set=precision=fp32")
        bench.add_ratio("speed in fp32, against bare R50-FPN", torchvision_seconds, fp32_seconds)
        bench.add_ratio("speed in fp32, against SAHI", sahi_seconds, fp32_seconds)
        fp32_seconds = time_fsodkit("R50-FPN, fp32", r50, "--set=precision=fp32", count=measured_tile_count)
        bench.add_ratio("speed of R50-FPN in fp32, against SAHI", sahi_seconds, fp32_seconds)


def time_yolo(bench: Bench, slicer: str, path: Path) -> float | None:
    """Return the seconds of YOLO11n on the scene `path`, `bare` or in `sahi`; None if it is not installed."""
    run = bench.time_peer("ultralytics", f"YOLO11n, {slicer}", "yolo_predict", slicer, path, SIZE, OVERLAP)
    if run:
        run.note = f"{run.output['tiles']:,} tiles"
    return run and run.seconds


def compare_with_yolo(bench: Bench) -> None:
    """A 6,200 px scene with objects in every tile, against YOLO11n; and one small image."""
    path = get_scene(bench, bench.select_size(get_scene_size(bench), smoke=SIZE))
    model = get_default_model(bench)
    small_images = bench.get_input(write_images, bench.nwpu, count=1, size_px=512) / "images"
    peer_seconds = {slicer: time_yolo(bench, slicer, path) for slicer in ("bare", "sahi")}
    run = time_predict(bench, "fsodkit predict", path, model)
    for slicer, seconds in peer_seconds.items():
        bench.add_ratio(f"speed, against YOLO11n, {slicer}", seconds, run.seconds)
    output_path = bench.output_directory / "detections.csv"
    run = time_predict(
        bench, "fsodkit predict, one small image", small_images, model, output_path=output_path
    )
    bench.add_metric("time of one small image", run.seconds, " s", max_value=2.5)


def time_merge(bench: Bench) -> None:
    """The seam merge of 100,000 boxes."""
    command = sys.executable, "-m", "benchmarks.merge_boxes", bench.select_size(100_000, smoke=5000)
    run = bench.time_command("generate and merge", command)
    run.note = "{boxes:,} boxes from {windows} windows produced {objects:,} objects".format(**run.output)
    bench.add_metric(
        "time for 100,000 boxes", run.output["seconds"] * 100_000 / run.output["boxes"], " s", max_value=5
    )
