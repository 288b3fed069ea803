import json

import numpy as np
import pytest
import shapely

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.formats.presets import find_preset
from fsodkit.formats.shot_lists import find_shot_list_files, read_shot_list
from fsodkit.structures.dataset import Dataset, Image, normalize_class_name
from fsodkit.structures.instances import Instances
from tests.label_files import coco, geotiff, layer, write

TRAIN = Dataset(
    tuple(Image(name, f"/data/{name}.jpg", 100, 80) for name in ("001", "002")),
    ("storage tank", "ship"),
    Instances.from_boxes(
        [[x, 0, x + 8, 8] for x in range(0, 80, 10)],
        image_indices=[0, 0, 0, 0, 0, 0, 1, 1],
        labels=[0, 0, 0, 0, 0, 1, 0, 1],
        ignore=[0, 0, 0, 0, 1, 0, 0, 0],
        ids=np.arange(11, 19),
    ),
)


def test_image_list_is_subsampled_to_k_by_seed_and_warns_of_shortfalls(tmp_path):
    write(tmp_path / "box_2shot_Storage-Tank_train.txt", "/someone/else/001.jpg")
    write(tmp_path / "box_2shot_ship_train.txt", "002 \r\n")
    write(tmp_path / "box_3shot_ship_train.txt", "001\n002\n")
    samples = [read_shot_list(tmp_path, TRAIN, 2, TRAIN.classes, seed) for seed in (0, *range(8))]
    assert samples[0][0].tolist() == samples[1][0].tolist()
    assert {len(ids) for ids, _ in samples} == {3}
    assert {id for ids, _ in samples for id in ids} == {11, 12, 13, 14, 18}
    assert samples[0][1] == [
        "storage tank: the shot list holds 4 objects; the seed picked 2",
        "ship: the shot list holds only 1 of 2 objects",
    ]


def test_exact_boxes_are_selected_and_a_missing_class_is_reported(tmp_path):
    lines = "image,label,xmin,ymin,xmax,ymax\n001.jpg,storage_tank,21,1,28,8\n002,storage_tank,60,0,68,8"
    ids, notes = read_shot_list(write(tmp_path / "shots.csv", lines), TRAIN, 2, TRAIN.classes, 5)
    assert (ids.tolist(), notes) == ([13, 17], ["ship: the shot list holds none of 2 objects"])


def test_exact_boxes_from_a_layer(tmp_path):
    scene = Image("a", str(geotiff(tmp_path / "a.tif")), 100, 80)
    train = Dataset((scene,), ("ship",), Instances.from_boxes([[0, 0, 9, 9], [20, 30, 30, 50]]))
    shots = layer(tmp_path / "shots.gpkg", [shapely.box(500_000, -10, 500_005, 0)], label=["ship"])
    assert read_shot_list(shots, train, 1, ["ship"], 0)[0].tolist() == [2]


def test_seed_selects_among_published_seed_directories(tmp_path):
    for directory, image, x in ((".", "001", 50), ("seed1", "002", 70)):
        document = coco({"bbox": [x, 0, 8, 8]}, images=[{"id": 1, "file_name": f"{image}.jpg"}])
        write(tmp_path / directory / "full_box_1shot_ship_trainval.json", document)
    assert [read_shot_list(tmp_path, TRAIN, 1, ["ship"], seed)[0].tolist() for seed in (0, 1)] == [[16], [18]]
    with pytest.raises(InputError, match="Name one of them"):
        read_shot_list(tmp_path, TRAIN, 1, ["ship"], 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("box_1shot_ship_train.txt", "009", "'009', not among the training scenes"),
        ("box_5shot_ship_train.txt", "001", r"no 1-shot list.*\[5\]"),
        ("box_1shot_cow_train.txt", "001", "contains no shot of 'ship'"),
        ("a.csv", "image,label,xmin,ymin,xmax,ymax\n001,ship,0,0,8,8", "has no labelled ship at"),
    ],
)
def test_mismatched_shot_list_is_rejected(tmp_path, name, text, message):
    write(tmp_path / name, text)
    with pytest.raises(InputError, match=message):
        read_shot_list(tmp_path, TRAIN, 1, ["ship"], 0)


def test_the_published_nwpu_lists(real_data):
    train = read_labels([real_data / "nwpu-vhr10"]).dataset
    lists = real_data / "nwpu-vhr10-lists"
    for k in (3, 5, 10, 20):
        ids, notes = read_shot_list(lists, train, k, train.classes, 0)
        shots = train.instances[np.isin(train.instances.ids, ids)]
        assert np.bincount(shots.labels).tolist() == [k, k, min(k, 16), *[k] * 7]
        assert ("storage tank: the shot list holds only 16 of 20 objects" in notes) == (k == 20)
        assert {train.images[i].id for i in shots.image_indices} <= set(
            (lists / "train.txt").read_text().split()
        )


@pytest.mark.parametrize(
    ("directory", "preset"), [("voc", "voc-1"), ("dior", "dior-pcnn-1"), ("nwpu-v2", "nwpu-v2-1")]
)
def test_the_published_lists_name_their_presets_classes(real_data, directory, preset):
    files = find_shot_list_files(real_data / "shot-lists" / directory, 3, 0)
    named = {
        normalize_class_name(file.stem.removeprefix("box_3shot_").removesuffix("_train")) for file in files
    }
    assert named == set(map(normalize_class_name, find_preset(preset).classes))


def test_the_published_coco_sample(real_data, tmp_path):
    document = json.loads((real_data / "shot-lists/coco-sample/bus.json").read_text())
    for image in document["images"]:  # The sample gives all its images one file name.
        image["file_name"] = f"{image['id']}.jpg"
    directory = write(tmp_path / "bus.json", document).parent
    train = read_labels((), directory / "bus.json").dataset
    assert read_shot_list(directory, train, 10, ["bus"], 0)[0].tolist() == list(range(1, 11))
    assert list(train.classes) == find_preset("coco").classes
