"""Every type of model that commit 298a2d1 stored behaves as it did, through the command line alone."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.artifacts.squares import sets

PINNED = json.loads(Path(__file__).with_name("format1_detections.json").read_bytes())
TRAINING = ("--steps", 2, *sets("crop=96", "precision=fp32"))
SCORE_TOLERANCE = 2e-3
BOX_TOLERANCE_PX = 0.1


def predict_rows(cli, model, scene):
    """Return each detection as its label, score and box, best first."""
    options = ("--min-score", 0, "--set", "precision=fp32", "--device", "cpu", "--overwrite")
    assert cli("predict", scene, "--model", model, "-o", "detections.csv", *options).path
    with Path("detections.csv").open(encoding="utf-8-sig") as file:
        rows = [(row[1], *map(float, row[2:7])) for row in list(csv.reader(file))[1:]]
    return sorted(rows, key=lambda row: -row[1])


def assert_detects_as_pinned(
    cli, model, key, label=None, score_tolerance=SCORE_TOLERANCE, box_tolerance=BOX_TOLERANCE_PX
):
    """Each pinned detection is present, and its rank in its class has the pinned score. Ties may swap."""
    actual = predict_rows(cli, model, PINNED[key]["scene"])
    expected = [(name, *map(float, values)) for name, *values in map(str.split, PINNED[key]["detections"])]
    for name in {label} if label else {row[0] for row in expected}:
        expected_rows = [row for row in expected if row[0] == name]
        actual_rows = [row for row in actual if row[0] == name]
        best_scores = [row[1] for row in actual_rows[: len(expected_rows)]]
        assert best_scores == pytest.approx([row[1] for row in expected_rows], abs=score_tolerance)
        for _, score, *box in expected_rows:
            boxes = [list(row[2:]) for row in actual_rows if abs(row[1] - score) <= score_tolerance]
            assert pytest.approx(box, abs=box_tolerance) in boxes


@pytest.mark.parametrize("key", PINNED)
def test_model_copied_alone_gives_its_pinned_detections(key, request, cli):
    archive, model = key.split()
    request.getfixturevalue(archive)
    shutil.move(cli("show", model, "--json").json["artifact"], "alone")
    shutil.rmtree("fsodkit-workspace")
    Path("test_resnet.safetensors").unlink(missing_ok=True)
    assert_detects_as_pinned(cli, "alone", key)


def test_workspace_lists_and_verifies(format1_models, cli):
    models = cli("list", "model", "--json").json["artifacts"]
    assert {item["id"]: (item["stage"], *item["tags"]) for item in models} == {
        "model:v1": ("base-train", "base"),
        "model:v2": ("finetune", "default"),
        "model:v3": ("finetune", "defrcn"),
        "model:v4": ("ttl", "streamed"),
        "model:v5": ("finetune", "find"),
        "model:v6": ("base-train", "bands"),
    }
    verified = cli("verify", "--json").json["artifacts"]
    assert list(verified.values()) == [{"faults": [], "notes": []}] * 12


@pytest.mark.parametrize(("model", "key"), [("model:base", "model:v1"), ("model:bands", "model:v6")])
def test_finetune_preserves_the_base_class_detections(format1_models, cli, model, key):
    tuned = cli("finetune", "--model", model, "--shots", 1, *TRAINING, "--json").json
    assert tuned["summary"]["shots"] == 2
    assert_detects_as_pinned(cli, tuned["id"], f"format1_models {key}", label="ship")


@pytest.mark.parametrize(("model", "key"), [("model:default", "model:v2"), ("model:defrcn", "model:v3")])
def test_ttl_starts_from_the_stored_weights_and_shots(format1_models, cli, model, key):
    frozen = sets("learning_rate=1e-9", "prototypes=static")
    adapted = cli("ttl", "--model", model, *TRAINING, *frozen).path
    assert len(list(adapted.glob("shots/*.png"))) == 4
    assert_detects_as_pinned(cli, adapted, f"format1_models {key}")


def test_streamed_model_is_scored_on_its_stored_detections(format1_models, cli):
    metrics = cli("evaluate", "--model", "model:streamed", "--protocol", "voc12", "--json").json["metrics"]
    assert (metrics["base"]["ap50"], metrics["novel"]["ap50"]) == pytest.approx((1.0, 0.0), abs=1e-4)


def test_splits_of_find_are_trained_on_with_their_rejects(format1_models, cli):
    summary = cli("show", "splits:v2", "--json").json["summary"]
    assert (summary["examples"], summary["rejects"]) == ({"ship": 2}, 1)
    inputs = ("--model", "model:find", "--data", "splits:v2", "--shots", 2)
    assert cli("finetune", *inputs, *TRAINING, "--json").json["summary"]["shots"] == 2


def test_result_of_the_released_revision_is_not_reused(format1_models, cli, monkeypatch):
    """Revision 2 of `finetune` also covers results that were flipped vertically despite `overhead=false`."""
    command = ("finetune", "--model", "model:base", "--shots", 1, *TRAINING, "--json")
    with monkeypatch.context() as patch:
        patch.setattr("fsodkit.stages.finetune.REVISION", 2)
        assert [cli(*command).json["reused"] for _ in range(2)] == [False, True]
    assert cli(*command).json["reused"] is False


def test_quiet_prediction_writes_nothing_to_stderr_even_at_exit(format1_models):
    scene = PINNED["format1_models model:v2"]["scene"]
    command = [sys.executable, "-m", "fsodkit", "predict", scene, "--model", "model:default", "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def prepare_new_class(cli, test_scene):
    """Split the fixture's scenes again, with its novel class under a new name."""
    labels = Path("data/labels.csv").read_text(encoding="utf-8")
    Path("new.csv").write_text(labels.replace("bâteau", "buoy"), encoding="utf-8")
    Path("new.txt").write_text(test_scene)
    return cli(
        "prepare-splits", "data/scenes", "--labels", "new.csv", "--novel", "buoy", "--test-list", "new.txt"
    ).path


@pytest.mark.parametrize("key", ["model:v2", "model:v3", "model:v5"])
def test_class_is_added_to_a_model_copied_alone(format1_models, cli, key):
    shutil.move(cli("show", key, "--json").json["artifact"], "alone")
    shutil.rmtree("fsodkit-workspace")
    assert prepare_new_class(cli, "c")
    backbone = ("--backbone", "test_resnet.safetensors") if key == "model:v3" else ()
    result = cli("finetune", "--model", "alone", "--shots", 1, *backbone, *TRAINING, *sets("mining_rounds=0"))
    assert_detects_as_pinned(cli, result.path, f"format1_models {key}")
    assert "has no record of some of its training scenes" in result.stderr


def test_training_scenes_are_found_through_the_lineage(format1_models, cli):
    assert prepare_new_class(cli, "a")
    result = cli("finetune", "--model", "model:streamed", "--shots", 1)
    assert result.exit_code == 2 and "has trained on 1 of the 1 test scenes" in result.stderr
