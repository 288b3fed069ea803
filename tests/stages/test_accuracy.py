"""Each training stage must reach a novel-class AP50 on synthetic scenes, from a tiny random backbone.

The limits are about 15 points or more under the measured scores, to allow for other library versions.
"""

import csv
import json
from types import SimpleNamespace

import pytest

from fsodkit.synthetic.scenes import RARE_CLASSES, write_synthetic_dataset
from tests.artifacts.squares import sets

pytestmark = pytest.mark.slow

DETECTOR = ("detector.channels=32", "detector.hidden=64", "backbone_rate=1", "learning_rate=5e-3", "crop=128")


@pytest.fixture(scope="module")
def study(tmp_path_factory, run_cli, tiny_weights):
    directory = tmp_path_factory.mktemp("accuracy")
    write_synthetic_dataset(directory, scenes=32, size=384, seed=1)

    def run(*arguments):
        return run_cli(*arguments, "-w", directory / "workspace")

    labels = ("--labels", directory / "labels.json")
    assert run("prepare-splits", directory / "images", *labels, "--novel", ",".join(RARE_CLASSES)).path
    options = sets(*DETECTOR, "detector.frozen_stride=0", "zoom=[0.8,1.2]")
    assert run("base-train", "--backbone", tiny_weights, "--steps", 600, *options).path
    model = run("finetune", "--shots", 10, "--steps", 250, *sets("crop=128", "zoom=[0.8,1.2]")).path
    return SimpleNamespace(directory=directory, run=run, model=model)


def compute_novel_ap50(study, model):
    return study.run("evaluate", "--model", model, "--json").json["metrics"]["novel"]["ap50"]


def test_finetune_reaches_a_novel_ap50_of_70(study):
    assert compute_novel_ap50(study, study.model) > 0.7


def test_ttl_changes_the_weights_and_reaches_a_novel_ap50_of_70(study):
    adapted = study.run("ttl", "--model", study.model, "--steps", 30, *sets("crop=128", "sure=none")).path
    assert (adapted / "weights.safetensors").read_bytes() != (
        study.model / "weights.safetensors"
    ).read_bytes()
    assert compute_novel_ap50(study, adapted) > 0.7


def test_find_reaches_an_ap50_of_60_on_the_objects_that_it_was_not_given(study, tiny_weights):
    annotations = json.loads((study.directory / "labels.json").read_text())["annotations"]
    rows = [
        [f"scene_{item['image_id'] - 1:03d}.tif", "tank", x, y, x + width, y + height]
        for item in annotations
        if item["category_id"] == 1 and item["image_id"] <= 16
        for x, y, width, height in [item["bbox"]]
    ]
    for name, part in (("examples.csv", rows[:10]), ("tanks.csv", rows)):
        with (study.directory / name).open("w", newline="") as file:
            csv.writer(file).writerows([["image", "label", "xmin", "ymin", "xmax", "ymax"], *part])
    scenes = sorted(study.directory.glob("images/*.tif"))[:16]
    options = sets(*(f"finetune.{setting}" for setting in ("segmenter=none", "mining_rounds=2")))
    examples = ("--examples", study.directory / "examples.csv")
    detections = study.run(
        "find", *scenes, *examples, "--backbone", tiny_weights, "--steps", 150, *options
    ).path
    result = study.run(
        "evaluate", "--detections", detections, "--truth", study.directory / "tanks.csv", "--json"
    )
    assert result.json["metrics"]["all"]["objects"] == len(rows) - 10 == 20
    assert result.json["metrics"]["all"]["ap50"] > 0.6
