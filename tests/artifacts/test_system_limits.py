"""Memory exhaustion, paths that are not UTF-8, and path lengths."""

import os
import sys

import numpy as np
import pytest

from fsodkit.artifacts.prune import prune_workspace
from fsodkit.artifacts.store import Workspace
from tests.scenes.rasters import UTM, noise, write

LATIN1_NAME = os.fsdecode(b"sc\xe8ne")


def exhaust_memory(library):
    import torch

    if library == "device":
        raise torch.OutOfMemoryError("CUDA out of memory")
    return torch.empty(1 << 60, dtype=torch.uint8) if library == "torch" else np.empty(1 << 60, np.uint8)


@pytest.mark.parametrize("library", ["numpy", "torch", "device"])
def test_out_of_memory_is_one_message(cli, monkeypatch, library):
    monkeypatch.setattr(Workspace, "load_index", lambda _: exhaust_memory(library))
    result = cli("list")
    assert result.exit_code == 1 and result.stderr.startswith("Error: out of memory.")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
@pytest.mark.parametrize("role", ["file", "directory", "labels", "workspace"])
def test_a_latin1_path_is_one_message(cli, tmp_path, role):
    path = write(tmp_path / "data/a.tif", noise(3, 8, 8), **UTM)
    labels = tmp_path / f"{LATIN1_NAME}.csv"
    labels.write_text("image,label,xmin,ymin,xmax,ymax\na.tif,ship,1,1,5,5\n")
    if role in ("file", "directory"):
        path = path.rename(path.with_stem(LATIN1_NAME))
    options = {"labels": ["--labels", labels], "workspace": ["-w", LATIN1_NAME]}.get(role, [])
    result = cli("tile", path.parent if role == "directory" else path, *options)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1
    assert r"sc\xe8ne" in result.stderr and "not valid UTF-8" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
@pytest.mark.parametrize("suffix", [".csv", ".gpkg", ".shp"])
def test_a_latin1_output_directory_is_written(unbroken, cli, tmp_path, suffix):
    scene = unbroken["predict"].args[1]
    model = unbroken["finetune"].ended.path
    result = cli("predict", scene, "--model", model, "-o", f"{LATIN1_NAME}/found{suffix}", "--quiet")
    assert result.exit_code == 0, result.stderr
    assert (tmp_path / LATIN1_NAME / f"found{suffix}").stat().st_size > 0


def test_staging_paths_are_short(ws, make):
    def measure_paths(_):
        return {"length": max(len(str(path.relative_to(ws.root))) for path in ws.root.rglob("*"))}

    expected = len(".fsodkit/drafts/0123456789abcdef/artifact/note.txt")
    assert make(build=measure_paths).manifest.summary["length"] == expected


def test_a_checkpoint_of_release_0_1_is_pruned(ws):
    directory = ws.root / ".fsodkit/drafts" / ("a" * 64)
    (directory / "scratch").mkdir(parents=True)
    (directory / "scratch/checkpoint").write_bytes(b"1234")
    assert [verdict.size for verdict in prune_workspace(ws, keep=1, checkpoints=True, remove=True)] == [4]
    assert not directory.exists()
