"""The keys of stored files and of `--json` output are an interface: keys may be added, but not renamed."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.artifacts.squares import SMALL_VIEWS, sets

OPEN_TABLES = {"libraries", "notes", "sources", "files", "inputs"}
"""Mappings whose keys are data."""


def collect_keys(value, prefix=""):
    """Return the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in collect_keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    keys = {prefix + key for key in value}
    for key, item in value.items():
        is_open = key in OPEN_TABLES and isinstance(item, dict)
        keys |= collect_keys(list(item.values()) if is_open else item, f"{prefix}{key}.")
    return keys


def collect_stored_keys(directory):
    """Return the names of an artifact's files, with their JSON keys, array names and CSV columns."""
    keys = {path.name for path in directory.iterdir()}
    for path in directory.rglob("*.json"):
        keys |= collect_keys(json.loads(path.read_bytes()), f"{path.name}: ")
    for path in directory.glob("*.csv"):
        header = path.read_text(encoding="utf-8-sig").partition("\n")[0]
        keys |= {f"{path.name}: {column}" for column in header.split(",")}
    for path in directory.glob("*.npz"):
        with np.load(path) as arrays:
            keys |= {f"{path.name}: {name} {array.dtype}" for name, array in arrays.items()}
            if "header" in arrays:
                keys |= collect_keys(json.loads(arrays["header"].tobytes()), f"{path.name}: ")
    return {key for key in keys if not key.startswith("manifest.json: settings.")}  # see docs/settings.md


SPLIT = ("data/scenes", "--labels", "data/labels.csv", "--novel", "bâteau", "--test-list", "data/test.txt")
TRAINING = ("--steps", 1, *SMALL_VIEWS)
FIND = ("data/scenes/a.tif", "--examples", "data/examples.csv", "--rejects", "data/rejects.csv")
FIND_TRAINING = ("--model", "model:find", "--steps", 1, *sets("finetune.mining_rounds=0"))
STAGES = [
    ("format1", ["splits/v1"], ("prepare-splits", *SPLIT)),
    ("format1", ["evaluation/v1", "detections/v1"], ("evaluate", "--model", "model:v2")),
    ("format1_models", ["tiles/v1"], ("tile", "--data", "splits:v3", "--bands", "4,3,2")),
    ("format1_models", ["model/v2"], ("finetune", "--model", "model:base", "--shots", 1, *TRAINING)),
    ("format1_models", ["model/v4"], ("ttl", "--model", "model:default", "--mode", "stream", *TRAINING)),
    ("format1_models", ["detections/v2", "splits/v2"], ("find", *FIND, *FIND_TRAINING)),
]


@pytest.mark.parametrize(("archive", "stored", "command"), STAGES, ids=[stage[2][0] for stage in STAGES])
def test_stage_writes_every_key_of_format_1(archive, stored, command, request, cli):
    request.getfixturevalue(archive)
    expected = {name: collect_stored_keys(Path("fsodkit-workspace", name)) for name in stored}
    assert {"artifact", "id", "reused", "summary"} <= set(cli(*command, "--force", "--json").json)
    for name, keys in expected.items():
        newest = cli("list", Path(name).parent, "--json").json["artifacts"][-1]["artifact"]
        assert keys - collect_stored_keys(Path(newest)) == set(), name


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("list", "workspace artifacts.{id,artifact,kind,stage,created,size,tags,inputs}"),
        ("prune", "done remove bytes keep"),
        ("verify", "ok artifacts.model:v1.{faults,notes}"),
        (
            "show model:v2",
            "artifact id tags format needs_fsodkit kind stage revision created key digest summary_hash seed "
            "settings summary libraries sources inputs.{id,kind,digest} files.{size,sha256} "
            "lineage.{id,stage,sources,inputs,repeated}",
        ),
        (
            "run nwpu --dry-run",
            "missing steps.{step,stage,inputs,files,settings} runs.{variant,values,steps}",
        ),
    ],
)
def test_json_output_keys(format1, cli, command, expected):
    actual = collect_keys(cli(*command.split(), "--json").json)
    for pattern in expected.split():
        prefix, _, names = pattern.rstrip("}").rpartition("{")
        assert {prefix + name for name in names.split(",")} <= actual


def test_index_keys_are_unchanged_by_a_rewrite(format1, cli):
    path = Path("fsodkit-workspace/fsodkit-index.json")
    expected = collect_keys(json.loads(path.read_bytes()))
    assert cli("prepare-splits", *SPLIT).path
    assert expected <= collect_keys(json.loads(path.read_bytes()))
