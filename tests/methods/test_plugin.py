"""The plug-in of docs/plugins.md, installed with pip and run through the command line."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS, write_squares

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"
PIP_OPTIONS = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    package = tmp_path / "package"
    package.mkdir()
    for name, content in re.findall(
        r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL
    ):
        (package / name).write_text(content, encoding="utf-8")
    target = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *PIP_OPTIONS, "--target", target, package], check=True
    )
    monkeypatch.syspath_prepend(target)
    yield target
    sys.modules.pop("centre_loss", None)


def read_first_losses(model):
    with (model / "losses.csv").open() as file:
        return {name: float(value) for name, value in next(csv.DictReader(file)).items()}


def test_the_documented_plugin_trains_with_its_own_settings(site_directory, cli, tmp_path, tiny_weights):
    schedule = ("--steps", 2, *SMALL_VIEWS)
    assert cli("prepare-splits", *write_squares(tmp_path / "data")).path
    assert cli("base-train", "--backbone", tiny_weights, *schedule, *SMALL_DETECTOR).path
    command = ("finetune", "--shots", 2, "--method", "centre-loss", *schedule)

    default = cli(*command).path
    tripled = cli(*command, "--set", "centre_weight=1.5").path
    assert json.loads((tripled / "manifest.json").read_text())["settings"]["centre_weight"] == 1.5
    assert read_first_losses(default)["centre"] > 0
    assert read_first_losses(tripled)["centre"] == pytest.approx(
        3 * read_first_losses(default)["centre"], rel=0.01
    )
    assert "Did you mean centre_weight" in cli(*command, "--set", "center_weight=1").stderr

    assert cli(*command).path == default
    with (site_directory / "centre_loss.py").open("a") as file:
        file.write("# edited\n")
    assert cli(*command).path != default

    (tmp_path / "study.toml").write_text(
        '[prepare-splits]\nsources = "data"\n[base-train]\n'
        '[finetune]\nshots = 2\nmethod = "centre-loss"\ncentre_weight = 7'
    )
    assert "centre_weight" in cli("run", "study.toml", "--dry-run", "--json").stdout

    sys.path.remove(str(site_directory))
    del sys.modules["centre_loss"]
    assert cli("evaluate", "--model", default, "--json").json["summary"]["images"] == 2
    refused = cli(*command)
    assert (
        refused.exit_code == 2
        and "no method 'centre-loss'. Choose from st-fsod, tfa, defrcn" in refused.stderr
    )
