"""Corrupted annotation files give valid boxes or an InputError."""

import json
import random
import re

import pytest

from fsodkit.errors import InputError
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.image_sets import read_image_set
from fsodkit.formats.labels import read_labels
from fsodkit.formats.shot_lists import read_shot_list
from fsodkit.formats.writers.tables import read_coco_ids
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from tests.label_files import coco, voc, write_image

_SHAPES = (
    {"id": 1, "bbox": [1, 2, 30, 40], "area": 9, "iscrowd": 0, "segmentation": [[1, 2, 31, 2, 31, 42]]},
    {"segmentation": {"size": [80, 100], "counts": [81, 3, 7916]}, "score": 0.5},
)
_RING = {"type": "Polygon", "coordinates": [[[1, 2], [30, 2], [30, 40], [1, 2]]]}
_FEATURE = {"type": "Feature", "properties": {"label": "ship", "score": 0.5}, "geometry": _RING}
SAMPLES = {
    "nwpu": ("a.txt", "(10,20),(30,60),2\n(1,2),(3,4),10\n"),
    "dota": ("a.txt", "gsd:1\n10 20 30 20 30 60 10 60 ship 0\n"),
    "yolo": ("a.txt", "1 0.2 0.5 0.2 0.5\n0 0.1 0.1 0.5 0.1 0.5 0.5\n"),
    "voc": ("a.xml", voc(("ship", (11, 21, 30, 60), "<difficult>1</difficult>"))),
    "csv": ("a.csv", 'image;label;score;xmin;ymin;xmax;ymax\na.png;"ship";0,5;1;2;30;40\n'),
    "coco": ("a.json", json.dumps(coco(*_SHAPES, images=[{"id": 1, "file_name": "a.png", "width": 100}]))),
    "vector": ("a.geojson", json.dumps({"type": "FeatureCollection", "features": [_FEATURE]})),
}
INVALID_TOKENS = [
    *(
        "",
        "0",
        "-1",
        "1e999",
        "1e14",
        "9" * 400,
        "NaN",
        "null",
        "true",
        "[]",
        "{}",
        "[[]]",
        '""',
        '"x"',
        "1.5",
    ),
    *("\n", "\r", "\0", '"', ",", ";", "<", "&", "é", "²", "/", '"\\ud800"'),
]


BYTES = [b"\xff", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\xc3", b"\0\0", b"[" * 2000, b"x" * 140_000]
TRAIN = Dataset((Image("a", "/data/a.png", 100, 80),), ("ship",), Instances.from_boxes([[1, 2, 31, 42]]))


def generate_corruptions(text, seed, count=120):
    """Generate variants of `text` with one token or byte replaced, some of them truncated."""
    draw = random.Random(seed)
    data = text.encode()
    for _ in range(count):
        pattern = draw.choice([rb"[\d.]+", rb'"\w+"|\w+', rb"\[[^][]*\]|\{[^{}]*\}|\s", rb".", rb"^|$"])
        start, end = draw.choice([match.span() for match in re.finditer(pattern, data)] or [(0, 0)])
        replacement = draw.choice(INVALID_TOKENS).encode() if draw.random() < 0.8 else draw.choice(BYTES)
        yield data[:start] + replacement + (data[end:] if draw.random() < 0.9 else b"")


def read_corruptions(file, text, read):
    """The results of `read` on the corrupted variants that it accepts. It must accept the original."""
    file.write_text(text, encoding="utf-8")
    yield read()
    rejected = 0
    for data in generate_corruptions(text, f"{file.name} {text}"):
        file.write_bytes(data)
        try:
            yield read()
        except InputError as error:
            assert file.name in str(error)
            rejected += 1
    assert rejected


@pytest.mark.parametrize(
    ("name", "with_image"),
    [(name, True) for name in SAMPLES]
    + [(name, False) for name in SAMPLES if name not in ("yolo", "vector")],
)
def test_reader_raises_only_input_error(tmp_path, name, with_image):
    sources = [write_image(tmp_path / "a.png")] * with_image
    file = tmp_path / SAMPLES[name][0]
    text = SAMPLES[name][1]
    for labels in read_corruptions(file, text, lambda: read_labels(sources, file, label_format=name)):
        box = labels.dataset.instances.boxes
        assert (box[:, 2:] > box[:, :2]).all()
        assert not with_image or ((box >= 0) & (box <= (100, 80, 100, 80))).all()


@pytest.mark.parametrize("name", SAMPLES)
def test_format_detection_raises_nothing_but_input_error(tmp_path, name):
    sources = [write_image(tmp_path / "a.png")]
    file = tmp_path / SAMPLES[name][0]
    for labels in read_corruptions(file, SAMPLES[name][1], lambda: read_labels(sources, file)):
        assert (labels.dataset.instances.areas >= 0).all()


@pytest.mark.parametrize(
    ("name", "text"), [("data.yaml", "names:\n  0: ship\n  1: plane\n"), ("classes.txt", "ship\nplane\n")]
)
def test_corrupted_yolo_class_names(tmp_path, name, text):
    sources = [write_image(tmp_path / "a.png")]
    labels = tmp_path / "a.txt"
    labels.write_text(SAMPLES["yolo"][1])
    for read in read_corruptions(
        tmp_path / name, text, lambda: read_labels(sources, labels, label_format="yolo")
    ):
        assert all(isinstance(name, str) for name in read.dataset.classes)


@pytest.mark.parametrize(("name", "text"), [("test.txt", "a.png\n'b'\n"), ("test.json", SAMPLES["coco"][1])])
def test_corrupted_image_lists(tmp_path, name, text):
    file = tmp_path / name
    names = ImageMatcher.from_images(TRAIN.images)
    for images, _ in read_corruptions(file, text, lambda: read_image_set(file, names)):
        assert images <= {0}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("box_1shot_ship_train.txt", "/images/a.png\n"),
        ("full_box_1shot_ship_trainval.json", json.dumps(coco(_SHAPES[0]))),
        ("shots.csv", SAMPLES["csv"][1]),
    ],
)
def test_corrupted_shot_lists(tmp_path, name, text):
    file = tmp_path / name
    for ids, _ in read_corruptions(file, text, lambda: read_shot_list(file, TRAIN, 1, ["ship"], 0)):
        assert ids.tolist() == [1]


def test_corrupted_coco_ids(tmp_path):
    file = tmp_path / "ids.json"
    for ids in read_corruptions(file, SAMPLES["coco"][1], lambda: read_coco_ids(file, TRAIN)):
        assert (list(ids.images), list(ids.classes)) == (["/data/a.png"], ["ship"])
