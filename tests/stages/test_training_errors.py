"""Requests that the training stages refuse."""

import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.trained_workspace import (
    QUICK_ARGS,
)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("base-train",), "Run `fsodkit prepare-splits` first"),
        (("finetune", "--shots", 3), "Run `fsodkit prepare-splits` first"),
        (("ttl",), "Run `fsodkit finetune --shots K` first"),
    ],
)
def test_missing_input_error_names_the_preceding_stage(cli, args, message):
    result = cli(*args)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("finetune", "--shots", 500), "fewer than the 500 shots"),
        (("finetune",), "shots is required"),
        (("finetune", "--shots", 1, "--model", "model:v2"), "already detects plane, court"),
        (("finetune", "--shots", 1, "--shot-list", "nowhere"), "nowhere"),
        (("finetune", "--shots", 1, "--detector", "r50-fpn"), "--model none"),
        (("finetune", "--shots", 1, "--set", "trains=['backbone']", *QUICK_ARGS), "keep_base=false"),
        (("ttl", "--model", "model:v1"), "is a base model"),
        (("base-train", "--backbone", "resnet19"), "neither a timm model nor a weights file"),
        (("base-train", "--backbone", "gone.safetensors"), "no weights file at gone.safetensors"),
        (("base-train", "--device", "cuda:99"), "no device 'cuda:99'"),
        (("base-train", "--set", "stepz=3"), "Did you mean steps"),
    ],
)
def test_bad_requests_exit_2_with_the_cause(trained, args, message):
    result = trained.run(*args)
    assert result.exit_code == 2 and message in result.stderr, result.stderr


def test_data_without_a_new_class_or_a_base_model_exits_2(trained, cli):
    assert cli(
        "prepare-splits",
        trained.directory / "images",
        "--labels",
        trained.directory / "labels.json",
        "--novel",
        "ship",
    ).path
    result = cli("finetune", "--shots", 1, "--model", trained.base, "--data", "splits:v1")
    assert result.exit_code == 2 and "splits:v1 has no novel class to add" in result.stderr
    assert "Run `fsodkit base-train`" in cli("finetune", "--shots", 1).stderr


def test_a_backbone_that_cannot_be_downloaded_is_not_replaced_by_random_weights(trained, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "fsodkit", "base-train", "-w", trained.directory / "ws"]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "could not be loaded" in result.stderr and "--backbone" in result.stderr


def test_weights_load_strictly(trained, tiny_weights, tmp_path):
    state = load_file(tiny_weights)
    del state["layer2.0.conv1.weight"]
    save_file(state, tmp_path / "test_resnet.safetensors")
    result = trained.run("base-train", "--backbone", tmp_path / "test_resnet.safetensors", *QUICK_ARGS)
    assert result.exit_code == 2 and "layer2.0.conv1.weight" in result.stderr
