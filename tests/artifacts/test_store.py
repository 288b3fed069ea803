import json
import logging
import shutil

import numpy as np
import pytest

from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError

SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def model(ws, ref=None, **more):
    return ws.resolve(ref, ("model",), hint="Train one.", **more)


def test_manifest_records_the_cache_inputs_and_the_files(ws, make):
    splits = make("data", "splits")
    produced = make(inputs={"data": splits}, build=lambda _: {"n": np.int64(3), "gap": np.float32("nan")})
    fields = json.loads((ws.root / "model/v1/manifest.json").read_text())
    assert (produced.id, produced.reused) == ("model:v1", False)
    assert fields["files"] == {"note.txt": {"size": 3, "sha256": SHA256_OF_ABC}}
    assert (fields["format"], fields["seed"], fields["settings"]) == (1, 7, {"text": "abc", "seed": 7})
    assert fields["inputs"]["data"] == {"id": "splits:v1", "kind": "splits", "digest": splits.digest}
    assert (fields["summary"]["n"], fields["summary"]["gap"]) == (3, None)
    assert fields["libraries"]["numpy"] == np.__version__


def test_same_cache_inputs_are_reused_without_building(make):
    make()
    repeated = make(build=lambda _: pytest.fail("built twice"))
    assert (repeated.id, repeated.reused) == ("model:v1", True)


def test_any_changed_cache_input_creates_a_new_version(make):
    a = make("a", "splits")
    b = make("b", "splits")
    changes = [{}, {"text": "x"}, {"revision": 2}, {"stage": "other"}, {"force": True}]
    changes += [{"inputs": {"data": a}}, {"inputs": {"data": b}}]
    assert [make(**change).id for change in changes] == [f"model:v{n}" for n in range(1, 8)]


def test_rebuilt_input_is_identified_by_content(make):
    make(inputs={"data": make("a", "splits")})
    same = make("a", "splits", force=True)
    other = make("a", "splits", force=True, build=lambda d: (d.path / "extra").touch())
    assert make(inputs={"data": same}).reused
    assert not make(inputs={"data": other}).reused


def test_default_ref_is_the_latest_matching_artifact(ws, make, caplog):
    make("a"), make("bb")
    assert model(ws).id == "model:v2"
    make("a")
    with caplog.at_level(logging.INFO, "fsodkit"):
        assert model(ws).id == "model:v1"
    assert "Using model:v1" in caplog.text
    assert model(ws, predicate=lambda m: m.manifest.summary["length"] == 2).id == "model:v2"


def test_refs_by_version_path_and_tag(ws, make):
    first = make("a", tag="best")
    make("data", "splits", tag="best")
    for ref in ("model:v1", "model:best", first.path, f"{first.path}/", first.path / "manifest.json", first):
        assert model(ws, ref) == first
    make("b")
    make("b", tag="best")
    assert model(ws, "model:best").id == "model:v2"
    assert ws.resolve("splits:best", (), hint="").id == "splits:v1"


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        (None, "has no model. Train one."),
        ("splits:v1", "splits:v1 is a splits artifact, not model"),
        ("splits:v9", "has no splits:v9. The latest are: splits:v1"),
        ("nowhere", "no artifact at 'nowhere'"),
        ("", "no artifact at ''"),
        (".", "has no manifest.json"),
    ],
)
def test_invalid_refs_report_the_cause(ws, make, ref, message):
    make("data", "splits")
    with pytest.raises(InputError, match=message):
        model(ws, ref)


@pytest.mark.parametrize("tag", ["v3", "a/b", "a b", "", "a:b"])
def test_invalid_tag_is_rejected_before_building(make, tag):
    with pytest.raises(InputError, match="cannot be a tag"):
        make(tag=tag, build=lambda _: pytest.fail("built"))


def test_workspace_comes_from_the_argument_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSODKIT_WORKSPACE", "env")
    assert [Workspace.open(explicit).root.name for explicit in ("flag", None)] == ["flag", "env"]
    monkeypatch.delenv("FSODKIT_WORKSPACE")
    assert Workspace.open().root == tmp_path / "fsodkit-workspace"
    assert not list(tmp_path.iterdir())


def test_lineage_is_followed_by_digest(ws, make):
    splits = make("s", "splits")
    tuned = make("tuned", inputs={"model": make("base", inputs={"data": splits})})
    assert ws.get_input(tuned, "model").id == "model:v1"
    assert (ws.find_ancestor(tuned, "splits"), ws.find_ancestor(tuned, "model")) == (splits, tuned)
    assert ws.find_ancestor(tuned, "tiles") is None
    splits.path.rename(splits.path.with_name("v5"))
    assert ws.find_ancestor(tuned, "splits").id == "splits:v5"


def test_standalone_copy_opens_and_does_not_resolve_inputs_by_name_alone(make, tmp_path):
    original = make(inputs={"data": make("mine", "splits")})
    shutil.copytree(original, tmp_path / "copy")
    external = Workspace.open(tmp_path / "other")
    make("not mine", "splits", store=external)
    standalone = external.check_integrity(model(external, tmp_path / "copy"))
    assert (standalone.id, standalone.digest) == (str(tmp_path / "copy"), original.digest)
    assert external.find_ancestor(standalone, "splits") is None
    with pytest.raises(InputError, match="made from splits:v1, which is not in"):
        external.get_input(standalone, "data")


def test_lineage_crosses_workspaces(make, tmp_path):
    splits = make("s", "splits")
    external = Workspace.open(tmp_path / "other")
    tuned = make("tuned", store=external, inputs={"model": make(inputs={"data": splits})})
    assert external.find_ancestor(tuned, "splits") == splits
    assert Workspace.open(tmp_path / "third").find_ancestor(tuned, "splits") == splits


def test_a_restored_workspace_keeps_reuse_tags_order_and_lineage(ws, make, tmp_path):
    make("a", inputs={"data": make("s", "splits")}, tag="best"), make("b")
    make("a", inputs={"data": make("s", "splits")})
    shutil.copytree(
        ws.root, tmp_path / "moved", copy_function=shutil.copy, ignore=shutil.ignore_patterns(".*")
    )
    shutil.rmtree(ws.root)
    moved = Workspace.open(tmp_path / "moved")
    assert model(moved).id == model(moved, "model:best").id == "model:v1"
    assert moved.get_input(model(moved), "data").path == moved.root / "splits/v1"
    assert make("b", store=moved).reused


def test_index_is_rebuilt_from_the_artifact_directories(ws, make):
    make("a"), make("b")
    (ws.root / "fsodkit-index.json").write_text("{")
    with pytest.raises(InputError, match=r"fsodkit-index\.json is damaged"):
        make("a")
    (ws.root / "fsodkit-index.json").unlink()
    (ws.root / "model/v3").mkdir()
    assert model(ws).id == "model:v2"
    assert [make("a").id, make("c").id] == ["model:v1", "model:v4"]


def test_deleted_version_number_is_never_reused(make):
    shutil.rmtree(make())
    assert make().id == "model:v2"


def test_corrupt_artifact_is_neither_reused_nor_accepted_as_input(make):
    corrupted = make()
    corrupted.file("note.txt").write_text("abd")
    assert make().id == "model:v2"
    with pytest.raises(InputError, match=r"damaged: note\.txt has changed"):
        make("next", inputs={"model": corrupted})
    assert Artifact.open(corrupted.path).file("note.txt").read_text() == "abd"
