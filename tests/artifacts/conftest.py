import os
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from fsodkit.artifacts.store import Workspace
from fsodkit.settings.base import Settings
from tests.artifacts.forked import Command
from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS, sets, write_squares


class Note(Settings):
    text: str = "abc"
    seed: int = 7


@pytest.fixture
def ws(tmp_path):
    """The workspace that the `cli` fixture uses."""
    return Workspace.open(tmp_path / "fsodkit-workspace")


@pytest.fixture
def make(ws):
    """A stage that writes `text` to note.txt."""

    def stage(text="abc", kind="model", *, stage="note", revision=1, build=None, store=ws, **options):
        def write(draft):
            (draft.path / "note.txt").write_text(text)
            return (build(draft) if build else None) or {"length": len(text)}

        return store.produce(
            kind, stage=stage, revision=revision, settings=Note(text=text), build=write, **options
        )

    return stage


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny_weights):
    """For each stage, run with no injected fault: its arguments, its initial workspace, and its result."""
    if os.name != "posix":
        pytest.skip("needs fork, signals and file size limits")
    folder = tmp_path_factory.mktemp("unbroken")
    stages = {}
    training = ["--steps", 4, *SMALL_VIEWS]
    scan = sets("window=128")
    commands = [
        ["prepare-splits", *write_squares(folder / "data")],
        ["tile", "--size", 128, "--overlap", 32],
        [
            "base-train",
            "--backbone",
            tiny_weights,
            *training,
            *SMALL_DETECTOR,
            *sets("detector.proposer=anchors"),
        ],
        ["finetune", "--shots", 2, *training, *sets("mining_threshold=0", "mining_rounds=1")],
        ["ttl", "--mode", "stream", *training, *scan, *sets("upper=0.1", "lower=0.05", "sure=none")],
        ["predict", folder / "data/scenes/a.tif", *scan, "--min-score", 0, "-o", "found.csv"],
        ["evaluate", "--model", "model:v2", *sets("scan.window=128")],
    ]
    (folder / "fsodkit-workspace").mkdir()
    for args in commands:
        before = shutil.copytree(folder / "fsodkit-workspace", folder / f"before-{args[0]}")
        ended = Command(folder, args).wait()
        assert ended.exit_code == 0, ended.stderr
        stages[args[0]] = SimpleNamespace(args=args, before=before, ended=ended, folder=folder)
    return stages


@pytest.fixture
def format1(cli, ws, tmp_path):
    """The workspace of `make_format1.py`, where the `cli` fixture finds it."""
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return ws


@pytest.fixture
def format1_models(cli, ws, tmp_path):
    """The workspace of `make_format1_models.py`, where the `cli` fixture finds it."""
    shutil.unpack_archive(Path(__file__).with_name("format1_models.tar.xz"), tmp_path)
    return ws
