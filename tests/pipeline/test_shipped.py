"""Every shipped pipeline runs to its table on a miniature of its dataset, with a tiny network."""

import csv
import tomllib
from pathlib import Path

import pytest

from fsodkit.pipeline.file import read_pipeline
from fsodkit.pipeline.plan import make_plan
from tests.miniatures import write_miniature

PIPELINES = Path(__file__).parents[2] / "pipelines"
MINIATURE = {"nwpu-paper": "nwpu-v2"}
SHRUNK = {
    "detector.backbone": "test_resnet",
    "detector.channels": 8,
    "detector.hidden": 16,
    "detector.rois": 8,
    "detector.train_proposals": 8,
    "detector.proposals": 8,
}


PIPELINE_PARAMETERS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if "ablation" in path.stem else [])
    for path in sorted(PIPELINES.glob("*.toml"))
]


@pytest.mark.parametrize("path", PIPELINE_PARAMETERS)
def test_runs_to_its_table(path, cli, tmp_path, tiny_weights):
    pipeline = tomllib.loads(path.read_text())
    data = write_miniature(MINIATURE.get(path.stem, path.stem.split("-")[0]), tmp_path / "data", per_class=2)
    sets = {"paths.data": data, "matrix.shots": 1, "matrix.seed": 0, "base-train.weights": tiny_weights}
    sets |= {f"base-train.{key}": value for key, value in SHRUNK.items()}
    for stage in ("base-train", "finetune", *["ttl"] * ("ttl" in path.read_text())):
        sets |= {f"{stage}.steps": 2, f"{stage}.batch": 2, f"{stage}.crop": 64}
    if "ttl" in path.read_text():
        sets["ttl.sure"] = "none"
    if "novel_steps" in path.read_text():
        sets["finetune.novel_steps"] = 2
    if "split" in pipeline["matrix"]:
        sets["matrix.split"] = pipeline["matrix"]["split"][0]
    if "lists" in pipeline["paths"]:
        sets |= {"paths.lists": next(data.rglob("*box_1shot_*")).parent, "base-train.detector.short_side": 96}
    results = cli(
        "run", path.stem, *(part for key, value in sets.items() for part in ("--set", f"{key}={value}"))
    ).path
    with (results / "table.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["variant"].lstrip("'") for row in rows} == set(pipeline["variants"])
    for row in rows:
        variant = pipeline["variants"][row["variant"].lstrip("'")]
        adapts = variant.get("ttl", "ttl" in pipeline) is not False
        assert (row["learned_from_test"].lower() == "true") == adapts


def test_each_ablation_variant_changes_one_setting_of_an_earlier_one():
    earlier = []
    for run in make_plan(read_pipeline("nwpu-ablation")).runs:
        values = run.steps["finetune"].settings.model_dump(exclude={"method"})
        values["ttl"] = "ttl" in run.steps
        if values["ttl"]:
            values |= {f"ttl.{key}": value for key, value in run.steps["ttl"].settings}
        change_counts = [sum(values.get(key) != value for key, value in other.items()) for other in earlier]
        assert min(change_counts, default=1) == 1, run.key.variant
        earlier.append(values)
