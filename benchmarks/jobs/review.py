"""The review page on a very large scene."""

import sys
from pathlib import Path

import rasterio

from benchmarks.harness import Bench, JobUnavailableError
from benchmarks.jobs.tile import get_scene
lazy from benchmarks.review_driver import CHROMIUM


def link_with_overviews(directory: Path, scene: Path, size_px: int) -> None:
    """Link `scene` into `directory`, and build its overviews in an `.ovr` file there."""
    link = directory / scene.name
    link.symlink_to(scene)
    factors = [2**level for level in range(1, (size_px // 256).bit_length())]
    with (
        rasterio.Env(TIFF_USE_OVR=True, COMPRESS_OVERVIEW="ZSTD", ZSTD_LEVEL_OVERVIEW=1),
        rasterio.open(link, "r+") as raster,
    ):
        raster.build_overviews(factors)


def time_page(bench: Bench) -> None:
    """The first view and an edit, on a 30,000 px, 16-bit scene with 100,000 detections."""
    if CHROMIUM is None:
        raise JobUnavailableError("Chromium is not on PATH.")
    size_px, count = bench.select_size((30_000, 100_000), smoke=(1400, 200))
    plain = get_scene(bench, size_px, "16-bit")
    with_overviews = bench.get_input(link_with_overviews, plain, size_px=size_px) / plain.name
    bench.add_note(
        f"A 4-band, 16-bit scene of {size_px:,} px with {count:,} detections, in headless Chromium."
    )
    for name, scene in (("with overviews", with_overviews), ("no overviews", plain)):
        command = sys.executable, "-m", "benchmarks.review_page", scene, bench.output_directory, count
        output = bench.time_command(f"fsodkit review, {name}", command, repeat=False).output
        bench.add_metric(f"{name}: from the command to its URL", output["startup_s"], " s")
        bench.add_metric(f"{name}: first view", output["first_view_s"], " s", max_value=3)
        bench.add_metric(f"{name}: median edit", output["median_edit_ms"], " ms", max_value=100)
        bench.add_metric(f"{name}: slowest edit", output["max_edit_ms"], " ms")
