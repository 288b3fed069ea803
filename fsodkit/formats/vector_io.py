"""Paths that are safe to pass to pyogrio, which parses `!`, `;` and `?` in a path as URI syntax."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from pyogrio.util import vsi_path

from fsodkit.scenes.files import list_file_parts

_SQLITE_JOURNALS = ("-wal", "-journal")
_SQLITE_WAL_HEADER = b"\x02\x02"
"""Bytes 18 and 19 of an SQLite database in WAL mode."""


@contextmanager
def open_read_only(path: Path) -> Iterator[str]:
    """Yield a path from which pyogrio reads the vector dataset `path` without modifying any of its files.

    That is a temporary copy if pyogrio would misparse `path`, or if SQLite would apply a journal to it.
    The copy includes the edits in a GeoPackage's `-wal` file. Read by layer index or by a listed layer name.
    """
    if _is_literal(path) and not _has_journal(path):
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="fsodkit-") as directory:
        copy = Path(directory, f"layer{path.suffix.lower()}")
        copy_dataset(path, copy)
        yield str(copy)


@contextmanager
def open_for_writing(path: Path) -> Iterator[str]:
    """Yield a path at which pyogrio creates or updates the vector dataset `path`, complete on exit."""
    if _is_literal(path):
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="fsodkit-") as directory:
        copy = Path(directory, f"layer{path.suffix.lower()}")
        if path.exists():
            copy_dataset(path, copy)
        yield str(copy)
        for journal in _list_journals(path):
            journal.unlink(missing_ok=True)
        copy_dataset(copy, path)


def copy_dataset(source: Path, destination: Path) -> None:
    """Copy the vector dataset `source`, with its Shapefile sidecars or SQLite journals, to `destination`."""
    shutil.copyfile(source, destination)
    sources = [*list_file_parts(source)[1:], *_list_journals(source)]
    destinations = [*list_file_parts(destination)[1:], *_list_journals(destination)]
    for source_file, destination_file in zip(sources, destinations, strict=True):
        if source_file.is_file():
            shutil.copyfile(source_file, destination_file)


def _list_journals(path: Path) -> list[Path]:
    """SQLite keeps journals beside the target of a symbolic link."""
    return [Path(f"{path.resolve()}{suffix}") for suffix in _SQLITE_JOURNALS]


def _has_journal(path: Path) -> bool:
    """Whether a journal exists, or opening `path` would create one."""
    with path.open("rb") as stream:
        header = stream.read(20)
    is_wal_mode = header.startswith(b"SQLite") and header.endswith(_SQLITE_WAL_HEADER)
    return is_wal_mode or any(journal.exists() for journal in _list_journals(path))


def _is_literal(path: Path) -> bool:
    """Whether pyogrio passes `path` to GDAL unchanged. A name that is not UTF-8 is not printable."""
    text = str(path.absolute())
    return text.isprintable() and vsi_path(text) == text
