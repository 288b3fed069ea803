import os
from types import SimpleNamespace

import pytest

from fsodkit.artifacts import hashing
from fsodkit.artifacts.store import Workspace
from fsodkit.errors import InputError


@pytest.fixture
def scene(tmp_path):
    path = tmp_path / "data" / "scène.tif"
    path.parent.mkdir()
    path.write_bytes(b"1111")
    return path


def test_changed_bytes_are_detected_with_the_same_size_and_mtime(ws, make, scene):
    first = make(sources=[scene])
    before = scene.stat()
    scene.write_bytes(b"2222")
    os.utime(scene, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert make(sources=[scene]).id == "model:v2"
    with pytest.raises(InputError, match=r"scène\.tif has changed"):
        ws.check_sources(first)
    scene.write_bytes(b"1111")
    assert make(sources=[scene]).id == "model:v1"
    scene.unlink()
    with pytest.raises(InputError, match=r"scène\.tif is gone"):
        ws.check_sources(first)
    with pytest.raises(InputError, match="does not exist"):
        make(sources=[scene])


def test_unchanged_files_are_not_read_again_even_after_a_move(ws, make, scene, monkeypatch, tmp_path):
    monkeypatch.setattr(hashing, "_is_timestamp_stable", lambda *_: True)
    make(sources=[scene])
    monkeypatch.setattr(hashing, "hash_file", lambda path: pytest.fail(f"reread {path}"))
    assert make(sources=[scene], store=Workspace.open(ws.root.rename(tmp_path / "moved"))).reused


@pytest.mark.parametrize(
    ("changed_ns", "now_ns", "trusted"),
    [(5, 10**6, False), (5, 10**8, True), (10**9, 2 * 10**9, False), (10**9, 4 * 10**9, True)],
)
def test_stat_signature_is_trusted_only_after_the_clock_advances(changed_ns, now_ns, trusted):
    assert hashing._is_timestamp_stable(SimpleNamespace(st_ctime_ns=changed_ns), now_ns) == trusted


def test_equivalent_paths_match_and_a_directory_equals_its_files(make, scene, monkeypatch):
    monkeypatch.chdir(scene.parent)
    assert {make(sources=[path]).id for path in (scene, scene.name, f"../data/{scene.name}", ".")} == {
        "model:v1"
    }
    (scene.parent / "new.tif").touch()
    assert make(sources=["."]).id == "model:v2"


def test_a_source_that_changes_during_the_build_publishes_nothing(ws, make, scene):
    with pytest.raises(InputError, match=r"While note ran, .*has changed"):
        make(sources=[scene], build=lambda _: {"n": scene.write_bytes(b"22222")})
    assert not ws.load_index().entries


def test_unverifiable_source_is_never_reused(make):
    assert [make(sources=["/vsimem/scene.tif"]).id for _ in range(2)] == ["model:v1", "model:v2"]
