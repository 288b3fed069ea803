import json

import numpy as np
import pytest

from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.formats.presets import load_presets
from fsodkit.formats.shot_lists import read_shot_list
from fsodkit.structures.shapely_conversion import convert_to_shapely
from tests.label_files import coco, geotiff, rows, write, write_image
from tests.miniatures import PRESETS, write_miniature

HEADER = "image,xmin,ymin,xmax,ymax,label\n"
LABEL_ROWS = "".join(f"s{n},1,1,9,9,Storage_Tank\ns{n},20,20,40,40,ship\n" for n in range(8))


@pytest.fixture
def dataset_directory(tmp_path):
    for n in range(8):
        write_image(tmp_path / f"data/s{n}.png")
    return write(tmp_path / "data/boxes.csv", HEADER + LABEL_ROWS).parent


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("miniatures")
    return {name: write_miniature(name, directory, per_class=2) for name in PRESETS}


def read_scene_ids(result, subset):
    return [image.id for image in read_splits(result.path).filter_subset(subset).images]


def test_counts_are_printed_and_recorded(cli, dataset_directory):
    result = cli("prepare-splits", dataset_directory, "--novel", "storage-tank", "--json")
    summary = result.json["summary"]
    assert (summary["novel"], summary["base"], summary["unit"]) == (["Storage_Tank"], ["ship"], "scene")
    assert summary["counts"] == {"ship": {"train": 6, "test": 2}, "Storage_Tank": {"train": 6, "test": 2}}
    assert "Storage_Tank novel 6 2" in " ".join(result.stderr.split())


def test_random_split_depends_on_seed_but_not_labels(cli, dataset_directory):
    first = cli("prepare-splits", dataset_directory, "--novel", "ship")
    other_seed = cli("prepare-splits", dataset_directory, "--novel", "ship", "--seed", 1)
    assert read_scene_ids(first, "test") != read_scene_ids(other_seed, "test")
    assert (
        read_splits(first.path).instances.ids.tolist() == read_splits(other_seed.path).instances.ids.tolist()
    )
    assert cli("prepare-splits", dataset_directory, "--novel", "ship").path == first.path
    write(dataset_directory / "boxes.csv", HEADER + f"{read_scene_ids(first, 'train')[0]},1,1,9,9,ship\n")
    relabelled = cli("prepare-splits", dataset_directory, "--novel", "ship")
    assert (relabelled.path != first.path, read_scene_ids(relabelled, "test")) == (
        True,
        read_scene_ids(first, "test"),
    )


def test_all_novel_classes_and_empty_test_set_are_accepted(cli, dataset_directory):
    summary = cli(
        "prepare-splits", dataset_directory, "--novel", "SHIP, storage tank", "--test-fraction", 0, "--json"
    ).json
    assert (summary["summary"]["base"], summary["summary"]["scenes"]) == ([], {"train": 8, "test": 0})


def test_validation_scenes_come_from_the_training_set(cli, dataset_directory, tmp_path):
    test_list = write(tmp_path / "test.txt", "\ufeffS0 \r\n\r\nelsewhere/s1.png")
    args = "prepare-splits", dataset_directory, "--novel", "ship", "--test-list", test_list
    assert read_scene_ids(cli(*args), "test") == ["s0", "s1"]
    result = cli(*args, "--validation-fraction", 0.5)
    assert len(read_scene_ids(result, "test")) == 3
    assert sorted(read_scene_ids(result, "train") + read_scene_ids(result, "test")) == [
        f"s{n}" for n in range(2, 8)
    ]
    assert np.bincount(read_splits(result.path).instances.image_indices).tolist() == [2] * 6


def test_class_without_training_objects_warns_or_fails(cli, dataset_directory, tmp_path):
    write(dataset_directory / "boxes.csv", HEADER + LABEL_ROWS + "s0,50,50,60,60,harbor\n")
    args = "prepare-splits", dataset_directory, "--test-list", write(tmp_path / "test.txt", "s0")
    assert "Classes with no train object: 1 (harbor)" in cli(*args, "--novel", "ship").stderr
    result = cli(*args, "--novel", "harbor")
    assert (result.exit_code, "Every object of 'harbor' is in a test scene" in result.stderr) == (2, True)


