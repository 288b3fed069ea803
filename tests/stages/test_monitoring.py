"""Watching training: the progress line, TensorBoard events, validation AP, and the metrics in `list`."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.data.validation import SampleValidator
from fsodkit.training import loop, monitor
from tests.artifacts.squares import COLOURS, HEIGHT, SMALL_DETECTOR, SMALL_VIEWS, WIDTH, sets, write_squares
from tests.stub_detector import create_prediction

TRAINING = ("--steps", 4, *SMALL_VIEWS)


def read_scalars(workspace, model):
    """Return the values that TensorBoard shows for the run of `model`, by tag and step."""
    run_name = Artifact.open(model).manifest.summary["tensorboard"]
    events = EventAccumulator(str(workspace / "tensorboard" / run_name)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def list_steps(points):
    return [step for step, _ in points]


@pytest.fixture(scope="module")
def squares(tmp_path_factory, run_cli, tiny_weights):
    """A workspace with validation splits and a base model, and test splits of the same scenes."""
    directory = tmp_path_factory.mktemp("monitoring")
    workspace = directory / "ws"
    arguments = write_squares(directory)
    test_splits = run_cli("prepare-splits", *arguments, "-w", workspace).path
    splits = run_cli("prepare-splits", *arguments, "--validation-fraction", 0.5, "-w", workspace).path
    base_command = ("base-train", "--backbone", tiny_weights, *TRAINING, *SMALL_DETECTOR)
    base = run_cli(*base_command, "--data", splits, "-w", workspace)
    return SimpleNamespace(**locals())


def test_events_hold_the_losses_of_every_step(squares):
    scalars = read_scalars(squares.workspace, squares.base.path)
    with (squares.base.path / "losses.csv").open() as file:
        rows = list(csv.DictReader(file))
    totals = [sum(float(row[name]) for name in row.keys() - {"step", "gradient"}) for row in rows]
    assert list_steps(scalars["loss/total"]) == [1, 2, 3, 4]
    assert [value for _, value in scalars["loss/total"]] == pytest.approx(totals, rel=1e-3)
    assert scalars["loss/class"][2][1] == pytest.approx(float(rows[2]["class"]), rel=1e-3)
    assert float(squares.base.stderr.split("4 steps: loss ")[1].split()[0]) == pytest.approx(
        np.mean(totals), abs=0.01
    )


def test_progress_line_shows_the_losses(squares, cli, monkeypatch):
    monkeypatch.setattr("fsodkit.progress.LOG_INTERVAL_S", 0)
    result = cli(*squares.base_command, "--data", squares.test_splits)
    with (result.path / "losses.csv").open() as file:
        first_row = next(csv.DictReader(file))
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Training: 1/4")]
    assert float(line.split("class ")[1].split(",")[0]) == pytest.approx(float(first_row["class"]), abs=2e-3)


def test_test_scenes_are_never_scored(squares, cli, tmp_path):
    result = cli(*squares.base_command, "--data", squares.test_splits, "-w", tmp_path)
    assert {tag.split("/")[0] for tag in read_scalars(tmp_path, result.path)} == {"loss", "optimizer"}


def test_validation_does_not_change_the_model(squares, cli, tmp_path, monkeypatch):
    def run_stages(workspace):
        finetune = ("finetune", "--model", squares.base.path, "--shots", 1, *TRAINING)
        tuned = cli(*finetune, "-w", workspace).path
        return tuned, cli(
            "ttl", *TRAINING, *sets("sure=none", "upper=0.1", "lower=0.1"), "-w", workspace
        ).path

    monkeypatch.setattr(monitor, "_MAX_VALIDATION_TIME_FRACTION", 1)
    validated = run_stages(tmp_path / "validated")
    for model in validated:
        scalars = read_scalars(tmp_path / "validated", model)
        assert list_steps(scalars["validation/novel_ap50"]) == [1, 2, 3, 4]
        assert list_steps(scalars["validation/base_ap50"]) == [1, 2, 3, 4]
    monkeypatch.setattr(SampleValidator, "__call__", lambda self: {})
    digests = [Artifact.open(model).digest for model in run_stages(tmp_path / "plain")]
    assert digests == [Artifact.open(model).digest for model in validated]


def test_base_training_scores_no_novel_class(squares):
    scalars = read_scalars(squares.workspace, squares.base.path)
    assert [tag for tag in scalars if tag.startswith("validation/")] == ["validation/base_ap50"]


def test_validation_over_its_time_budget_is_skipped_until_the_last_step(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_MAX_VALIDATION_TIME_FRACTION", 0)
    run_monitor = monitor.Monitor(tmp_path / "run", lambda: {"base_ap50": 0.5})
    with run_monitor.open(range(10)):
        for step_count in range(1, 11):
            run_monitor.record_step(step_count, {})
    events = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("validation/base_ap50")
    assert [(event.step, event.value) for event in events] == [(3, 0.5), (10, 0.5)]


def test_validation_ap_is_that_of_the_runner(squares):
    class ShipRunner:
        """Detects the left one of the two ships."""

        batch_size = 1

        def __call__(self, images):
            y, x = np.nonzero((images[0][:, : WIDTH // 2] == COLOURS["ship"]).all(2))
            return [create_prediction([[x.min(), y.min(), x.max() + 1, y.max() + 1]], 0.9)]

    changes = {"classes": ("SHIP", "bâteau"), "novel": ("bâteau",)}
    card = read_card(Artifact.open(squares.base.path)).model_copy(update=changes)
    validator = SampleValidator(ShipRunner(), Artifact.open(squares.splits), card, budget_px=0)
    assert validator() == {"base_ap50": 0.5, "novel_ap50": 0}
    assert [(window.width, window.height) for window in validator.windows] == [(WIDTH, HEIGHT)]


def test_resumed_run_has_each_step_once(squares, cli, tmp_path, monkeypatch):
    run_step = loop.Trainer.run_step
    command = (*squares.base_command, "--data", squares.splits, "-w", tmp_path)

    def run_step_until_interrupt(trainer, batches, step):
        # Only the first step is checkpointed, so the second and the third are repeated.
        monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", np.inf if step else 0)
        if step == 3:
            raise KeyboardInterrupt
        return run_step(trainer, batches, step)

    monkeypatch.setattr(loop.Trainer, "run_step", run_step_until_interrupt)
    assert cli(*command).exit_code == 130
    assert cli("prune", "--yes", "-w", tmp_path).exit_code == 0
    (run_directory,) = (tmp_path / "tensorboard").iterdir()
    assert len(EventAccumulator(str(run_directory)).Reload().Scalars("loss/total")) == 3
    monkeypatch.setattr(loop.Trainer, "run_step", run_step)
    resumed = cli(*command).path
    expected = read_scalars(squares.workspace, squares.base.path)["loss/total"]
    assert read_scalars(tmp_path, resumed)["loss/total"] == expected
    assert Artifact.open(resumed).digest == Artifact.open(squares.base.path).digest
    assert cli("verify", "-w", tmp_path, "--json").json["ok"]


def test_prune_deletes_the_events_of_the_models_that_it_deletes(squares, cli, tmp_path):
    command = (*squares.base_command, "--data", squares.test_splits, "-w", tmp_path)
    _, latest = (Artifact.open(cli(*command, "--seed", seed).path) for seed in (1, 2))
    (tmp_path / "tensorboard" / "notes").mkdir()
    assert cli("prune", "--yes", "-w", tmp_path).exit_code == 0
    remaining = {path.name for path in (tmp_path / "tensorboard").iterdir()}
    assert remaining == {"notes", latest.manifest.summary["tensorboard"]}


def test_list_shows_the_metrics_of_an_evaluation(squares, cli, tmp_path):
    truth = squares.directory / "labels.csv"
    header, *rows = truth.read_text(encoding="utf-8").splitlines()
    ships = [f"{row},0.9" for row in rows if ",ship," in row]
    (tmp_path / "ships.csv").write_text("\n".join([f"{header},score", *ships]), encoding="utf-8")
    result = cli("evaluate", "--detections", "ships.csv", "--truth", truth, "--novel", "bâteau")
    assert json.loads((result.path / "metrics.json").read_bytes())["all"]["ap50"] == 0.5
    assert cli("list").stdout.splitlines()[-1].endswith("AP50 50.0 (base 100.0, novel 0.0), AP 50.0")
    assert cli("list", "--json").json["artifacts"][-1]["metrics"]["base"] == {"ap": 1, "ap50": 1, "ap75": 1}
