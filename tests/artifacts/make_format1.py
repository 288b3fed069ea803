"""Writes `format1.tar.xz`: a workspace with every kind of artifact, and the scenes behind it.

    python -m tests.artifacts.make_format1

Every later release must open that archive, so it is not to be made again once format 1 is released.
Its paths are relative to the folder that it is unpacked in.
"""

import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from fsodkit.artifacts.store import Workspace
from fsodkit.pipeline.file import read_pipeline
from fsodkit.pipeline.plan import make_plan
from fsodkit.pipeline.run import run_plan
from tests.artifacts.resealing import reseal
from tests.artifacts.squares import write_squares

ARCHIVE = Path(__file__).with_name("format1.tar.xz")
PIPELINE = """
[prepare-splits]
sources = "data/scenes"
labels = "data/labels.csv"
test_list = "data/test.txt"
novel = ["bâteau"]

[tile]
size = 160
overlap = 64

[base-train]
weights = "test_resnet.safetensors"
detector = { backbone = "test_resnet", frozen_stride = 32, channels = 12, hidden = 16, strides = [8, 16] }
steps = 60
crop = 96
learning_rate = 0.01
precision = "fp32"

[finetune]
shots = 2
steps = 100
crop = 96
learning_rate = 0.01
precision = "fp32"

[variants.finetune]

[variants.streamed]
ttl = { mode = "stream", steps = 2, crop = 96, precision = "fp32" }
"""


def write_backbone(path):
    """Weights that repeat, and so compress well. They stay frozen, so all the models share them."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights = timm.create_model("test_resnet").state_dict()
    for kernel in (weight.view(-1) for weight in weights.values() if weight.ndim > 1):
        kernel.copy_(kernel[torch.arange(len(kernel)) % 503])
    save_file(weights, path)


def replace_in(path, changes):
    def changed(data):
        for old, new in changes.items():
            data = data.replace(old.encode(), new.encode())
        return data

    if path.suffix == ".npz":
        with np.load(path) as file:
            arrays = dict(file)
        if "header" in arrays:
            np.savez(
                path, **arrays | {"header": np.frombuffer(changed(arrays["header"].tobytes()), np.uint8)}
            )
    elif path.suffix in (".csv", ".html", ".json", ".md", ".tex"):
        path.write_bytes(changed(path.read_bytes()))


def make_paths_relative(ws):
    """Oldest first, since an artifact holds the digests of its inputs."""
    changes = {f"{ws.root.parent}/": ""}
    artifacts = [ws.resolve(id, (), hint="") for id in ws.load_index().entries]
    for artifact in sorted(artifacts, key=lambda artifact: artifact.manifest.created):
        for path in artifact.path.rglob("*.*"):
            replace_in(path, changes)
        changes[artifact.digest] = reseal(artifact.path)
    with ws.edit_index():
        pass
    shutil.rmtree(ws.staging.root)


def anonymous(member):
    if member.isfile():
        data = Path(member.name).read_bytes()
        for directory in (Path.cwd(), Path(sys.prefix), ARCHIVE.parents[2]):
            assert str(directory).encode() not in data, f"{member.name} names {directory}"
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_squares(Path("data"))
        write_backbone("test_resnet.safetensors")
        Path("study.toml").write_text(PIPELINE, encoding="utf-8")
        ws = Workspace(Path("fsodkit-workspace"))
        results = run_plan(make_plan(read_pipeline("study.toml"), (), "cpu"), workspace=ws, tag="kept")
        print(results.file("table.md").read_text(encoding="utf-8"))
        make_paths_relative(ws)
        with tarfile.open("archive", "w:xz") as archive:
            for name in ("data", ws.root.name):
                archive.add(name, filter=anonymous)
        shutil.copyfile("archive", ARCHIVE)
    print(f"{ARCHIVE}: {ARCHIVE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