def test_a_train_file_that_lacks_a_requested_class_fails(cli, tmp_path):
    directory = write_miniature("isaid", tmp_path, per_class=1)
    file = directory / "train/Annotations/iSAID_train.json"
    document = json.loads(file.read_text())
    write(
        file,
        document
        | {
            "annotations": [
                annotation for annotation in document["annotations"] if annotation["category_id"] != 15
            ]
        },
    )
    result = cli("prepare-splits", directory, "--preset", "isaid-1")
    assert (result.exit_code, "'Harbor'" in result.stderr) == (2, True)
    allowed = cli("prepare-splits", directory, "--preset", "isaid-1", "--allow-empty-classes", "--json")
    assert allowed.json["summary"]["counts"]["Harbor"] == {"train": 0, "test": 1}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "nowhere: no such file or folder"),
        (["--labels", "nowhere.csv"], "nowhere.csv: no such file"),
        (["--novel", "boat"], "Unknown class 'boat'. Choose --novel from 'ship', 'Storage_Tank'"),
        (["--preset", "dior-1"], "dior-fsodm, dior-pcnn-1"),
        (["--preset", "coco", "--test-fraction", "0"], "These presets fit: 'nwpu-1'"),
        (["--preset", "dior-fsodm"], "'Main/train.txt', 'Main/val.txt', not found"),
        (["--preset", "nwpu-1"], "no object of 'airplane'"),
        (["--preset", "nwpu-1", "--novel", "ship"], "either preset or novel"),
        (["--test-list", "missing.txt"], "missing.txt is not a file"),
        (["--test-list", "unknown.txt"], "names 's9', not among the labelled scenes"),
        (["--test-list", "all.txt"], "No scene is left for training"),
        (["--test-list", "blank.txt"], "names no scene"),
        (["--test-list", "all.txt", "--test-fraction", "0.5"], "Give one"),
        (["--test-fraction", "1"], "less than 1"),
    ],
)
def test_bad_input_exits_2_and_publishes_nothing(cli, dataset_directory, tmp_path, args, message):
    for name, text in {"unknown": "s1\ns9", "all": "\n".join(f"s{n}" for n in range(8)), "blank": ""}.items():
        write(tmp_path / f"{name}.txt", text)
    result = cli("prepare-splits", dataset_directory, *args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.glob("fsodkit-workspace/splits/v*"))


def test_polygons_flags_and_warnings_are_stored(cli, tmp_path):
    write_image(tmp_path / "data/a.png")
    triangle = {"segmentation": [[0, 0, 10, 0, 0, 10]], "difficult": 1}
    write(tmp_path / "data/a.json", coco({"bbox": [90, 0, 20, 5], "iscrowd": 1}, triangle))
    directory = cli("prepare-splits", "data", "--novel", "ship").path
    instances = read_splits(directory, with_polygons=True).instances
    assert (convert_to_shapely(instances)[0], convert_to_shapely(instances)[1].area) == (None, 50)
    assert (instances.ignore.tolist(), instances.difficult.tolist()) == ([True, False], [False, True])
    assert convert_to_shapely(read_splits(directory).instances).tolist() == [None, None]
    summary = json.loads((directory / "manifest.json").read_text())["summary"]
    assert (summary["notes"]["labels clipped to the image"], summary["objects"]["train"]) == (1, 1)
    with pytest.raises(InputError, match="not a readable splits artifact"):
        read_splits(tmp_path)


def test_tiles_read_back_and_are_split_by_their_scene(cli, tmp_path):
    geotiff(tmp_path / "a.tif")
    geotiff(tmp_path / "b.tif", crs="EPSG:32634")
    labels = write(tmp_path / "boxes.csv", HEADER + "a,1,2,9,10,ship\nb,90,70,95,75,ship\n")
    tiles = cli("tile", "a.tif", "b.tif", "--labels", labels, "--size", 64, "--overlap", 16).path
    assert [row[1:] for row in rows(read_labels([tiles]))] == [
        ("ship", [1, 2, 9, 10]),
        ("ship", [54, 54, 59, 59]),
    ]
    result = cli("prepare-splits", tiles, "--novel", "ship")
    assert ({id[0] for id in read_scene_ids(result, "test")}, len(read_scene_ids(result, "test"))) in [
        ({"a"}, 4),
        ({"b"}, 4),
    ]


