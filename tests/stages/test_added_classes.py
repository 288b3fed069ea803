"""Adding classes to a trained model, through the command line, with a tiny backbone."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import Affine

from fsodkit import load_model
from fsodkit.artifacts.schemas.detections import read_detections
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.detector.backbone import Backbone
from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS, sets

COLOURS = {"ship": (230, 30, 30), "tank": (30, 30, 230), "plane": (30, 230, 30), "court": (230, 230, 30)}
TRAINING = ("--steps", 2, *SMALL_VIEWS)
FINETUNE = ("finetune", "--shots", 1, *TRAINING, *sets("segmenter=none", "mining_rounds=0"))
TTL = ("ttl", "--steps", 2, *sets("crop=64", "sure=none", "upper=0.1", "lower=0.1"))
WINDOWS = sets("window=512")


def write_scene(path, seed, names=(), side_px=32, resolution_m=0.5, size=(256, 160)):
    """Write textured ground with a square for each of `names`, and return their rows of a label file."""
    rng = np.random.default_rng(seed)
    texture = Image.fromarray(rng.integers(60, 160, (size[1] // 4, size[0] // 4, 3), np.uint8))
    pixels = np.array(texture.resize(size, Image.Resampling.BICUBIC))
    rows = []
    for index, name in enumerate(names):
        x = 10 + index * size[0] // len(names)
        y = int(rng.integers(4, size[1] - side_px - 4))
        pixels[y : y + side_px, x : x + side_px] = COLOURS[name.lower()]
        rows.append(f"{path.name},{name},{x},{y},{x + side_px},{y + side_px}")
    # Unrelated datasets cover the same ground.
    transform = Affine(resolution_m, 0, 500_000 + 9000 * (seed % 10), 0, -resolution_m, 5e6)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *size, 3, "EPSG:32631", transform, "uint8") as raster:
        raster.write(pixels.transpose(2, 0, 1))
    return rows


def write_dataset(directory, seed, names, novel, test_scene="c.tif", extra_label=None, **options):
    """Write three scenes, and return the `prepare-splits` command that tests on `test_scene`."""
    rows = ["image,label,xmin,ymin,xmax,ymax"]
    for index, stem in enumerate("abc"):
        rows += write_scene(directory / "scenes" / f"{stem}.tif", 10 * seed + index, names, **options)
    if extra_label:
        rows += [f"{name},{extra_label}" for name in ("a.tif", test_scene)]
    (directory / "labels.csv").write_text("\n".join(rows))
    (directory / "test.txt").write_text(test_scene)
    files = (
        directory / "scenes",
        "--labels",
        directory / "labels.csv",
        "--test-list",
        directory / "test.txt",
    )
    return ("prepare-splits", *files, *(("--novel", novel) if novel else ()))


def predict_by_class(cli, model, scene, *options):
    """Return each class's detections as rows of a box and a score."""
    result = cli("predict", scene, "--model", model, "--min-score", 0, *WINDOWS, *options)
    dataset = read_detections(result.path / "detections.npz")
    rows = np.c_[dataset.instances.boxes, dataset.instances.scores]
    return {name: rows[dataset.instances.labels == i].tolist() for i, name in enumerate(dataset.classes)}


def assert_adds_classes(cli, old_model, new_model, scene, added, *options):
    before = predict_by_class(cli, old_model, scene, *options)
    after = predict_by_class(cli, new_model, scene, *options)
    assert list(after) == [*before, *added]
    assert all(after.values())
    assert {name: after[name] for name in before} == before


@pytest.fixture(autouse=True)
def low_objectness_threshold(monkeypatch):
    """So that a barely trained model detects something."""
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.0)


