import json

import pytest

from fsodkit.artifacts.store import Artifact
from fsodkit.errors import InputError


def rewrite(artifact, **changes):
    path = artifact.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_newer_format_is_rejected_with_the_required_version(ws, make):
    make("older")
    rewrite(make(), format=2, needs_fsodkit="3.1.0", files="changed shape")
    for ref in ("model:v2", None):
        with pytest.raises(InputError, match=r"format 2.*Upgrade to fsodkit 3\.1\.0"):
            ws.resolve(ref, ("model",), hint="")


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "..\\x", "C:/x", ""])
def test_file_names_cannot_escape_the_artifact_directory(make, name):
    artifact = make()
    with pytest.raises(InputError, match="points outside"):
        artifact.file(name)
    rewrite(artifact, files={name: {"size": 0, "sha256": ""}})
    with pytest.raises(InputError, match="points outside"):
        Artifact.open(artifact.path)


def test_links_cannot_escape_the_artifact_directory(ws, make, tmp_path):
    artifact = make()
    artifact.file("note.txt").rename(tmp_path / "outside.txt")
    (artifact.path / "note.txt").symlink_to(tmp_path / "outside.txt")
    with pytest.raises(InputError, match="points outside"):
        artifact.file("note.txt")
    assert artifact.find_file_errors(ws.hashes) == {"note.txt": "is a link"}


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1', b'{"format": 1}', b"\xff\xfe{"])
def test_corrupt_manifest_error_names_the_file(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        Artifact.open(tmp_path)


@pytest.mark.parametrize("field", ["settings", "summary", "files"])
def test_edited_manifest_is_detected(ws, make, field):
    artifact = make()
    rewrite(artifact, **{field: {}})
    assert Artifact.open(artifact.path).find_file_errors(ws.hashes) == {"manifest.json": "has changed"}
