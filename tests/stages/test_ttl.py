"""`ttl` on a trained workspace."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fsodkit.artifacts.schemas.detections import read_detections
from fsodkit.synthetic.scenes import CLASSES, RARE_CLASSES
from fsodkit.training import loop
from tests.stub_detector import create_prediction
from tests.trained_workspace import TTL_ARGS, read_weight_bytes


def test_a_stream_predicts_each_image_before_learning_from_it(trained, monkeypatch):
    # So that a barely trained model detects something.
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.005)
    model = trained.run("ttl", *TTL_ARGS, "--mode", "stream", "--model", trained.tuned).path
    streamed = read_detections(model / "stream.npz")
    images = [image.path for image in streamed.images]
    monkeypatch.setattr("fsodkit.detector.runner._MAX_PARALLEL_WINDOW_PX", 0)  # which rounds differently
    before = read_detections(
        trained.run("predict", *images, "--model", trained.tuned, "--force").path / "detections.npz"
    )
    pairs = zip(streamed.instances.split_by_image(3), before.instances.split_by_image(3), strict=True)
    assert sorted(np.array_equal(a.scores, b.scores) for a, b in pairs) == [False, False, True]
    summary = trained.run("evaluate", "--model", model, "--json").json["summary"]
    assert (summary["streamed"], summary["detections"]) == (True, len(streamed.instances))


@pytest.mark.parametrize("mode", ["epoch", "stream"])
def test_ttl_without_confident_detections_keeps_the_weights(trained, mode):
    result = trained.run("ttl", "--model", trained.tuned, "--mode", mode)
    summary = json.loads((result.path / "manifest.json").read_text())["summary"]
    assert (summary["steps"], sorted(summary["absent"])) == (0, sorted(RARE_CLASSES))
    assert "left as it was" in result.stderr
    assert read_weight_bytes(result.path) == read_weight_bytes(trained.tuned)
    scored = trained.run("evaluate", "--model", result.path)
    assert scored.exit_code == 0 and "leaves out" not in scored.stderr
    assert json.loads((result.path / "model.json").read_text())["learned_from_test"] is False


def test_ttl_trains_when_some_novel_classes_are_absent(trained, monkeypatch):
    def predict_last_class(self, images):
        box = np.float32([[x, 0, x + 20, 20] for x in (0, 30, 60)])
        return [create_prediction(box, 0.95, len(CLASSES) - 1)]

    monkeypatch.setattr("fsodkit.methods.ps_ttl.BatchRunner.__call__", predict_last_class)
    result = trained.run("ttl", "--model", trained.tuned, "--steps", 2, "--set", "crop=96")
    *absent, _ = json.loads((result.path / "model.json").read_text())["novel"]
    summary = json.loads((result.path / "manifest.json").read_text())["summary"]
    assert (summary["steps"], summary["absent"]) == (2, absent) and f"learned: {absent[0]}" in result.stderr
    assert read_weight_bytes(result.path) != read_weight_bytes(trained.tuned)


def test_a_model_copied_alone_predicts_and_adapts(trained, cli, tmp_path):
    copy = shutil.copytree(trained.tuned, tmp_path / "copy")
    scene = trained.directory / "images" / "scene_009.tif"
    adapted = cli("ttl", scene, "--model", copy, *TTL_ARGS).path
    assert json.loads((adapted / "model.json").read_text())["resolution_m"] == pytest.approx(0.5, rel=0.01)
    assert len(list((adapted / "shots").glob("*.png"))) == 10
    assert cli("predict", scene, "-o", "found.csv").path
    assert (tmp_path / "found.csv").read_text(encoding="utf-8-sig").startswith("image,label,score,xmin_px")


def test_stop_at_saves_the_teacher_of_that_step(trained, monkeypatch):
    original_step = loop.Trainer.run_step
    teachers = []

    def step(trainer, *step_args):
        losses = original_step(trainer, *step_args)
        teachers.append(trainer.method.teacher.branch.box_head.classifier.weight.clone())
        return losses

    monkeypatch.setattr(loop.Trainer, "run_step", step)
    assert trained.run("ttl", "--model", trained.tuned, *TTL_ARGS, "--force").path
    early = trained.run("ttl", "--model", trained.tuned, *TTL_ARGS, "--set", "stop_at=0.6").path
    saved = load_file(early / "weights.safetensors")["box_head.classifier.weight"]
    assert [torch.equal(saved, teacher) for teacher in teachers[:3]] == [False, True, False]