@pytest.fixture(scope="module")
def models(tmp_path_factory, run_cli, tiny_weights):
    """Models of ships and tanks, whose workspace, scenes and backbone file are gone. Plus a wide scene."""
    root = tmp_path_factory.mktemp("added")
    old = root / "old"
    workspace = ("-w", old / "ws")
    assert run_cli(*write_dataset(old, 1, ["ship", "tank"], "tank"), *workspace).path
    weights = shutil.copy(tiny_weights, old)
    detector = (*SMALL_DETECTOR, *sets("detector.proposals=20"))
    paths = {"base": run_cli("base-train", "--backbone", weights, *TRAINING, *detector, *workspace).path}
    paths["tuned"] = run_cli(*FINETUNE, *workspace).path
    paths["adapted"] = run_cli(*TTL, *workspace).path
    copies = {name: shutil.copytree(path, root / name) for name, path in paths.items()}
    shutil.rmtree(old)
    write_scene(root / "wide.tif", 99, list(COLOURS), size=(640, 160))
    return SimpleNamespace(**copies, root=root, scene=root / "wide.tif")


@pytest.fixture(scope="module")
def extended(models, run_cli):
    """The adapted model with planes, from data that also labels ships; then with courts alone, at 2 m."""
    workspace = ("-w", models.root / "ws")
    assert run_cli(*write_dataset(models.root / "planes", 2, ["SHIP", "plane"], "plane"), *workspace).path
    planes = run_cli(*FINETUNE, "--model", models.adapted, *workspace).path
    courts_data = write_dataset(models.root / "courts", 3, ["court"] * 2, "court", side_px=16, resolution_m=2)
    assert run_cli(*courts_data, *workspace).path
    courts = run_cli(*FINETUNE, "--model", planes, *workspace).path
    return SimpleNamespace(planes=planes, courts=courts, workspace=workspace)


def test_each_addition_keeps_the_earlier_detections(models, extended, cli):
    assert_adds_classes(cli, models.adapted, extended.planes, models.scene, ["plane"])
    assert_adds_classes(cli, extended.planes, extended.courts, models.scene, ["court"])
    assert_adds_classes(cli, extended.planes, extended.courts, models.scene, ["court"], "--scale", 1.5)
    card = read_card(Artifact.open(extended.courts))
    assert [(group.dense, round(group.resolution_m, 1)) for group in card.groups] == [
        (False, 0.5),
        (False, 0.5),
        (True, 2),
    ]
    assert (card.novel, card.min_score, card.learned_from_test) == (("tank", "plane", "court"), 0.65, False)


def test_python_api_gives_the_detections_of_predict(models, extended, cli):
    expected = predict_by_class(cli, extended.courts, models.scene)
    model = load_model(extended.courts)
    detections = model.predict(models.scene, min_score=0, window=512)
    rows = np.c_[detections.boxes, detections.scores]
    assert {name: rows[np.equal(detections.labels, name)].tolist() for name in model.classes} == expected


def test_groups_at_one_scale_share_the_backbone_pass(models, extended, cli, monkeypatch):
    forward = Backbone.forward
    widths = []

    def record_forward(backbone, images):
        widths.append(images.shape[3])
        return forward(backbone, images)

    monkeypatch.setattr(Backbone, "forward", record_forward)
    predict_by_class(cli, extended.planes, models.scene)
    rescorer_crop_px = 96
    assert [width for width in widths if width != rescorer_crop_px] == [384, 384]


@pytest.mark.parametrize(
    ("name", "added", "options"), [("planes", "plane", ("--mode", "stream")), ("courts", "court", ())]
)
def test_ttl_adapts_only_the_last_addition(models, extended, cli, name, added, options):
    model = getattr(extended, name)
    adapted = cli(*TTL, "--model", model, *options, *extended.workspace).path
    before, after = (predict_by_class(cli, path, models.scene) for path in (model, adapted))
    assert [name for name in before if before[name] != after[name]] == [added]
    summary = cli("evaluate", "--model", adapted, *extended.workspace, "--json").json["summary"]
    assert (summary["learned_from_test"], summary["streamed"]) == (True, bool(options))
    assert summary["metrics"]["novel"]["objects"] == {"plane": 1, "court": 2}[added]
    if options:
        streamed = read_detections(adapted / "stream.npz")
        assert all(streamed.instances.count_by_class(("ship", "tank", "plane")).values())


