"""fsodkit as a user installs it: outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.artifacts.squares import sets
from tests.miniatures import write_miniature

ROOT = Path(__file__).parents[1]
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def test_every_package_is_listed_for_the_wheel():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    listed = pyproject["tool"]["setuptools"]["packages"]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("fsodkit/**/*.py")}
    assert set(listed) == packages | {"fsodkit.pipelines"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_and_pipelines_run_from_installed_package(source, tmp_path, tiny_weights):
    environment = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "FSODKIT_WORKSPACE")
    }

    def run(*args, cwd=tmp_path):
        env = environment | {"HF_HUB_OFFLINE": "1"}
        result = subprocess.run(list(map(str, args)), cwd=cwd, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    clone = tmp_path / "clone"
    venv = tmp_path / "venv"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in (name for name in names if (ROOT / name).exists()):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)

    # Dependencies come from the current environment. Python ignores the .pth files in a directory that a
    # .pth file names, which excludes an editable install of fsodkit.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    python = venv / "bin/python"
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(python, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", clone)
        (target,) = tmp_path.glob("dist/fsodkit-*-py3-none-any.whl")
    else:
        author = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        )
        for args in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
            run("git", *args, cwd=clone)
        target = f"git+{clone.as_uri()}"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", target)
    packaged_files = [
        path for directory in ("fsodkit", "pipelines") for path in (clone / directory).rglob("*.*")
    ]
    pipelines = [path.stem for path in clone.glob("pipelines/*.toml")]
    shutil.rmtree(clone)

    assert Path(run(python, "-c", "import fsodkit; print(fsodkit.__file__)").strip()).is_relative_to(site)
    expected = [path.relative_to(clone).as_posix().removeprefix("fsodkit/") for path in packaged_files]
    assert [name for name in expected if not (site / "fsodkit" / name).exists()] == []

    fsodkit = venv / "bin/fsodkit"
    assert "nwpu" in pipelines
    for name in pipelines:
        assert json.loads(run(fsodkit, "run", name, "--dry-run", "--json"))["runs"], name
    settings = [f"paths.data={write_miniature('nwpu', tmp_path / 'data', per_class=2)}", "matrix.shots=1"]
    settings += [
        "matrix.seed=0",
        "ttl.sure=none",
        f"base-train.weights={tiny_weights}",
        "base-train.detector.backbone=test_resnet",
    ]
    settings += [
        f"{stage}.{override}"
        for stage in ("base-train", "finetune", "ttl")
        for override in ("steps=2", "crop=64")
    ]
    table = Path(run(fsodkit, "run", "nwpu", *sets(*settings)).strip(), "table.md").read_text(
        encoding="utf-8"
    )
    assert "finetune + ttl" in table

    demo = json.loads(run(fsodkit, "demo", "--steps", 2, "--backbone", tiny_weights, "--json"))
    assert json.loads((tmp_path / "fsodkit-demo/scores.json").read_text()) == demo["metrics"]
    assert {"found.png", "found.gpkg"} <= {path.name for path in (tmp_path / "fsodkit-demo").iterdir()}
