"""What `base-train` and `finetune` learn from, and what they store."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fsodkit
from fsodkit.artifacts.store import Artifact
from fsodkit.inference.model_loader import load_detector
from fsodkit.structures.instances import Instances
from fsodkit.synthetic.scenes import CLASSES, RARE_CLASSES
from tests.trained_workspace import (
    LOW_THRESHOLD_ARGS,
    QUICK_ARGS,
    SMALL_MODEL_ARGS,
    TEST_SCENES,
    TTL_ARGS,
    read_shot_rows,
    read_weight_bytes,
)


def test_non_shot_and_test_labels_do_not_affect_weights(trained, tmp_path):
    """The other novel labels are moved, dropped or duplicated, and every test label is wrong."""
    coco = json.loads((trained.directory / "labels.json").read_text())
    expected_shots = read_shot_rows(trained.tuned)
    corners = {(float(row[2]), float(row[3])) for row in expected_shots}
    changed = []
    for index, label in enumerate(coco["annotations"]):
        novel = CLASSES[label["category_id"] - 1] in RARE_CLASSES and tuple(label["bbox"][:2]) not in corners
        if novel or label["image_id"] - 1 in TEST_SCENES:
            other = {"bbox": [7 + index, 200, 180, 90], "segmentation": [], "category_id": len(CLASSES)}
            changed += [label | other | {"id": 1000 * copy + label["id"]} for copy in range(index % 3)]
        else:
            changed.append(label)
    assert len(changed) > 20 and changed != coco["annotations"]
    (tmp_path / "labels.json").write_text(json.dumps(coco | {"annotations": changed}))
    other = trained.run_pipeline(
        tmp_path / "labels.json", tmp_path / "ws", "--shot-list", trained.tuned / "shots.csv"
    )
    assert read_shot_rows(other.tuned) == expected_shots
    for stage in ("base", "tuned", "adapted"):
        assert read_weight_bytes(getattr(other, stage)) == read_weight_bytes(getattr(trained, stage)), stage
    assert (
        len(
            {
                read_weight_bytes(trained.base),
                read_weight_bytes(trained.tuned),
                read_weight_bytes(trained.adapted),
            }
        )
        == 3
    )


def test_shots_are_k_per_class_nested_and_independent_of_train_seed(trained):
    def tune(*args):
        return trained.run("finetune", *args, *QUICK_ARGS, *LOW_THRESHOLD_ARGS).path

    two = read_shot_rows(trained.tuned)
    assert sorted(row[1] for row in two) == sorted(CLASSES * 2) and len(set(two)) == 10
    assert set(two) < set(read_shot_rows(tune("--shots", 3)))
    assert read_shot_rows(tune("--shots", 2, "--seed", 1)) != two
    varied = tune("--shots", 2, "--train-seed", 1)
    assert read_shot_rows(varied) == two and read_weight_bytes(varied) != read_weight_bytes(trained.tuned)
    assert json.loads((varied / "manifest.json").read_text())["inputs"]["model"]["id"] == "model:v1"


@pytest.mark.parametrize("detector", ["light", pytest.param("r50-fpn", marks=pytest.mark.slow), "r101-c4"])
def test_every_method_then_ttl_runs_on_every_detector(trained, detector, tiny_weights):
    few_rois_args = (
        "--set",
        "detector.rois=16",
        "--set",
        "detector.proposals=20",
        "--set",
        "detector.train_proposals=20",
    )
    base = trained.run(
        "base-train",
        "--detector",
        detector,
        "--backbone",
        tiny_weights,
        *QUICK_ARGS,
        *SMALL_MODEL_ARGS,
        *few_rois_args,
    ).path
    for method in ("tfa", "defrcn", "st-fsod"):
        tuned = trained.run("finetune", "--model", base, "--method", method, "--shots", 1, *QUICK_ARGS).path
        adapted = trained.run("ttl", "--model", tuned, *TTL_ARGS, "--set", "student_view=strong").path
        before, after = (
            load_file(m / "weights.safetensors")["box_head.classifier.weight"] for m in (tuned, adapted)
        )
        assert before.shape[0] == 1 + len(CLASSES) and not torch.equal(before, after)


def test_calibration_averages_novel_scores_with_the_cosine_to_the_shots(trained, tiny_weights):
    args = ("--method", "defrcn", "--set", "calibration=true", "--backbone", tiny_weights)
    model = trained.run("finetune", "--model", trained.base, "--shots", 1, *args, *QUICK_ARGS).path
    (calibration,) = load_detector(Artifact.open(model)).rescorers
    assert calibration.prototypes.any(1).tolist() == [False, False, False, True, True]
    images = torch.rand(1, 3, 64, 64) * 255
    detections = Instances.from_boxes([[0, 0, 40, 40]] * 3, scores=[0.6, 0.6, 0.04], labels=[0, 4, 4]).to(
        images.device
    )
    calibration.prototypes[4] = calibration.embed_boxes(images, detections.boxes, detections.image_indices)[0]
    scores = calibration(images, detections)
    assert scores.tolist() == pytest.approx([0.6, 0.8, 0.04])


def test_with_no_base_class_finetune_starts_from_the_backbone(trained, cli, tiny_weights):
    labels = ("--labels", trained.directory / "labels.json")
    assert cli("prepare-splits", trained.directory / "images", *labels, "--novel", ",".join(CLASSES)).path
    assert "go straight to `fsodkit finetune`" in cli("base-train").stderr
    model = cli("finetune", "--shots", 1, "--backbone", tiny_weights, *QUICK_ARGS, *SMALL_MODEL_ARGS).path
    assert sorted(json.loads((model / "model.json").read_text())["novel"]) == sorted(CLASSES)


def test_only_a_neck_that_is_not_inherited_is_initialized_from_the_data(
    trained, cli, tiny_weights, monkeypatch
):
    def zero_laterals(neck, maps):
        for lateral in neck.laterals:
            lateral[0].weight.zero_()

    def train_lateral(*args):
        options = ("--shots", 1, *QUICK_ARGS, "--set", "learning_rate=1e-9", "--set", "mining_rounds=0")
        neck = load_detector(Artifact.open(cli("finetune", *options, *args).path)).branch.neck
        return neck.laterals[0][0].weight.abs().max().item()

    monkeypatch.setattr("fsodkit.detector.neck.FPN.standardize_laterals", zero_laterals)
    labels = ("--labels", trained.directory / "labels.json")
    cli("prepare-splits", trained.directory / "images", *labels, "--novel", ",".join(CLASSES))
    two_stage = ("--backbone", tiny_weights, "--set", "partial_labels=false", *SMALL_MODEL_ARGS)
    assert train_lateral(*two_stage) < 1e-6
    assert (
        train_lateral("--model", trained.base, "--set", "partial_labels=false", "--set", "keep_classes=false")
        > 0.01
    )


def test_model_stores_bands_and_alpha_of_its_tiles(trained, cli, tiny_weights):
    scenes = (trained.directory / "images", "--labels", trained.directory / "labels.json")
    tiles = cli("tile", *scenes, "--bands", "3,2,1", "--alpha", "data").path
    model = cli(
        "base-train", "--data", tiles, "--backbone", tiny_weights, *QUICK_ARGS, *SMALL_MODEL_ARGS
    ).path
    assert json.loads((model / "model.json").read_text())["alpha"] == "data"
    summary = cli("predict", trained.directory / "images" / "scene_000.tif", "--json").json["summary"]
    assert summary["scenes"][0]["radiometry"]["bands"] == [3, 2, 1]


def test_finetune_inherits_overhead(trained, tiny_weights):
    base = trained.run(
        "base-train", "--backbone", tiny_weights, *QUICK_ARGS, *SMALL_MODEL_ARGS, "--set", "overhead=false"
    ).path
    tuned = trained.run("finetune", "--model", base, "--shots", 1, *QUICK_ARGS).path
    assert json.loads((tuned / "model.json").read_text())["overhead"] is False


def test_base_weights_are_unchanged_by_finetune_and_ttl(trained):
    base, adapted = (load_file(model / "weights.safetensors") for model in (trained.base, trained.adapted))
    for name, weight in base.items():
        assert torch.equal(weight, adapted[name if name.startswith("backbone") else f"base_heads.{name}"]), (
            name
        )


def test_rescorer_uses_the_pretrained_backbone_weights(trained, cli, tiny_weights, tmp_path):
    file = shutil.copy(tiny_weights, tmp_path)
    base = cli(
        "base-train",
        "--data",
        trained.directory / "ws/tiles/v1",
        "--backbone",
        file,
        *QUICK_ARGS,
        *SMALL_MODEL_ARGS,
    ).path
    tune = (
        "finetune",
        "--model",
        base,
        "--data",
        trained.directory / "ws/tiles/v1",
        "--shots",
        1,
        *QUICK_ARGS,
    )
    tuned = load_file(cli(*tune).path / "weights.safetensors")
    name = "net.layer2.0.conv1.conv.weight"
    assert torch.equal(tuned[f"second_opinion.trunk.{name}"], load_file(file)["layer2.0.conv1.weight"])
    assert not torch.equal(tuned[f"second_opinion.trunk.{name}"], tuned[f"backbone.{name}"])
    (tmp_path / tiny_weights.name).unlink()
    assert "is gone. Give its new path as --backbone" in cli(*tune).stderr
    assert "--model none" in cli(*tune, "--backbone", tiny_weights, "--detector", "r50-fpn").stderr
    assert cli(*tune, "--backbone", tiny_weights).path and cli(*tune, "--set", "second_opinion=false").path


def test_the_base_classes_keep_the_calibration_of_base_train(trained, tiny_weights, monkeypatch):
    monkeypatch.setattr("fsodkit.stages.base_train.select_threshold", lambda *_: 0.35)
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.0)
    args = ("--backbone", tiny_weights, *QUICK_ARGS, *SMALL_MODEL_ARGS, "--force")
    base = trained.run("base-train", *args).path
    tuned = trained.run(
        "finetune", "--model", base, "--shots", 1, *QUICK_ARGS, "--set", "mining_rounds=0"
    ).path
    card = fsodkit.load_model(tuned).card
    assert (card.base_heads.odds_factor, card.detector.odds_factor) == pytest.approx(((65 / 35) ** 2, 1))
    image = trained.directory / "images" / "scene_009.tif"
    raw, calibrated = (
        fsodkit.load_model(path).predict(image, min_score=0).scores.max() for path in (trained.base, base)
    )
    assert calibrated / (1 - calibrated) == pytest.approx((65 / 35) ** 2 * raw / (1 - raw), rel=1e-3)