def test_dense_ttl_without_the_class_keeps_the_weights(extended, cli):
    adapted = cli("ttl", "--model", extended.courts, "--set", "sure=1", *extended.workspace).path
    assert (adapted / "weights.safetensors").read_bytes() == (
        extended.courts / "weights.safetensors"
    ).read_bytes()


def test_objects_of_another_size_get_their_own_scale(models, cli):
    assert cli(*write_dataset(Path("new"), 4, ["ship", "plane"], "plane", side_px=8)).path
    model = cli(*FINETUNE, "--model", models.tuned).path
    assert [group.scale for group in read_card(Artifact.open(model)).groups] == [1, 3]
    assert_adds_classes(cli, models.tuned, model, models.scene, ["plane"])


def test_group_that_cannot_see_a_scene_is_left_out_of_it(extended, cli):
    write_scene(Path("coarse.tif"), 7, ["court"], resolution_m=6, size=(64, 64))
    result = cli("predict", "coarse.tif", "--model", extended.courts)
    assert "1 scene(s) are not searched for ship, tank." in result.stderr
    detections = read_detections(result.path / "detections.npz")
    assert set(detections.instances.labels.tolist()) == {detections.classes.index("court")}
    assert cli("predict", "coarse.tif", "--model", extended.planes).exit_code == 2


@pytest.mark.parametrize(
    ("novel", "options"), [("TANK,plane", ()), (None, ()), ("plane", ("--method", "tfa"))]
)
def test_only_the_classes_that_the_model_lacks_are_added(models, cli, novel, options):
    assert cli(*write_dataset(Path("new"), 5, ["Ship", "TANK", "plane"], novel)).path
    result = cli(*FINETUNE, "--model", models.tuned, *options)
    assert [row.split(",")[1] for row in (result.path / "shots.csv").read_text().split()].count("plane") == 1
    assert_adds_classes(cli, models.tuned, result.path, models.scene, ["plane"])


def test_classes_are_added_to_a_model_of_find(models, cli, tiny_weights):
    write_dataset(Path("first"), 6, ["ship"] * 2, None)
    examples = ("--examples", "first/labels.csv", "--backbone", tiny_weights, "--steps", 2)
    assert cli("find", "first/scenes", *examples, *sets("finetune.segmenter=none", "finetune.crop=64")).path
    assert cli(*write_dataset(Path("new"), 7, ["ship", "plane"], "plane")).path
    model = cli(*FINETUNE, "--model", "model:v1").path
    assert_adds_classes(cli, "model:v1", model, models.scene, ["plane"])
    assert cli(*write_dataset(Path("again"), 6, ["ship"] * 2, "court", extra_label="court,60,9,90,39")).path
    assert "has trained on 1 of the 1 test scenes" in cli(*FINETUNE, "--model", model).stderr


def test_class_is_added_to_an_exported_model(models, extended, cli):
    assert cli("export", "--model", extended.planes, "-o", "model.zip").exit_code == 0
    assert cli(*write_dataset(Path("new"), 4, ["tank", "ship", "court"], "court")).path
    model = cli(*FINETUNE, "--model", "model.zip").path
    assert_adds_classes(cli, extended.planes, model, models.scene, ["court"])


def test_without_keep_classes_only_the_classes_of_the_data_remain(models, cli):
    assert cli(*write_dataset(Path("new"), 4, ["ship"], "ship")).path
    assert "already detects ship" in cli(*FINETUNE, "--model", models.tuned).stderr
    model = cli(*FINETUNE, "--model", models.tuned, *sets("keep_classes=false")).path
    assert read_card(Artifact.open(model)).classes == ("ship",)


