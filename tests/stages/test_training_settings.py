"""How the training stages resolve their settings before they compute a reuse key."""

import json
import subprocess
import sys

import pytest
import torch

import fsodkit
from fsodkit.artifacts.store import Workspace
from fsodkit.runtime.device import Runtime
from fsodkit.settings.find import FindSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.load import load_settings
from fsodkit.settings.training import TrainingSettings
from fsodkit.settings.ttl import TtlSettings
from fsodkit.stages import base_train
from fsodkit.stages.hardware import resolve_hardware
from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS, write_squares

SCHEDULE = ("--steps", 1, *SMALL_VIEWS)


@pytest.fixture
def splits(cli, tmp_path):
    return cli("prepare-splits", *write_squares(tmp_path / "data")).path


def use_hardware(monkeypatch, device, bf16):
    monkeypatch.setattr(Runtime, "select", lambda *_: Runtime(torch.device(device), bf16))


def test_a_model_is_reused_only_on_hardware_with_the_same_schedule(splits, cli, monkeypatch):
    monkeypatch.setattr(base_train, "_build_model", lambda *_: {})
    versions = []
    for hardware in [("cpu", False), ("cuda", True), ("cpu", True), ("cpu", False)]:
        use_hardware(monkeypatch, *hardware)
        versions.append(cli("base-train").path.name)
    assert versions == ["v1", "v2", "v3", "v1"]
    assert cli("base-train", "--device", "cpu", "--set", "precision=fp32").path.name == "v1"


def test_a_later_process_resolves_the_hardware_without_torch(tmp_path, monkeypatch):
    use_hardware(monkeypatch, "cuda", True)
    assert resolve_hardware(Workspace(tmp_path), TrainingSettings()).device == "cuda"
    script = (
        "import sys; from fsodkit.stages import hardware as h;"
        "print(h.resolve_hardware(h.Workspace.open(sys.argv[1]), h.TrainingSettings()).device, "
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "cuda False\n"


def test_a_stride_64_level_needs_the_stride_32_level(splits, cli):
    for command in (["base-train"], ["finetune", "--model", "none", "--shots", 1]):
        result = cli(*command, "--set", "detector.strides=[8,16,64]")
        assert result.exit_code == 2 and "Add 32, or remove 64" in result.stderr


def test_all_shots_and_a_single_path_for_ttl(splits, cli, tiny_weights):
    assert cli("base-train", "--backbone", tiny_weights, *SCHEDULE, *SMALL_DETECTOR).path
    assert cli("finetune", "--shots", "all", *SCHEDULE, "--json").json["summary"]["shots"] == 8
    assert "shots = 'some'" in cli("finetune", "--shots", "some").stderr
    adapted = fsodkit.ttl("data/scenes/c.tif", settings=TtlSettings(steps=1, crop=64, sure=None))
    assert adapted.manifest.summary["images"] == 1
    assert json.loads(adapted.file("model.json").read_text())["learned_from_test"]


@pytest.mark.parametrize("changes", [{}, {"method": "tfa"}, {"collage": 0.1, "st_rpn": True}])
def test_find_settings_from_python_equal_those_from_the_command_line(changes):
    from_python = FindSettings(finetune=FinetuneSettings(shots="all", steps=100, **changes))
    overrides = [f"finetune.{name}={json.dumps(value)}" for name, value in (changes | {"steps": 100}).items()]
    assert from_python == load_settings(FindSettings, sets=overrides)
    adapted = from_python.finetune.adapt_to_inputs(False, False)
    assert (adapted.steps, adapted.optimiser) == (100, "adamw" if "method" in changes else "muon")
