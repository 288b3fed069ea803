"""Atomic writes, directory listings and the disk space check."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PROBE_BYTES = 1 << 16


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds.

    Readers see the old file or the complete new one, whenever the writing process dies.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content` (text as UTF-8), flushed to disk. Parent directories are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())


def walk_files(directory: str | Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file below a directory, by its relative name with `/`. Links are listed, not followed."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from walk_files(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry


def list_file_names(directory: Path) -> list[str]:
    return sorted(name for name, _ in walk_files(directory))


def list_file_sizes(directory: Path) -> list[int]:
    return [entry.stat(follow_symlinks=False).st_size for _, entry in walk_files(directory)]


def check_disk_space(directory: Path) -> None:
    """Raise `OSError` if a full disk or a size limit may have truncated a file below `directory`."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.seek(max(list_file_sizes(directory), default=0))
            probe.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error
