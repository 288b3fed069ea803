"""`python -m benchmarks.count_scale`: the time and memory of `fsodkit count` on a large synthetic scene."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import shapely

from benchmarks.count import DETECTORS, Population, generate_clusters, simulate_detector
from fsodkit.formats.writers.vector import write_features

CRS = "EPSG:32631"
TRANSFORM = rasterio.Affine(0.3, 0, 500_000, 0, -0.3, 5_000_000)
BLOCK_PX = 512


def write_scene(path: Path, size: int) -> None:
    """Write a compressed one-band 16-bit scene with a nodata value and no overviews."""
    strip = np.tile(np.arange(1, size + 1, dtype=np.uint16) % 997 + 1, (1, BLOCK_PX, 1))
    layout = {
        "tiled": True,
        "blockxsize": BLOCK_PX,
        "blockysize": BLOCK_PX,
        "compress": "zstd",
        "zstd_level": 1,
    }
    with rasterio.open(path, "w", "GTiff", size, size, 1, CRS, TRANSFORM, "uint16", 0, **layout) as raster:
        for y in range(0, size, BLOCK_PX):
            raster.write(strip[:, : size - y], window=((y, min(y + BLOCK_PX, size)), (0, size)))


def write_boxes(path: Path, boxes_px: np.ndarray) -> None:
    polygons = shapely.transform(shapely.box(*boxes_px.T), lambda xy: np.transpose(TRANSFORM @ xy.T))
    write_features(path, path.stem, polygons, {"label": np.full(len(polygons), "tree", object)}, CRS)


def create_boxes(population: Population) -> np.ndarray:
    return np.tile(population.centres, 2) + np.array([-1, -1, 1, 1]) * population.object_size / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a directory outside the checkout")
    parser.add_argument("--size", type=int, default=30_000, help="of the scene, in pixels")
    parser.add_argument("--objects", type=int, default=150_000)
    args = parser.parse_args()
    work = args.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    truth = generate_clusters(rng, args.objects, args.size)
    write_scene(work / "scene.tif", args.size)
    write_boxes(work / "found.gpkg", create_boxes(simulate_detector(truth, DETECTORS["clustered"], rng)))
    write_boxes(work / "checked.gpkg", create_boxes(truth))
    corners = np.mgrid[0:10, 0:10].reshape(2, -1).T * args.size / 10
    write_boxes(work / "zones.gpkg", np.hstack([corners, corners + args.size / 10]))
    for flags in (
        "--zones zones.gpkg",
        "--images scene.tif --sample 30 -o plots.gpkg --overwrite",
        "--images scene.tif --plots plots.gpkg --truth checked.gpkg --zones zones.gpkg",
    ):
        command = [
            sys.executable,
            "-m",
            "fsodkit",
            "count",
            "found.gpkg",
            *flags.split(),
            "--json",
            "-q",
            "--force",
        ]
        measure = [sys.executable, Path(__file__).with_name("measure.py"), "measured.json"]
        output = subprocess.run([*measure, *command], cwd=work, stdout=subprocess.PIPE, check=True).stdout
        measured = json.loads((work / "measured.json").read_text())
        print(json.dumps({"flags": flags, **measured, **json.loads(output)["counts"]["tree"]}), flush=True)


if __name__ == "__main__":
    main()
