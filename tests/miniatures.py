"""Generated miniatures of the benchmarks, laid out as they are downloaded.

Each class has `per_class` objects in every image set. `shots/` (for COCO, `cocosplit/seed0/`) has lists in
the published form for 1, 2, 3 and 5 shots.
"""

import colorsys
import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from fsodkit.formats.presets import find_preset
from fsodkit.formats.readers.isaid import COLOURS

SIDE = 128
CELL = 32
SHOTS = (1, 2, 3, 5)
PRESETS = {
    "nwpu": "nwpu-1",
    "nwpu-v2": "nwpu-v2-1",
    "dior": "dior-fsodm",
    "isaid": "isaid-1",
    "isaid-masks": "isaid-1",
    "dota": "dota-1",
    "voc": "voc-1",
    "coco": "coco",
}


@dataclass
class AnnotatedImage:
    stem: str
    objects: list[tuple[str, tuple[int, int, int, int]]]
    """Class names and continuous, zero-based boxes."""

    def save(self, path, fill, background=(70, 80, 60)):
        image = Image.new("RGB", (SIDE, SIDE), background)
        for number, (name, (x0, y0, x1, y1)) in enumerate(self.objects):
            ImageDraw.Draw(image).rectangle((x0, y0, x1 - 1, y1 - 1), fill(number, name))
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


