"""Fully labelled scenes for the `find` benchmark.

`find`'s defaults are tuned on the validation cases and measured on the test cases. They share no object.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import shapely

from fsodkit.formats.labels import read_labels
from fsodkit.structures.dataset import Dataset, Image, normalize_class_name
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_to_shapely

DATA = Path(os.environ.get("FSODKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")).resolve()


def load_subset(
    images: Sequence[str], labels: str | None, *classes: str, max_images: int | None = None
) -> Dataset:
    """Return the objects of `classes` on the first `max_images` images that contain any."""
    dataset = read_labels([DATA / image for image in images], labels and DATA / labels).dataset
    class_indices = [
        i
        for i, name in enumerate(dataset.classes)
        if normalize_class_name(name) in map(normalize_class_name, classes)
    ]
    instances = dataset.instances[np.isin(dataset.instances.labels, class_indices)]
    image_indices = np.unique(instances.image_indices)[:max_images]
    instances = instances[np.isin(instances.image_indices, image_indices)]
    return Dataset(
        tuple(dataset.images[i] for i in image_indices),
        tuple(dataset.classes[i] for i in class_indices),
        replace(
            instances,
            image_indices=image_indices.searchsorted(instances.image_indices),
            labels=np.searchsorted(class_indices, instances.labels),
        ),
    )


def load_dota(scene: str, *classes: str) -> Dataset:
    return load_subset([f"dota/images/{scene}.png"], f"dota/labelTxt/{scene}.txt", *classes)


def load_nwpu(name: str, max_images: int | None = None) -> Dataset:
    return load_subset(["nwpu-vhr10"], None, name, max_images=max_images)


def load_georeferenced(scene: str, labels: str, name: str) -> Dataset:
    return load_subset([f"geo-labelled/{scene}"], f"geo-labelled/{labels}", name)


def load_coco_case(name: str) -> Dataset:
    directory = DATA / "find-cases" / name
    return read_labels([directory / "images"], directory / "truth.json").dataset


def rotate_scene(scene: Dataset, directory: Path, degrees: float = 40) -> Dataset:
    """Rotate a scene with polygon labels by `degrees`, so that the boxes of adjacent objects overlap."""
    image = scene.images[0]
    path = directory / "slanted.png"
    rotated = (
        PIL.Image.open(image.path).convert("RGB").rotate(degrees, PIL.Image.Resampling.BICUBIC, expand=True)
    )
    rotated.save(path)
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    centre = np.array([image.width, image.height]) / 2
    new_centre = np.array(rotated.size) / 2
    geometries = convert_to_shapely(scene.instances)
    shapes = np.where(geometries.astype(bool), geometries, shapely.box(*scene.instances.boxes.T))
    shapes = shapely.transform(shapes, lambda xy: (xy - centre) @ [[cos, -sin], [sin, cos]] + new_centre)
    instances = Instances.from_boxes(shapely.bounds(shapes), labels=scene.instances.labels)
    return Dataset((Image("slanted", str(path), *rotated.size),), scene.classes, instances)


Case = Callable[[Path], Dataset]
"""Takes a directory for generated files and returns the ground truth."""

_COCO_CASES = (
    *("boats", "trucks", "planes", "thermal", "sar-ships", "roofs"),
    *("conifers", "sheep", "waterfowl", "craters", "turbines"),
)
TEST: dict[str, Case] = {
    "marina": lambda _: load_dota("P0706", "ship"),
    "vehicles": lambda _: load_subset(["isaid/train", "isaid/val"], None, "large vehicle", "small vehicle"),
    "airplanes": lambda _: load_nwpu("airplane", 40),
    "tanks": lambda _: load_nwpu("storage tank"),
    "trees": lambda _: load_georeferenced("trees/OSBS_029.tif", "trees/OSBS_029.csv", "tree"),
    "buildings": lambda _: load_georeferenced(
        "buildings/sample_geotiff.tif", "buildings/geotiff_labels.geojson", "object"
    ),
    **{name: lambda _, name=name: load_coco_case(name) for name in _COCO_CASES},
}
VALIDATION: dict[str, Case] = {
    "buses": lambda _: load_dota("P1888", "large vehicle"),
    "slanted-buses": lambda directory: rotate_scene(load_dota("P1888", "large vehicle"), directory),
    "cars": lambda _: load_nwpu("vehicle", 12),
    "courts": lambda _: load_nwpu("tennis court", 12),
    "ships": lambda _: load_nwpu("ship", 15),
    "bridges": lambda _: load_nwpu("bridge", 25),
}
