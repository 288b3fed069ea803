"""Failure recovery of every stage in a real process: kills, a full disk, concurrency and divergence."""

import shutil
import signal
from functools import partial

import pytest

from fsodkit.artifacts.schemas.detections import read_detections
from fsodkit.artifacts.store import Artifact
from tests.artifacts.forked import Command, context, fill_disk, pause

STAGES = {
    "prepare-splits": ("splits", "objects.npz"),
    "tile": ("tiles", "annotations.json"),
    "base-train": ("model", "weights.safetensors"),
    "finetune": ("model", "weights.safetensors"),
    "ttl": ("model", "weights.safetensors"),
    "predict": ("detections", "detections.npz"),
    "evaluate": ("evaluation", "metrics.json"),
}
"""The kind that each makes, and its main file."""
FULL = "File too large. Free some space (see `fsodkit prune`), then run the same command again.\n"
INTERRUPTED = "Interrupted. Run the same command again to go on.\n"
FAULTS = {
    "SIGKILL": (-9, ""),
    "SIGINT": (130, INTERRUPTED),
    "SIGTERM": (130, INTERRUPTED),
    "full disk": (1, FULL),
}
"""The exit code and the last words."""
IN_SCRATCH = "open .*/scratch/"
WRITING_OUTPUT = [r"mkdir .*\.fsodkit-\w+$"]


def list_injection_points(stage, fault):
    kind, main_file = STAGES[stage]
    publishing = rf"rename .*/{kind}/v\d+$"
    found = {
        "starting": ["open .*/drafts/"],
        "checkpointing": [IN_SCRATCH] * 4,
        "writing": [f"open .*/artifact/{main_file}"],
        "finishing": ["open .*/artifact/manifest.json"],
        "publishing": [publishing],
        "indexing": [publishing, "open .*fsodkit-index"],
    }
    if stage == "prepare-splits":  # it has no checkpoints
        del found["checkpointing"]
    if fault == "full disk":  # a rename needs no disk space
        del found["publishing"]
    skipped = {
        "SIGINT": ("starting", "finishing", "publishing"),
        "SIGTERM": ("starting", "finishing", "indexing"),
    }
    return {name: point for name, point in found.items() if name not in skipped.get(fault, ())}


