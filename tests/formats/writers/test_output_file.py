import errno
import os
from dataclasses import replace

import pytest

from fsodkit.errors import FsodkitError, InputError
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.scenes.files import list_file_parts


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "maps"


def output(directory, name, **options):
    return OutputFile(directory / name, directory.parent / "ledger", **options)


def create_writer(text):
    return lambda path: [part.write_text(text + part.suffix) for part in list_file_parts(path)]


def read_contents(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_unmodified_output_is_replaced(directory):
    for text in ("old", "new"):
        output(directory, "a.csv").write(create_writer(text))
    assert read_contents(directory) == {"a.csv": "new.csv"}


@pytest.mark.parametrize(
    ("name", "edited"), [("a.csv", "a.csv"), ("a.shp", "a.dbf"), ("a.gpkg", "a.gpkg-wal")]
)
def test_edited_output_is_replaced_only_with_overwrite(directory, name, edited):
    file = output(directory, name)
    file.write(create_writer("old"))
    (directory / edited).write_text("corrected")
    before = read_contents(directory)
    with pytest.raises(InputError, match=f"{edited}.*--overwrite"):
        file.write(create_writer("new"))
    assert read_contents(directory) == before
    replace(file, overwrite=True).write(create_writer("new"))
    assert read_contents(directory) == {part.name: "new" + part.suffix for part in list_file_parts(file.path)}


def test_full_workspace_disk_preserves_the_old_shapefile(directory, monkeypatch):
    def touch(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    output(directory, "a.shp").write(create_writer("old"))
    before = read_contents(directory)
    monkeypatch.setattr("pathlib.Path.touch", touch)
    with pytest.raises(FsodkitError, match="No space"):
        output(directory, "a.shp").write(create_writer("new"))
    assert read_contents(directory) == before


def test_stale_shapefile_index_is_removed_and_style_is_kept(directory):
    output(directory, "a.shp").write(create_writer("old"))
    for name in ("a.qix", "a.qml"):
        (directory / name).write_text("from QGIS")
    output(directory, "a.shp").write(create_writer("new"))
    assert sorted(read_contents(directory)) == ["a.cpg", "a.dbf", "a.prj", "a.qml", "a.shp", "a.shx"]


def test_an_input_is_never_replaced_even_as_a_sidecar_or_through_a_link(directory):
    directory.mkdir()
    (source := directory / "scene.prj").write_text("the scene's CRS")
    (directory / "link.csv").symlink_to(source)
    for name in ("scene.shp", "link.csv"):
        with pytest.raises(InputError, match="is an input"):
            output(directory, name, inputs=[source], overwrite=True).write(create_writer("new"))
    assert source.read_text() == "the scene's CRS"


@pytest.mark.parametrize(
    ("number", "exit_code"),
    [(errno.ENOSPC, 1), (errno.EDQUOT, 1), (errno.EFBIG, 1), (None, 1), (errno.EACCES, 2)],
)
def test_failed_write_preserves_the_old_file_and_disk_full_is_not_an_input_error(
    directory, number, exit_code
):
    cause = os.strerror(number) if number else "disk I/O error"

    def fail(path):
        path.write_text("half")
        raise OSError(number, cause if number else f"sqlite3_exec(CREATE TABLE a) failed: {cause}")

    output(directory, "a.csv").write(create_writer("old"))
    with pytest.raises(FsodkitError, match=rf"a\.csv: cannot be written \({cause}") as failure:
        output(directory, "a.csv").write(fail)
    assert failure.value.exit_code == exit_code
    assert read_contents(directory) == {"a.csv": "old.csv"}


def test_upper_case_shapefile_is_replaced_with_its_sidecars(directory):
    directory.mkdir()
    for name in ("A.SHP", "A.SHX", "A.DBF", "A.PRJ", "A.CPG", "A.QIX"):
        (directory / name).write_text("old")
    output(directory, "A.SHP", overwrite=True).write(create_writer("new"))
    assert sorted(read_contents(directory).values()) == [
        "new.cpg",
        "new.dbf",
        "new.prj",
        "new.shp",
        "new.shx",
    ]
