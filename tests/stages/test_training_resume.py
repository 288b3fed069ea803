"""Reusing and resuming the training stages."""

import subprocess
import sys

import pytest

from fsodkit.training import loop
from tests.trained_workspace import (
    LOW_THRESHOLD_ARGS,
    QUICK_ARGS,
    SMALL_MODEL_ARGS,
    TTL_ARGS,
    read_weight_bytes,
)


def test_a_repeated_stage_is_reused_without_torch(trained):
    code = "import sys, fsodkit.cli.app as app\ntry: app.main()\nfinally: print('torch' in sys.modules)"
    args = map(
        str, ["finetune", "--shots", 2, *QUICK_ARGS, *LOW_THRESHOLD_ARGS, "-w", trained.directory / "ws"]
    )
    stdout = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True).stdout
    assert stdout.split() == [str(trained.tuned), "False"]


@pytest.mark.parametrize(
    ("stage", "worker_count"), [("base", 0), ("base", 2), ("tuned", 0), ("tuned", 1), ("adapted", 0)]
)
def test_an_interrupted_stage_resumes_to_the_same_weights(
    trained, stage, worker_count, tiny_weights, monkeypatch, run_cli, tmp_path
):
    args = {
        "base": (
            "base-train",
            "--backbone",
            tiny_weights,
            *QUICK_ARGS,
            *SMALL_MODEL_ARGS,
            "--data",
            trained.directory / "ws/tiles/v1",
        ),
        "tuned": ("finetune", "--shots", 2, *QUICK_ARGS, *LOW_THRESHOLD_ARGS, "--model", trained.base),
        "adapted": ("ttl", *TTL_ARGS, "--model", trained.tuned),
    }[stage] + ("--set", f"workers={worker_count}")
    original_step = loop.Trainer.run_step
    step_indices = []

    def step(*step_args):
        step_indices.append(step_args[-1])
        if step_indices == [0, 1, 2]:
            raise KeyboardInterrupt
        return original_step(*step_args)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Trainer, "run_step", step)
    assert run_cli(*args, "-w", tmp_path).exit_code == 130
    assert not list(tmp_path.glob("model/*"))
    assert read_weight_bytes(run_cli(*args, "-w", tmp_path).path) == read_weight_bytes(
        getattr(trained, stage)
    )
    assert step_indices[3] == 2
