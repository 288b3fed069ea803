"""Two processes under torchrun, over loopback, compared with a single process."""

import csv
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from fsodkit.synthetic.scenes import RARE_CLASSES, write_synthetic_dataset

QUICK_ARGS = ("--steps", 3, "--set", "crop=96", "--set", "optimiser=sgd", "--set", "learning_rate=0.0005")
SMALL_MODEL_ARGS = ("--set", "detector.channels=16", "--set", "detector.hidden=32")
FINETUNE_ARGS = ("finetune", "--shots", 2, "--set", "mining_threshold=0", *QUICK_ARGS)
# The CLI with no objectness threshold, and with each process's teacher weights saved after every step.
INSTRUMENTED_CLI = """
import os, torch
from pathlib import Path
from fsodkit.cli.app import main
from fsodkit.detector.rpn import PointRPN
from fsodkit.methods.st_fsod import StFsod

def after_step(self, step, original=StFsod.after_step):
    original(self, step)
    teachers = {name: value for name, value in self.state_dict().items() if name.startswith("teacher")}
    torch.save(teachers, f"teachers-{os.environ['RANK']}-{step}.pt")

StFsod.after_step, PointRPN.min_objectness = after_step, 0.0
try:
    main()
finally:
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), "a thread left running can abort Python's exit"
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, run_cli, tiny_weights):
    directory = tmp_path_factory.mktemp("distributed")
    write_synthetic_dataset(directory, scenes=12, size=384, seed=1)
    (directory / "instrumented_cli.py").write_text(INSTRUMENTED_CLI)
    labels = ("--labels", directory / "labels.json", "--novel", ",".join(RARE_CLASSES), "--test-fraction", 0)
    splits = run_cli("prepare-splits", directory / "images", *labels, "-w", directory / "two").path

    def run_distributed(*args, program=("instrumented_cli.py",)):
        launch = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        command = [sys.executable, *launch, *program, *map(str, args), "-w", "two"]
        env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        (path,) = result.stdout.splitlines()
        return directory / path

    def run_single(*args):
        return run_cli(*args, "--device", "cpu", "-w", directory / "one").path

    train = (
        "base-train",
        "--data",
        splits,
        "--backbone",
        tiny_weights,
        *QUICK_ARGS,
        *SMALL_MODEL_ARGS,
        "--set",
        "precision=fp32",
    )
    return SimpleNamespace(
        directory=directory,
        run_single=run_single,
        run_distributed=run_distributed,
        train=train,
        base=run_distributed(*train, program=("-m", "fsodkit")),
    )


def assert_same_weights(one, other):
    torch.testing.assert_close(
        *(load_file(model / "weights.safetensors") for model in (one, other)), atol=1e-5, rtol=0
    )


def test_two_processes_match_gradient_accumulation(workspace):
    assert json.loads((workspace.base / "manifest.json").read_text())["settings"]["accumulate"] == 2
    assert [path.name for path in workspace.base.parent.iterdir()] == ["v1"]
    assert_same_weights(workspace.base, workspace.run_single(*workspace.train, "--set", "accumulate=2"))
    with pytest.raises(AssertionError):
        assert_same_weights(workspace.base, workspace.run_single(*workspace.train, "--set", "batch=2"))


@pytest.mark.slow
def test_teachers_stay_identical_in_every_process(workspace):
    tune = (*FINETUNE_ARGS, "--model", workspace.base, "--set", "precision=fp32")
    tuned = workspace.run_distributed(*tune)
    first, last, other = (
        torch.load(workspace.directory / f"teachers-{name}.pt") for name in ("0-0", "0-2", "1-2")
    )
    assert all(torch.equal(last[name], other[name]) for name in last)
    assert not any(torch.equal(first[name], last[name]) for name in last if "regressor" in name)
    assert_same_weights(tuned, workspace.run_single(*tune, "--set", "accumulate=2"))


@pytest.mark.slow
def test_whitening_is_the_same_in_every_process(workspace):
    workspace.run_distributed(
        *FINETUNE_ARGS, "--model", workspace.base, "--set", "optimiser=whitened", "--set", "mining_rounds=0"
    )
    one, other = (torch.load(workspace.directory / f"teachers-{rank}-2.pt") for rank in (0, 1))
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_distributed_predict_matches_single_process(workspace, monkeypatch):
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.0)
    scenes = [workspace.directory / "images" / f"scene_00{i}.tif" for i in range(3)]
    predict = ("predict", *scenes, "--model", workspace.base, "--min-score", 0, "--set", "window=256")
    threads = torch.get_num_threads()
    # One thread per window, as under torchrun: another summation order can swap close scores.
    torch.set_num_threads(2)
    try:
        workspace.run_single(*predict, "-o", workspace.directory / "one.csv")
    finally:
        torch.set_num_threads(threads)
    workspace.run_distributed(*predict, "-o", "two.csv")
    one, two = (
        [*csv.reader((workspace.directory / name).read_text().splitlines())]
        for name in ("one.csv", "two.csv")
    )
    assert len({row[0] for row in one[1:]}) == 3 and one == two


def test_unsupported_command_under_torchrun_exits_2(cli, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    result = cli("ttl")
    assert result.exit_code == 2 and "Run other commands without it" in result.stderr
