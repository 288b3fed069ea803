"""Writes `format1_models.tar.xz` and `format1_detections.json` with the source of commit 298a2d1.

    python -m tests.artifacts.make_format1_models CHECKOUT_OF_298a2d1

The archive has the model types that `format1.tar.xz` lacks. The JSON file has the best detections of every
model in both archives. Later releases are tested against the two files, so do not regenerate them.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import rasterio

from fsodkit.artifacts.store import Workspace
from tests.artifacts.make_format1 import anonymous, make_paths_relative, write_backbone
from tests.artifacts.squares import sets, write_squares

DIRECTORY = Path(__file__).resolve().parent
BACKBONE = "test_resnet.safetensors"
DETECTOR = ("frozen_stride=32", "channels=12", "hidden=16", "strides=[8, 16]", "proposals=400")
TRAINING = ("crop=96", "precision=fp32")
PINNED_COUNT = 4


def run_release(*args):
    environment = os.environ | {"PYTHONPATH": sys.argv[1]}
    subprocess.run([sys.executable, "-m", "fsodkit", *map(str, args)], env=environment, check=True)


def write_16_bit_scenes(source_directory, output_directory):
    """Copy the scenes as four 16-bit bands: a decoy band, then blue, green and red."""
    output_directory.mkdir()
    for path in source_directory.iterdir():
        with rasterio.open(path) as source:
            rgb = source.read().astype(np.uint16) * 13 + 400
            profile = source.profile | {"count": 4, "dtype": "uint16"}
        with rasterio.open(output_directory / path.name, "w", **profile) as output:
            output.write(np.stack([rgb[0, ::-1], *rgb[::-1]]))


def write_workspace():
    write_squares(Path("data"))
    write_16_bit_scenes(Path("data/scenes"), Path("data/scenes16"))
    write_backbone(BACKBONE)
    header = "image,label,xmin,ymin,xmax,ymax\n"
    Path("data/examples.csv").write_text(header + "a.tif,ship,12,16,44,48\na.tif,ship,132,74,164,106\n")
    Path("data/rejects.csv").write_text(header + "a.tif,ship,72,45,104,77\n")

    split = ("--labels", "data/labels.csv", "--novel", "bâteau", "--test-list", "data/test.txt")
    training = sets(*TRAINING, "learning_rate=0.01")
    base = ("--backbone", BACKBONE, "--steps", 80, *training, *sets(*(f"detector.{s}" for s in DETECTOR)))
    finetune = ("finetune", "--model", "model:base", "--shots", 2, "--steps", 100, *training)
    run_release("prepare-splits", "data/scenes", *split)
    run_release("base-train", *base, "--tag", "base")
    run_release(*finetune, "--tag", "default")
    run_release(*finetune, "--method", "defrcn", "--set", "calibration=true", "--tag", "defrcn")
    stream = ("--mode", "stream", "--steps", 2, *sets(*TRAINING))
    run_release("ttl", "--model", "model:default", *stream, "--tag", "streamed")

    learning = (*TRAINING, "learning_rate=0.01", *(f"detector.{s}" for s in DETECTOR))
    find = ("--backbone", BACKBONE, "--steps", 100, *sets(*(f"finetune.{s}" for s in learning)))
    files = ("--examples", "data/examples.csv", "--rejects", "data/rejects.csv")
    scenes = ("data/scenes/a.tif", "data/scenes/b.tif")
    run_release("find", *scenes, *files, *find, "--set", "scan.precision=fp32", "--tag", "find")

    run_release("prepare-splits", "data/scenes16", *split)
    run_release("tile", "--size", 256, "--overlap", 0, "--bands", "4,3,2")
    run_release("base-train", "--data", "tiles:v1", *base, "--tag", "bands")


def predict_best(model_directory):
    """Return the scene, and each class's best detections in it as rows of label, score and box."""
    card = json.loads((model_directory / "model.json").read_bytes())
    scene = "data/scenes16/c.tif" if card["bands"] == [4, 3, 2] else "data/scenes/c.tif"
    options = ("--min-score", 0, "--set", "precision=fp32", "--device", "cpu", "--overwrite")
    run_release("predict", scene, "--model", model_directory, "-o", "best.csv", *options)
    with Path("best.csv").open(encoding="utf-8-sig") as file:
        rows = [[row[1], *map(float, row[2:7])] for row in list(csv.reader(file))[1:]]
    rows.sort(key=lambda row: -row[1])
    best = [[row for row in rows if row[0] == name][:PINNED_COUNT] for name in card["classes"]]
    return {"scene": scene, "detections": [" ".join(map(str, row)) for rows in best for row in rows]}


def main():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_workspace()
        make_paths_relative(Workspace(Path("fsodkit-workspace")))
        with tarfile.open("archive", "w:xz", preset=9) as archive:
            for name in ("data", BACKBONE, "fsodkit-workspace"):
                archive.add(name, filter=anonymous)
        shutil.copyfile("archive", DIRECTORY / "format1_models.tar.xz")
    pinned = {}
    for name in ("format1", "format1_models"):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            shutil.unpack_archive(DIRECTORY / f"{name}.tar.xz")
            for model in sorted(Path("fsodkit-workspace/model").glob("v*")):
                pinned[f"{name} model:{model.name}"] = predict_best(model)
    text = json.dumps(pinned, indent=1, ensure_ascii=False)
    (DIRECTORY / "format1_detections.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
