import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsodkit.artifacts.prune import prune_workspace

KILLED_STAGE = """
import os, pathlib, signal, sys
from fsodkit.artifacts import index, store
from fsodkit.settings.base import Settings

class Note(Settings):
    text: str = "abc"
    seed: int = 7

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def build(draft):
    (draft.scratch / "checkpoint").write_text("step 5")
    (draft.path / "note.txt").write_text("abc")
    if sys.argv[2] == "building":
        (draft.path / "half.bin").touch()
        die()
    return {}

index.Index.save = die
if sys.argv[2] == "publishing":
    pathlib.Path.rename = die
store.Workspace.open(sys.argv[1]).produce("model", stage="note", revision=1, settings=Note(), build=build)
"""


def read_scratch(draft):
    return {"found": [path.read_text() for path in draft.scratch.iterdir()]}


def fail_after_checkpoint(draft):
    (draft.scratch / "checkpoint").write_text("step 5")
    raise KeyboardInterrupt


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("moment", ["building", "publishing", "indexing"])
def test_killed_command_publishes_atomically_and_resumes(ws, make, moment):
    previous = make("earlier")
    assert subprocess.run([sys.executable, "-c", KILLED_STAGE, ws.root, moment]).returncode == -9
    published = moment == "indexing"
    assert len(list(ws.root.glob("model/*"))) == 1 + published
    repeated = ws.check_integrity(make(build=read_scratch))
    assert (repeated.id, repeated.reused, list(repeated.manifest.files)) == (
        "model:v2",
        published,
        ["note.txt"],
    )
    assert published or repeated.manifest.summary["found"] == ["step 5"]
    assert ws.check_integrity(previous) and ws.staging.list_leased() == set()


@pytest.mark.parametrize(
    ("change", "found"), [({}, ["step 5"]), ({"force": True}, []), ({"text": "other settings"}, [])]
)
def test_checkpoints_are_resumed_only_by_the_same_command(ws, make, change, found):
    with pytest.raises(KeyboardInterrupt):
        make(build=fail_after_checkpoint)
    assert not list(ws.root.rglob("note.txt"))
    assert make(build=read_scratch, **change).manifest.summary["found"] == found
    assert len(list(ws.root.rglob("checkpoint"))) == ("text" in change)


def test_concurrent_commands_build_each_cache_key_once(ws, make):
    built = []
    overlap = threading.Barrier(3, timeout=30)

    def run(text):
        return make(text, tag=text, build=lambda _: built.append(text) or {"place": overlap.wait()})

    with ThreadPoolExecutor(6) as pool:
        produced = list(pool.map(run, "abcabc"))
    assert sorted(built) == ["a", "b", "c"]
    assert produced[:3] == produced[3:] == [ws.resolve(f"model:{tag}", (), hint="") for tag in "abc"]
    assert [artifact.file("note.txt").read_text() for artifact in produced] == list("abcabc")


def test_prune_keeps_a_running_command_and_its_inputs(ws, make):
    base = make("base", inputs={"data": make("s", "splits")})

    def build(_):
        return {v.name: v.keep_reason for v in prune_workspace(ws, keep=0, checkpoints=True, remove=True)}

    tuned = make("tuned", inputs={"model": base}, build=build)
    assert tuned.manifest.summary["model:v1"] == "in use"
    assert tuned.manifest.summary["splits:v1"] == "an input of model:v1"
    assert tuned.file("note.txt").read_text() == "tuned"


def test_prune_removes_checkpoints_only_on_request(ws, make):
    with pytest.raises(KeyboardInterrupt):
        make(build=fail_after_checkpoint)
    for checkpoints, remaining in ((False, 1), (True, 0)):
        assert [v.size for v in prune_workspace(ws, keep=1, checkpoints=checkpoints, remove=True)] == [6]
        assert len(list(ws.root.rglob("checkpoint"))) == remaining


def test_prune_keeps_an_artifact_that_a_running_command_reads_by_path(ws, make):
    def build(_):
        return {v.name: v.keep_reason for v in prune_workspace(ws, keep=0, remove=True)}

    found = make(kind="detections", sources=[make("tile", "tiles").path], build=build)
    assert found.manifest.summary["tiles:v1"] == "in use"


def test_prune_keeps_the_inputs_of_the_checkpoints_that_it_keeps(ws, make):
    base = make("base", inputs={"data": make("s", "splits")})
    with pytest.raises(KeyboardInterrupt):
        make(inputs={"model": base}, build=fail_after_checkpoint)
    assert [v.keep_reason for v in prune_workspace(ws, keep=0, remove=True)] == [
        "a stopped command can resume",
        "an input of a stopped command",
        "an input of model:v1",
    ]
    prune_workspace(ws, keep=0, checkpoints=True, remove=True)
    assert not ws.load_index().entries


def test_prune_keeps_unknown_files_in_staging_and_artifact_directories(ws, make, tmp_path):
    link = make().file("note.txt")
    link.symlink_to(link.rename(tmp_path / "mine.txt"))
    (ws.root / ".fsodkit/drafts/mine").mkdir()
    decisions = prune_workspace(ws, keep=0, checkpoints=True, remove=True)
    assert [v.keep_reason for v in decisions] == ["fsodkit did not write note.txt"]
    assert link.read_text() == "abc" and (ws.root / ".fsodkit/drafts/mine").is_dir()