@pytest.mark.parametrize(
    ("name", "preset", "protocol", "unit", "train", "test"),
    [
        ("nwpu", "nwpu-2", "voc07", "scene", 3, 1),
        ("nwpu-v2", "nwpu-v2-1", "voc07", "scene", 2, 2),
        ("dior", "dior-fsodm", "voc07", "scene", 2, 2),
        ("dior", "dior-pcnn-3", "voc07", "scene", 4, 2),
        ("isaid", "isaid-1", "isaid", "tile", 2, 2),
        ("isaid-masks", "isaid-3", "isaid", "tile", 2, 2),
        ("dota", "dota-2", "isaid", "tile", 2, 2),
        ("voc", "voc-2", "voc07", "scene", 4, 2),
        ("coco", "coco", "coco", "scene", 4, 2),
    ],
)
def test_presets_read_their_dataset_as_downloaded(cli, miniatures, name, preset, protocol, unit, train, test):
    result = cli("prepare-splits", miniatures[name], "--preset", preset, "--json").json
    summary = result["summary"]
    classes = load_presets()[preset].classes
    assert (summary["protocol"], summary["unit"]) == (protocol, unit)
    assert summary["counts"] == {name: {"train": train, "test": test} for name in classes}
    assert sorted(summary["novel"]) == sorted(load_presets()[preset].novel)


def test_preset_class_counts_match_papers():
    sizes = {
        name: (len(preset.classes), len(set(preset.novel) & set(preset.classes)))
        for name, preset in load_presets().items()
    }
    assert sizes == (
        dict.fromkeys(["nwpu-1", "nwpu-2", "nwpu-v2-1", "nwpu-v2-2"], (10, 3))
        | dict.fromkeys(
            ["dior-fsodm", *(f"dior-pcnn-{n}" for n in "1234"), "voc-1", "voc-2", "voc-3"], (20, 5)
        )
        | {"isaid-1": (15, 4), "isaid-2": (15, 3), "isaid-3": (15, 6), "coco": (80, 20)}
        | {"dota-1": (15, 4), "dota-2": (15, 3), "dota-3": (15, 6)}
    )
    for number in "123":
        dota, isaid = (load_presets()[f"{name}-{number}"].novel for name in ("dota", "isaid"))
        assert [name.replace("-", "_") for name in dota] == [name.lower() for name in isaid]
    pcnn = [name for n in "1234" for name in load_presets()[f"dior-pcnn-{n}"].novel]
    assert sorted(pcnn) == sorted(load_presets()["dior-fsodm"].classes)


def test_a_partial_download_is_reported(cli, tmp_path):
    directory = write_miniature("nwpu-v2", tmp_path, per_class=2)
    (directory / "JPEGImages/000004.jpg").unlink()
    result = cli("prepare-splits", directory, "--preset", "nwpu-v2-2")
    assert "not the whole benchmark: 1 (000004)" in result.stderr
    train = read_splits(result.path).filter_subset("train")
    assert len(read_shot_list(directory / "shots", train, 2, train.novel, 0)[0]) == 6


def test_real_nwpu_with_its_published_test_list(cli, real_data):
    test_list = real_data / "nwpu-vhr10-lists/test.txt"
    result = cli("prepare-splits", real_data / "nwpu-vhr10", "--preset", "nwpu-1", "--test-list", test_list)
    dataset = read_splits(result.path)
    assert read_scene_ids(result, "test") == sorted(test_list.read_text().split())
    assert (len(read_scene_ids(result, "train")), dataset.instances.ids.tolist()) == (
        487,
        list(range(1, 3897)),
    )
    assert dataset.novel == ("airplane", "baseball diamond", "tennis court")
    assert np.bincount(dataset.instances.labels).tolist() == [
        757,
        302,
        655,
        390,
        524,
        159,
        163,
        224,
        124,
        598,
    ]