class Miniature:
    def __init__(self, directory, classes, per_class):
        self.folder = directory
        self.classes = classes
        self.per_class = per_class
        self.random = random.Random(0)
        self.images = []

    def write_images(self, directory, stem, suffix=".jpg"):
        """Write images that cycle through the classes, one per grid cell. `stem` formats the image number."""
        cells = [(x, y) for y in range(0, SIDE, CELL) for x in range(0, SIDE, CELL)]
        names = self.classes * self.per_class
        written = []
        objects_per_image = min(len(cells), len(self.classes))
        for start in range(0, len(names), objects_per_image):
            boxes = [self._sample_box(*cell) for cell in self.random.sample(cells, objects_per_image)]
            number = len(self.images) + len(written) + 1
            written.append(AnnotatedImage(stem.format(number), list(zip(names[start:], boxes, strict=False))))
            written[-1].save(self.folder / directory / f"{written[-1].stem}{suffix}", self._get_colour)
        self.images += written
        return written

    def _sample_box(self, x, y):
        left, top, right, bottom = (self.random.randint(2, 7) for _ in range(4))
        return x + left, y + top, x + CELL - right, y + CELL - bottom

    def _get_colour(self, _, name):
        hue = self.classes.index(name) / len(self.classes)
        return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.9, 1))

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text, encoding="utf-8")

    def write_list(self, path, images):
        self.write(path, "".join(f"{image.stem}\n" for image in images))

    def write_xml(self, directory, images):
        for image in images:
            objects = "".join(
                f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
                f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
                for name, (x0, y0, x1, y1) in image.objects
            )
            size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
            header = f"<annotation><filename>{image.stem}.jpg</filename>{size}\n"
            self.write(f"{directory}/{image.stem}.xml", f"{header}{objects}</annotation>\n")

    def write_coco(self, path, images, suffix=".jpg", classes=None, sizes=True, class_name=None):
        ids = {name: id for id, name in enumerate(classes or self.classes, 1)}
        size = {"width": SIDE, "height": SIDE} if sizes else {}
        numbered = [(self.images.index(image), image) for image in images]
        annotations = [
            {"image_id": id, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
            | {"segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]], "area": (x1 - x0) * (y1 - y0)}
            for id, image in numbered
            for name, (x0, y0, x1, y1) in image.objects
            if class_name in (None, name)
        ]
        document = {
            "images": [{"id": id, "file_name": image.stem + suffix, **size} for id, image in numbered],
            "categories": [{"id": id, "name": name} for name, id in ids.items()],
            "annotations": [{"id": id, **annotation} for id, annotation in enumerate(annotations)],
        }
        self.write(path, json.dumps(document))

    def list_shots(self, images):
        for name in self.classes:
            class_images = [image for image in images if name in dict(image.objects)]
            yield from ((k, name, class_images[:k]) for k in SHOTS)

    def write_shots(self, images):
        for k, name, class_images in self.list_shots(images):
            self.write_list(
                f"shots/benchmark_{k}shot/box_{k}shot_{name.replace(' ', '-')}_train.txt", class_images
            )


def _write_nwpu(miniature):
    """There are no official lists; `train.txt` and `test.txt` stand for the ones that people publish."""
    train, test = (miniature.write_images("positive image set", "{:03}") for _ in range(2))
    for image in miniature.images:
        lines = (
            f"({x0:3},{y0:3}),({x1:3},{y1:3}),{miniature.classes.index(name) + 1} \n"
            for name, (x0, y0, x1, y1) in image.objects
        )
        miniature.write(f"ground truth/{image.stem}.txt", "".join(lines))
    AnnotatedImage("001", []).save(miniature.folder / "negative image set/001.jpg", None)
    miniature.write_list("train.txt", train)
    miniature.write_list("test.txt", test)
    miniature.write_shots(train)


def _write_voc_year(miniature, root, stem, sets):
    written = {name: miniature.write_images(f"{root}JPEGImages", stem) for name in sets}
    for name, images in written.items():
        miniature.write_xml(f"{root}Annotations", images)
        miniature.write_list(f"{root}ImageSets/Main/{name}.txt", images)
    return written["trainval"]


def _write_nwpu_v2(miniature):
    miniature.write_shots(_write_voc_year(miniature, "", "{:06}", ("trainval", "test")))


def _write_voc(miniature):
    miniature.write_shots(_write_voc_year(miniature, "VOC2007/", "{:06}", ("trainval", "test")))
    _write_voc_year(miniature, "VOC2012/", "2008_{:06}", ("trainval",))


def _write_dior(miniature):
    for name, directory in (("train", "trainval"), ("val", "trainval"), ("test", "test")):
        images = miniature.write_images(f"JPEGImages-{directory}", "{:05}")
        miniature.write_list(f"ImageSets/Main/{name}.txt", images)
        miniature.write_xml("Annotations/Horizontal Bounding Boxes", images)
        miniature.write_xml("Annotations/Oriented Bounding Boxes", images)
        if name == "train":
            miniature.write_shots(images)


def _write_isaid(miniature):
    """As in the real files, val numbers the classes differently, and neither gives image sizes."""
    for name, classes in (("train", miniature.classes), ("val", miniature.classes[::-1])):
        images = miniature.write_images(f"{name}/images", "P{:04}", ".png")
        miniature.write_coco(f"{name}/Annotations/iSAID_{name}.json", images, ".png", classes, sizes=False)


def _write_isaid_masks(miniature):
    fills = {"id": lambda number, _: (number + 1, 10, 0), "color": lambda _, name: COLOURS[name]}
    for name in ("train", "val"):
        for image in miniature.write_images(f"{name}/images", "P{:04}", ".png"):
            for mask, fill in fills.items():
                path = miniature.folder / f"{name}/images/{image.stem}_instance_{mask}_RGB.png"
                image.save(path, fill, (0, 0, 0))


def _write_dota(miniature):
    """Each label is the diamond inscribed in its box, so that oriented boxes are learned."""
    for name in ("train", "val"):
        for image in miniature.write_images(f"{name}/images", "P{:04}", ".png"):
            lines = ["imagesource:GoogleEarth", "gsd:null"]
            for label, (x0, y0, x1, y1) in image.objects:
                x = (x0 + x1) / 2
                y = (y0 + y1) / 2
                lines.append(f"{x} {y0} {x1} {y} {x} {y1} {x0} {y} {label} 0")
            miniature.write(f"{name}/labelTxt/{image.stem}.txt", "\n".join(lines))


def _write_coco(miniature):
    train = miniature.write_images("train2014", "COCO_train2014_{:012}")
    val = miniature.write_images("val2014", "COCO_val2014_{:012}")
    val_5k = miniature.write_images("val2014", "COCO_val2014_{:012}")
    miniature.write_coco("annotations/instances_train2014.json", train)
    miniature.write_coco("annotations/instances_val2014.json", val + val_5k)
    miniature.write_coco("cocosplit/datasplit/trainvalno5k.json", train + val)
    miniature.write_coco("cocosplit/datasplit/5k.json", val_5k)
    for k, name, class_images in miniature.list_shots(train):
        miniature.write_coco(
            f"cocosplit/seed0/full_box_{k}shot_{name}_trainval.json", class_images, class_name=name
        )


def write_miniature(name: str, directory: Path, per_class: int = 6) -> Path:
    """Write the dataset `name`, a key of `PRESETS`, in `directory / name`, and return that path."""
    writers = (
        _write_nwpu,
        _write_nwpu_v2,
        _write_dior,
        _write_isaid,
        _write_isaid_masks,
        _write_dota,
        _write_voc,
        _write_coco,
    )
    miniature = Miniature(Path(directory) / name, find_preset(PRESETS[name]).classes, per_class)
    dict(zip(PRESETS, writers, strict=True))[name](miniature)
    return miniature.folder
