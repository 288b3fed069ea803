import io
import json
import logging
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from fsodkit.cli.app import main

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

REAL_DATA_DIRECTORY = Path(
    os.environ.get("FSODKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
).resolve()


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA_DIRECTORY.is_dir():
        pytest.skip(f"no real imagery at {REAL_DATA_DIRECTORY}; set FSODKIT_TEST_DATA")
    return REAL_DATA_DIRECTORY


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def path(self):
        """The artifact path on stdout. Asserts that the command succeeded."""
        assert self.exit_code == 0, self.stderr
        return Path(self.stdout.strip())

    @property
    def json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)


@pytest.fixture(scope="session")
def run_cli():
    """In-process CLI runner for fixtures of a wider scope than `cli`. Callers must pass `-w`."""

    def run(*args):
        stdout = io.StringIO()
        stderr = io.StringIO()
        logger = logging.getLogger("fsodkit")
        with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
        return Result(exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())

    return run


@pytest.fixture
def cli(run_cli, tmp_path, monkeypatch):
    """In-process CLI runner with `tmp_path` as the working directory and the default workspace in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSODKIT_WORKSPACE", raising=False)
    return run_cli


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A file of seeded random weights for timm's smallest ResNet, so that no test needs a download."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "test_resnet.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path
