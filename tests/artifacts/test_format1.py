"""Format 1 artifacts of every type, as `make_format1.py` wrote them. Every release must open them."""

import csv
import json
import shutil

import pytest

from fsodkit.artifacts.schemas.detections import read_detections, read_proposals
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.pipeline.results import produce_results
from fsodkit.settings.pipeline import ResultsSettings
from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS

TRAINING = ("--steps", 1, *SMALL_VIEWS)


def test_every_artifact_type_verifies_and_shows_its_lineage(format1, cli):
    items = cli("list", "--json").json["artifacts"]
    assert {item["kind"] for item in items} == {
        "splits",
        "tiles",
        "model",
        "detections",
        "evaluation",
        "results",
    }
    verified = cli("verify", "--json").json["artifacts"]
    assert verified == {item["id"]: {"faults": [], "notes": []} for item in items}
    lineage = cli("show", "results:kept").stdout.partition("Lineage")[2]
    assert all(item["id"] in lineage for item in items)
    assert cli("prune", "--keep", 0, "--json").json["remove"] == []


def test_splits_are_read_and_tiled(format1, cli):
    splits = read_splits(format1.get_directory("splits:v1"), with_polygons=True)
    assert [image.subset for image in splits.images] == ["train", "train", "test", "test"]
    assert (sorted(splits.classes), splits.novel, len(splits.instances)) == (
        ["bâteau", "ship"],
        ("bâteau",),
        16,
    )
    assert splits.instances.boxes[0].tolist() == [12, 16, 44, 48]
    summary = cli("tile", "--data", "splits:v1", "--json").json["summary"]
    assert (summary["tiles"], summary["objects"]) == (4, 16)


def test_tiles_are_read_and_trained_on(format1, cli, tiny_weights):
    tiles = read_tiles(format1.get_directory("tiles:v1"))
    assert [(tile.scene, tile.x) for tile in tiles.images] == [(s, x) for s in "abcd" for x in (0, 96)]
    args = ("--data", "tiles:v1", "--backbone", tiny_weights, *TRAINING, *SMALL_DETECTOR)
    summary = cli("base-train", *args, "--json").json["summary"]
    assert (summary["classes"], summary["objects"]) == (["ship"], 4)


def test_models_can_be_trained_further(format1, cli, tiny_weights):
    args = ("--model", "model:v1", "--shots", 1, "--backbone", tiny_weights, *TRAINING)
    assert cli("finetune", *args, "--json").json["summary"]["shots"] == 2
    adapted = cli("ttl", "--model", "model:v2", *TRAINING).path
    assert len(list(adapted.glob("shots/*.png"))) == 4


def test_standalone_model_detects_its_objects(format1, cli, tmp_path):
    shutil.move(format1.get_directory("model:v2"), "alone")
    shutil.rmtree(format1.root)
    assert cli("predict", "data/scenes/c.tif", "--model", "alone", "--min-score", 0, "-o", "found.csv").path
    files = ("--detections", "found.csv", "--truth", "data/labels.csv")
    scores = cli("evaluate", *files, "--protocol", "voc12", "--json").json["metrics"]["classes"]
    assert scores["ship"]["ap50"] == pytest.approx(1 / 4, abs=0.07), (
        "it should find all that is in one scene of four"
    )


@pytest.mark.parametrize(
    ("model", "evaluation"), [("model:v2", "evaluation:v1"), ("model:v3", "evaluation:v2")]
)
def test_model_scores_match_their_stored_evaluations(format1, cli, model, evaluation):
    """The second model is scored on what it streamed."""
    recorded = json.loads((format1.get_directory(evaluation) / "metrics.json").read_text())
    again = cli("evaluate", "--model", model, "--force", "--json").json["metrics"]
    assert recorded["base"]["ap50"] > 0.8
    for group in ("base", "novel"):
        assert again[group]["ap50"] == pytest.approx(recorded[group]["ap50"], abs=0.2)


def test_detections_are_read(format1):
    folder = format1.get_directory("detections:v1")
    detections = read_detections(folder / "detections.npz")
    assert ([image.id for image in detections.images], detections.classes) == (["c", "d"], ("ship", "bâteau"))
    assert (
        len(detections.instances) == format1.resolve(folder, (), hint="").manifest.summary["detections"] >= 8
    )
    assert [boxes.shape[1] for boxes in read_proposals(folder / "proposals.npz")] == [4, 4]


def test_stored_evaluations_reproduce_their_results_table(format1):
    old = format1.resolve("results:kept", (), hint="")
    settings = ResultsSettings(**old.manifest.settings)
    evaluations = [format1.get_input(old, name) for name in old.manifest.inputs]
    new = produce_results(
        list(zip(settings.places, evaluations, strict=True)), settings.table, format1, force=True
    )
    assert new.manifest.summary["table"] == old.manifest.summary["table"]
    assert json.loads(new.file("runs.json").read_bytes()) == json.loads(old.file("runs.json").read_bytes())
    with old.file("table.csv").open(encoding="utf-8-sig") as file:
        assert {row["variant"] for row in csv.DictReader(file)} == {"finetune", "streamed"}
