"""The three training stages through the real command line, on synthetic scenes with a tiny backbone."""

import csv
from types import SimpleNamespace

from fsodkit.synthetic.scenes import RARE_CLASSES, write_synthetic_dataset

TEST_SCENES = (9, 10, 11)

QUICK_ARGS = ("--steps", 4, "--set", "crop=96", "--set", "batch=2")

SMALL_MODEL_ARGS = ("--set", "detector.channels=16", "--set", "detector.hidden=32")

LOW_THRESHOLD_ARGS = (
    "--set",
    "mining_threshold=0",
    "--set",
    "box_threshold=0.1",
    "--set",
    "rpn_threshold=0.01",
)

TTL_ARGS = (
    "--steps",
    3,
    "--set",
    "crop=96",
    "--set",
    "upper=0.1",
    "--set",
    "lower=0.05",
    "--set",
    "sure=none",
)


def read_weight_bytes(model):
    return (model / "weights.safetensors").read_bytes()


def read_shot_rows(model):
    with (model / "shots.csv").open() as file:
        return [tuple(row.values()) for row in csv.DictReader(file)]


def build_workspace(directory, run_cli, tiny_weights):
    write_synthetic_dataset(directory, scenes=12, size=384, seed=1)
    (directory / "test.txt").write_text("\n".join(f"scene_{i:03d}" for i in TEST_SCENES))

    def run_pipeline(labels, workspace_root, *shot_list):
        def run(*args):
            return run_cli(*args, "-w", workspace_root)

        split = ("--novel", ",".join(RARE_CLASSES), "--test-list", directory / "test.txt")
        assert run("prepare-splits", directory / "images", "--labels", labels, *split).path
        assert run("tile", "--size", 256, "--overlap", 64).path
        base = run("base-train", "--backbone", tiny_weights, *QUICK_ARGS, *SMALL_MODEL_ARGS).path
        tuned = run("finetune", "--shots", 2, *shot_list, *QUICK_ARGS, *LOW_THRESHOLD_ARGS).path
        return SimpleNamespace(run=run, base=base, tuned=tuned, adapted=run("ttl", *TTL_ARGS).path)

    artifacts = run_pipeline(directory / "labels.json", directory / "ws")
    return SimpleNamespace(**vars(artifacts), directory=directory, run_pipeline=run_pipeline)
