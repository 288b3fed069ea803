"""Four flat scenes of coloured squares, and the settings of a network that is just big enough for them."""

import numpy as np
import rasterio
from rasterio.transform import Affine

COLOURS = {"ship": (230, 30, 30), "bâteau": (30, 30, 230)}
WIDTH = 256
HEIGHT = 160
SIDE = 32
TEST_SCENES = ("c", "d")


def sets(*settings):
    """Return a `--set` argument for each of `settings`."""
    return [part for setting in settings for part in ("--set", setting)]


SMALL_VIEWS = sets("crop=64", "batch=2")
SMALL_DETECTOR = sets("detector.channels=16", "detector.hidden=16", "detector.proposals=200")


def write_squares(folder):
    """Returns the arguments of `prepare-splits`. Each scene has two squares of each class."""
    (folder / "scenes").mkdir(parents=True)
    rows = ["image,label,xmin,ymin,xmax,ymax"]
    for scene_index, scene in enumerate("abcd"):
        pixels = np.full((HEIGHT, WIDTH, 3), 100, np.uint8)
        for square_index, name in enumerate([*COLOURS] * 2):
            x = 12 + 60 * square_index + 3 * scene_index
            y = 16 + 29 * ((square_index + scene_index) % 4)
            pixels[y : y + SIDE, x : x + SIDE] = COLOURS[name]
            rows.append(f"{scene}.tif,{name},{x},{y},{x + SIDE},{y + SIDE}")
        georeference = {
            "crs": "EPSG:32631",
            "transform": Affine(0.5, 0, 500_000 + 1000 * scene_index, 0, -0.5, 5e6),
        }
        path = folder / "scenes" / f"{scene}.tif"
        with rasterio.open(
            path, "w", "GTiff", WIDTH, HEIGHT, 3, dtype="uint8", compress="deflate", **georeference
        ) as raster:
            raster.write(pixels.transpose(2, 0, 1))
    (folder / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    (folder / "test.txt").write_text("\n".join(TEST_SCENES))
    split = ["--novel", "bâteau", "--test-list", folder / "test.txt"]
    return [folder / "scenes", "--labels", folder / "labels.csv", *split]
