"""`tile` against gdal_retile.py and SAHI, and on a very large scene."""

import shutil
from pathlib import Path

from benchmarks.harness import Bench, run_command
from benchmarks.inputs.imagery import write_mosaic
from benchmarks.inputs.labels import write_rotated_rectangles
from benchmarks.results import Run

SIZE = 800
OVERLAP = 200


def get_scene_size(bench: Bench) -> int:
    return bench.select_size(10_000, smoke=1400)


def get_scene(bench: Bench, size_px: int, scene_type: str = "tiled") -> Path:
    dataset = bench.get_input(write_mosaic, bench.nwpu, width=size_px, height=size_px, scene_type=scene_type)
    return dataset / "images" / "scene.tif"


def compare_with_peers(bench: Bench) -> None:
    """A 10,000 px scene, against gdal_retile.py and SAHI."""
    size_px = get_scene_size(bench)
    path = get_scene(bench, size_px)
    bench.add_note(f"An RGB GeoTIFF of {size_px:,} px, in {SIZE} px tiles that overlap by {OVERLAP}.")
    command = "tile", path, "--size", SIZE, "--overlap", OVERLAP
    fsodkit_run = _record_output_size(bench, bench.time_stage("fsodkit tile", *command))
    deflate = _time_gdal_retile(bench, "DEFLATE", path, "-co", "COMPRESS=DEFLATE")
    same_codec = "-co COMPRESS=ZSTD -co ZSTD_LEVEL=1 -co PREDICTOR=2 -co INTERLEAVE=BAND -co BLOCKYSIZE=200"
    zstd = _time_gdal_retile(bench, "ZSTD with fsodkit's options", path, *same_codec.split())
    png = _record_output_size(
        bench, bench.time_stage("fsodkit tile --format png", *command, "--format", "png")
    )
    sahi = bench.time_peer(
        "sahi", "slice_image to PNG", "sahi_tile", path, bench.output_directory, SIZE, OVERLAP
    )
    sahi = sahi and _record_output_size(bench, sahi)

    bench.add_ratio(
        "speed, against gdal_retile.py", deflate and deflate.seconds, fsodkit_run.seconds, min_value=2.5
    )
    bench.add_ratio("speed, against SAHI", sahi and sahi.seconds, fsodkit_run.seconds, min_value=8)
    bench.add_ratio("memory, against SAHI", fsodkit_run.peak_mb, sahi and sahi.peak_mb, max_value=0.5)
    output_mb = fsodkit_run.output["mb"]
    bench.add_ratio(
        "size on disk, against gdal_retile.py", output_mb, deflate and deflate.output["mb"], max_value=1
    )
    bench.add_ratio("size on disk, against SAHI's PNG", output_mb, sahi and sahi.output["mb"])
    bench.add_ratio("speed, against gdal_retile.py, both ZSTD", zstd and zstd.seconds, fsodkit_run.seconds)
    bench.add_ratio("speed, against SAHI, both PNG", sahi and sahi.seconds, png.seconds)


def time_large_scene(bench: Bench) -> None:
    """A 30,000 px, 4-band, 16-bit scene with 100,000 labels. Needs 12 GB of disk."""
    size_px, count = bench.select_size((30_000, 100_000), smoke=(1400, 200))
    path = get_scene(bench, size_px, "16-bit")
    labels = bench.get_input(write_rotated_rectangles, count=count, size_px=size_px) / "labels.gpkg"
    bench.add_note(f"A 4-band, 16-bit scene of {size_px:,} px with {count:,} rotated rectangles.")
    run = _record_output_size(bench, bench.time_stage("fsodkit tile", "tile", path, "--labels", labels))
    bench.add_metric("time", run.seconds, " s")
    bench.add_metric("peak memory", run.peak_mb, " MB", max_value=1000)


def _time_gdal_retile(bench: Bench, name: str, path: Path, *options: str) -> Run | None:
    program = shutil.which("gdal_retile.py")
    if program is None:
        bench.add_note(
            "Not run: gdal_retile.py is not installed (Debian has it in gdal-bin and python3-gdal)."
        )
        return None
    version = run_command(["gdalinfo", "--version"]).stdout.partition(",")[0]
    grid_options = "-ps", SIZE, SIZE, "-overlap", OVERLAP
    command = [program, *grid_options, *options, "-targetDir", bench.output_directory, path]
    return _record_output_size(bench, bench.time_command(f"{version}, gdal_retile.py, {name}", command))


def _record_output_size(bench: Bench, run: Run) -> Run:
    """Add the size in MB and the tile count of the output directory to `run`."""
    files = [file for file in bench.output_directory.rglob("*") if file.is_file()]
    run.output["mb"] = sum(file.stat().st_size for file in files) / 1e6
    run.note = f"{sum(file.suffix in ('.tif', '.png') for file in files):,} tiles, {run.output['mb']:,.0f} MB"
    return run