def stat_published_files(workspace):
    """Return a signature of each artifact's files, which changes if one is rewritten."""
    paths = workspace.glob("[a-z]*/**/*")
    files = (path for path in paths if path.is_file() and not path.is_relative_to(workspace / "tensorboard"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def result(folder):
    """Reports are excluded: they contain the stages' durations."""
    files = Artifact.open(folder).manifest.files
    return {name: content for name, content in files.items() if not name.endswith(".html")}


def assert_clean_exit(ended, exit_code, last_words):
    assert ended.exit_code == exit_code and ended.stderr.endswith(last_words), ended.stderr
    assert "Traceback" not in ended.stderr and ended.path is None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", STAGES)
def test_repeatedly_interrupted_stage_gives_the_same_result(unbroken, stage, fault, cli, ws, tmp_path):
    baseline = unbroken[stage]
    (kind, _) = STAGES[stage]
    shutil.copytree(baseline.before, ws.root)
    previous = stat_published_files(ws.root)
    versions = len(list(ws.root.glob(f"{kind}/*")))
    inject_fault = fill_disk if fault == "full disk" else partial(signal.raise_signal, getattr(signal, fault))
    for name, point in list_injection_points(stage, fault).items():
        ended = Command(tmp_path, baseline.args, inject_fault, point).wait()
        assert_clean_exit(ended, *FAULTS[fault])
        assert cli("verify").exit_code == 0, name
        assert previous.items() <= stat_published_files(ws.root).items(), name
        assert len(list(ws.root.glob(f"{kind}/*"))) == versions + (name == "indexing"), name
        if name == "writing" and stage != "prepare-splits":
            assert ended.checkpoints < baseline.ended.checkpoints, "it started again from the beginning"

    ended = Command(tmp_path, baseline.args).wait()
    assert ended.path == ws.root / kind / f"v{versions + 1}", ended.stderr
    assert result(ended.path) == result(baseline.ended.path)
    assert not list(ws.root.glob(".fsodkit/drafts/*"))
    if stage == "predict":
        assert (tmp_path / "found.csv").read_bytes() == (baseline.folder / "found.csv").read_bytes()


def test_predict_resumes_in_the_middle_of_a_scene(unbroken, ws, tmp_path):
    baseline = unbroken["predict"]
    shutil.copytree(baseline.before, ws.root)
    kill = partial(signal.raise_signal, signal.SIGKILL)
    assert Command(tmp_path, baseline.args, kill, [IN_SCRATCH] * 3).wait().exit_code == -9
    ended = Command(tmp_path, baseline.args).wait()
    found = read_detections(ended.path / "detections.npz")
    assert len(found.images) == 1 and len(found.instances) > 10
    assert f"Resuming after window 2 of {baseline.ended.checkpoints}" in ended.stderr
    assert result(ended.path) == result(baseline.ended.path)


@pytest.mark.parametrize("name", ["index.gpkg", "contact_sheet.jpg"])
def test_truncated_file_is_never_published(unbroken, name, ws, tmp_path):
    """GDAL writes one file, and Pillow, which ignores a short last write, the other."""
    baseline = unbroken["tile"]
    shutil.copytree(baseline.before, ws.root)
    almost = partial(fill_disk, (baseline.ended.path / name).stat().st_size - 1)
    point = ["open .*/" + ("annotations.json" if name == "index.gpkg" else name)]
    ended = Command(tmp_path, baseline.args, almost, point).wait()
    assert ended.exit_code == 1 and "Traceback" not in ended.stderr, ended.stderr
    assert ended.stderr.endswith((FULL, "Check that the disk has room.\n"))
    assert not list(ws.root.glob("tiles/*"))


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson", ".csv", ".json"])
def test_previous_output_survives_a_kill_and_a_full_disk(unbroken, suffix, cli, ws, tmp_path):
    shutil.copytree(unbroken["evaluate"].before, ws.root)
    args = [*unbroken["predict"].args[:-1], f"found{suffix}"]
    assert cli(*args).exit_code == 0
    previous = {path: path.read_bytes() for path in tmp_path.glob("found.*")}
    largest = max(map(len, previous.values()))
    faults = [(partial(fill_disk, room), WRITING_OUTPUT) for room in (64, largest - 1)]
    if suffix != ".shp":  # its several files cannot be replaced in one step
        faults.append((partial(signal.raise_signal, signal.SIGKILL), [r"rename .*/found\."]))
    for fault, point in faults:
        ended = Command(tmp_path, args, fault, point).wait()
        assert ended.exit_code != 0 and "Traceback" not in ended.stderr, ended.stderr
        assert {path: path.read_bytes() for path in tmp_path.glob("found.*")} == previous
    assert cli(*args).exit_code == 0


def test_prune_works_on_a_full_disk(unbroken, cli, ws, tmp_path):
    shutil.copytree(unbroken["evaluate"].before, ws.root)
    for args, left in ((["prune", "--keep", 0], 6), (["prune", "--keep", 0, "--yes"], 0)):
        ended = Command(tmp_path, args, partial(fill_disk, 0), [""]).wait()
        assert ended.exit_code == 0, ended.stderr
        assert len(cli("list", "--json").json["artifacts"]) == left
    assert not list(ws.root.rglob("manifest.json"))


def test_concurrent_commands_succeed_and_see_no_partial_artifact(unbroken, cli, ws, tmp_path):
    shutil.copytree(unbroken["ttl"].before, ws.root)
    tuning = [*unbroken["finetune"].args, "--train-seed", 1]
    commands = [unbroken["ttl"].args, tuning, unbroken["predict"].args, unbroken["evaluate"].args]
    lines, ends = zip(*(context().Pipe() for _ in commands), strict=True)
    running = [
        Command(tmp_path, args, partial(pause, end), ["open .*/artifact/manifest.json"])
        for args, end in zip(commands, ends, strict=True)
    ]
    try:
        assert all(line.poll(120) for line in lines)
        running.append(Command(tmp_path, tuning))
        assert cli("prune", "--keep", 0, "--checkpoints", "--yes", "--json").json["remove"] == []
        assert [item["id"] for item in cli("list", "model", "--json").json["artifacts"]] == [
            "model:v1",
            "model:v2",
        ]
        assert cli("verify").exit_code == 0
    finally:
        for line in lines:
            line.send("go on")
    adapted, tuned, _, evaluated, duplicate = ends = [command.wait() for command in running]
    assert [ended.exit_code for ended in ends] == [0] * 5, [ended.stderr for ended in ends]
    assert (duplicate.path, duplicate.checkpoints) == (tuned.path, 0)
    assert result(adapted.path) == result(unbroken["ttl"].ended.path)
    assert result(evaluated.path) == result(unbroken["evaluate"].ended.path)
    assert len(list(ws.root.glob("model/*"))) == 4 and cli("verify").exit_code == 0


def test_artifact_bytes_depend_on_the_seed_and_not_on_the_process(unbroken, cli):
    for baseline in unbroken.values():
        assert result(cli(*baseline.args).path) == result(baseline.ended.path), baseline.args[0]
    for stage in ("base-train", "finetune", "ttl"):
        baseline = unbroken[stage]
        model = {"finetune": ["--model", "model:v1"], "ttl": ["--model", "model:v2"]}.get(stage, [])
        other = cli(*baseline.args, *model, "--seed", 1).path
        assert result(other)["weights.safetensors"] != result(baseline.ended.path)["weights.safetensors"]


@pytest.mark.parametrize(
    ("stage", "steps"), [("base-train", 4), ("finetune", 4), ("ttl", 4), ("base-train", 1)]
)
def test_diverged_training_publishes_no_model(unbroken, stage, steps, cli, ws):
    """With one step, no loss is computed from the weights that are not finite."""
    shutil.copytree(unbroken[stage].before, ws.root)
    previous = stat_published_files(ws.root)
    ended = cli(*unbroken[stage].args, "--steps", steps, "--set", "learning_rate=1e42")
    assert (ended.exit_code, ended.stdout) == (1, ""), ended.stderr
    assert "not finite. No model was written. Try" in ended.stderr and "learning_rate" in ended.stderr
    assert stat_published_files(ws.root) == previous