def test_large_novel_objects_do_not_move_the_windows_of_the_base_classes(models, cli, tiny_weights):
    assert cli(*write_dataset(Path("data"), 4, ["ship"], "tank", extra_label="tank,100,10,220,130")).path
    base = cli("base-train", "--backbone", tiny_weights, *TRAINING, *SMALL_DETECTOR).path
    assert_adds_classes(cli, base, cli(*FINETUNE).path, models.scene, ["tank"])


def copy_first_training_scene(path, convert):
    """Write `convert` of the first training scene of `models` as `path`."""
    write_scene(Path("original.tif"), 10, ["ship", "tank"])
    with rasterio.open("original.tif") as raster:
        image = Image.fromarray(raster.read().transpose(1, 2, 0))
    convert(image).save(path)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("copy.png", lambda image: image),
        ("smaller.jpg", lambda image: image.resize((200, 125)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
        ("crop.png", lambda image: image.crop((37, 21, 200, 150))),
    ],
)
def test_test_scene_that_an_ancestor_trained_on_is_refused(extended, cli, name, convert):
    command = write_dataset(
        Path("new"), 8, ["plane"], "bridge", test_scene=name, extra_label="bridge,5,5,30,30"
    )
    copy_first_training_scene(Path("new/scenes", name), convert)
    assert cli(*command).path
    result = cli(*FINETUNE, "--model", extended.courts)
    assert result.exit_code == 2 and f"copies or parts of them: '{Path(name).stem}'" in result.stderr


def test_exported_groups_keep_their_detections_and_file_hashes_but_no_thumbnails(models, extended, cli):
    package = cli("export", "--model", extended.courts, "-o", "model.zip").path
    assert predict_by_class(cli, package, models.scene) == predict_by_class(
        cli, extended.courts, models.scene
    )
    with np.load(Artifact.open(package).file("scenes.npz")) as saved:
        assert not saved["thumbnail_levels"].any() and not len(saved["keypoints"])
        assert np.isnan(saved["transforms"]).all()
    command = write_dataset(Path("new"), 8, ["plane"], "bridge", extra_label="bridge,5,5,30,30")
    shutil.copy(models.root / "planes/scenes/b.tif", "new/scenes/c.tif")
    assert cli(*command).path
    assert "has trained on 1 of the" in cli(*FINETUNE, "--model", package).stderr


def test_resampled_part_of_a_georeferenced_training_scene_is_refused(models, cli):
    command = write_dataset(Path("new"), 8, ["plane"], "plane", test_scene="a.tif")
    write_scene(Path("original.tif"), 10, ["ship", "tank"])
    with rasterio.open("original.tif") as source:
        pixels = source.read(window=((0, 160), (0, 170)), out_shape=(3, 240, 255))
        transform = source.transform @ Affine.scale(2 / 3)
    with rasterio.open(
        "new/scenes/a.tif", "w", "GTiff", 255, 240, 3, source.crs, transform, "uint8"
    ) as raster:
        raster.write(pixels)
    assert cli(*command).path
    assert "copies or parts of them: 'a'" in cli(*FINETUNE, "--model", models.base).stderr


def test_test_scenes_of_ttl_are_accepted_and_reported(models, cli):
    assert cli(
        *write_dataset(Path("same"), 1, ["ship", "tank"], "bridge", extra_label="bridge,60,9,90,39")
    ).path
    cards = [
        read_card(Artifact.open(cli(*FINETUNE, "--model", m).path)) for m in (models.tuned, models.adapted)
    ]
    assert [card.learned_from_test for card in cards] == [False, True]


def test_scene_records_and_card_hold_no_path(models, extended):
    with np.load(extended.courts / "scenes.npz") as saved:
        assert saved["is_training"].tolist() == [True, True, False, True, True, True, True]
        text = json.dumps({name: saved[name].tolist() for name in saved if saved[name].dtype.kind == "U"})
    assert models.root.name not in text + (extended.courts / "model.json").read_text()
