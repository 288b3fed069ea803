"""`list`, `show`, `verify` and `prune`, through the command line."""

import shutil

import pytest


def test_list_is_sorted_by_last_use(cli, make):
    make("a", inputs={"data": make("s", "splits")}), make("bb", tag="best"), make("s", "splits")
    lines = [line.split() for line in cli("list").stdout.splitlines()]
    assert [(line[0], line[-1]) for line in lines[1:3]] == [("model:v1", "splits:v1"), ("model:v2", "best")]
    assert lines[3][0] == "splits:v1"
    models = cli("list", "model", "--json").json["artifacts"]
    assert [(item["id"], item["size"], item["tags"]) for item in models] == [
        ("model:v1", 1, []),
        ("model:v2", 2, ["best"]),
    ]


def test_read_only_commands_create_no_workspace(cli, ws):
    assert [cli(verb).exit_code for verb in ("list", "prune", "verify")] == [0, 0, 2]
    assert not ws.root.exists()


def test_show_prints_the_lineage_and_escapes_markup(cli, make, tmp_path):
    (tmp_path / "[bold]:ship:.tif").touch()
    splits = make("s", "splits", stage="prepare-splits", sources=[tmp_path / "[bold]:ship:.tif"])
    base = make("b", stage="base-train", inputs={"data": splits})
    make("[/red]", stage="finetune", inputs={"model": base, "data": splits}, tag="best")
    shown = cli("show", "model:best").stdout
    assert '"[/red]"' in shown and "model:v2, tagged best" in shown
    assert shown.partition("Lineage\n")[2].splitlines() == [
        "model:v2 (finetune)",
        "├── model: model:v1 (base-train)",
        "│   └── data: splits:v1 (prepare-splits)",
        f"│       └── {tmp_path}/[bold]:ship:.tif",
        "└── data: splits:v1 (prepare-splits, as above)",
    ]
    shutil.rmtree(base)
    about = cli("show", "model:v2", "--json").json
    assert (about["settings"]["text"], about["files"]["note.txt"]["size"]) == ("[/red]", 6)
    assert about["lineage"]["inputs"]["model"]["stage"] is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("note.txt", "abd", "model:v1: note.txt has changed"),
        ("note.txt", None, "model:v1: note.txt is missing"),
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", "{", "manifest.json is damaged"),
    ],
)
def test_verify_detects_a_changed_or_missing_file(cli, make, name, content, message):
    path = make().path / name
    make("other")
    assert cli("verify").exit_code == 0
    path.write_text(content) if content else path.unlink()
    result = cli("verify", "--json")
    assert (result.exit_code, result.json["ok"]) == (2, False)
    assert message in result.stderr and "1 of 2 artifacts failed" in result.stderr
    assert cli("verify", "model:v2").exit_code == cli("list").exit_code == 0


def test_verify_checks_sources_on_request(cli, make, tmp_path):
    (tmp_path / "scene.tif").touch()
    make(sources=[tmp_path / "scene.tif"])
    (tmp_path / "scene.tif").unlink()
    assert cli("verify").exit_code == 0
    assert "scene.tif is gone" in cli("verify", "--sources").stderr


def test_prune_previews_and_removes_only_unreferenced_artifacts(cli, ws, make):
    make("tagged", inputs={"data": make("needed", "splits")}, tag="paper")
    make("old", inputs={"data": make("needed only by the old", "splits")})
    (make("annotated").path / "my-notes.txt").touch()
    make("edited").file("note.txt").write_text("my edit")
    make("latest", sources=[make("read by path", "tiles").file("note.txt")])
    make("latest", "splits"), make("latest", "tiles")
    (ws.root / "model/v9").mkdir()
    (ws.root / "model/mine.txt").touch()
    before = set(ws.root.glob("[!.]*/*"))

    assert "Add --yes to free 25 bytes" in cli("prune").stderr
    assert set(ws.root.glob("[!.]*/*")) == before
    assert cli("prune", "--yes", "--json").json["keep"] == {
        "model:v1": "tagged paper",
        "model:v3": "fsodkit did not write my-notes.txt",
        "model:v4": "fsodkit did not write note.txt",
        "model:v5": "a recent result of note",
        "splits:v1": "an input of model:v1",
        "splits:v3": "a recent result of note",
        "tiles:v1": "an input of model:v5",
        "tiles:v2": "a recent result of note",
    }
    assert before - set(ws.root.glob("[!.]*/*")) == {ws.root / "model/v2", ws.root / "splits/v2"}
    assert not list(ws.root.glob(".fsodkit/drafts/*"))


def test_prune_keeps_a_linked_artifact_and_its_target(cli, make, tmp_path):
    path = make().path
    path.symlink_to(path.rename(tmp_path / "archive"))
    assert cli("prune", "--keep", 0, "--yes", "--json").json["remove"] == []
    assert (path / "note.txt").read_text() == "abc"


def test_prune_stops_at_an_unreadable_manifest(cli, make):
    splits = make("s", "splits")
    (make(inputs={"data": splits}).path / "manifest.json").write_text('{"format": 9, "needs_fsodkit": "9.0"}')
    result = cli("prune", "--keep", 0, "--yes")
    assert result.exit_code == 2 and "fsodkit 9.0" in result.stderr
    assert splits.path.exists()


def test_prune_keeps_a_finished_find_when_a_later_one_stopped_after_its_examples(cli, make):
    make("found", "detections", stage="find", inputs={"splits": make("ten", "splits", stage="find")})
    make("eleven", "splits", stage="find")
    assert set(cli("prune", "--json").json["keep"]) == {"detections:v1", "splits:v1", "splits:v2"}
