"""File hashes, cached while a file's size, times and inode stay the same."""

import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fsodkit.artifacts.files import write_atomically
from fsodkit.artifacts.manifest import FileRecord
from fsodkit.progress import track

THREADED_BYTES = 1 << 18
"""Below this mean file size, threads cost more than they save."""


def hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class HashCache:
    """One small file for each directory hashed. Losing any of them costs only time."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def hash_files(
        self, directory: Path, names: Iterable[str], *, reread: bool = False
    ) -> dict[str, FileRecord]:
        """The size and hash of each named file in `directory`. What is not a regular file is left out."""
        now_ns = time.time_ns()
        stats = _stat_regular_files(directory, names)
        if not stats:
            return {}
        signatures = {
            name: _compute_stat_signature(stat_result, now_ns) for name, stat_result in stats.items()
        }
        hashes = _refresh_record(
            self._get_record_path(directory),
            signatures,
            lambda stale: _hash_files([directory / n for n in stale], sum(stats[n].st_size for n in stale)),
            reread=reread,
        )
        return {name: FileRecord(stat_result.st_size, hashes[name]) for name, stat_result in stats.items()}

    def compute_normalized_hashes(
        self, directory: Path, names: Iterable[str], hash_function: Callable[[Path], str]
    ) -> dict[str, str]:
        """`hash_function` of each named regular file, cached while it and its SQLite `-wal` are unchanged."""
        now_ns = time.time_ns()
        signatures = {
            name: _compute_stat_signature(stat_result, now_ns)
            for name, stat_result in _stat_regular_files(directory, names).items()
        }
        if not signatures:
            return {}
        for name in [name for name in signatures if name.lower().endswith(".gpkg")]:
            with suppress(FileNotFoundError):
                wal_signature = _compute_stat_signature(
                    Path(f"{(directory / name).resolve()}-wal").stat(), now_ns
                )
                signatures[name] = (
                    f"{signatures[name]} {wal_signature}" if signatures[name] and wal_signature else ""
                )
        record = self._get_record_path(directory).with_suffix(".normalized.json")
        return _refresh_record(
            record, signatures, lambda stale: [hash_function(directory / n) for n in stale]
        )

    def invalidate(self, directory: Path) -> None:
        self._get_record_path(directory).unlink(missing_ok=True)

    def _get_record_path(self, directory: Path) -> Path:
        """Named by inode, so that publishing an artifact or moving the workspace keeps its hashes."""
        name = directory.stat().st_ino or hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]
        return self.root / f"{name}.json"


def _refresh_record(
    record: Path,
    signatures: Mapping[str, str],
    compute_hashes: Callable[[list[str]], list[str]],
    *,
    reread: bool = False,
) -> dict[str, str]:
    """The hash of each name in `signatures`: from `record` if its signature is equal, else computed."""
    cached: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        cached = json.loads(record.read_bytes())
    stale = [
        n
        for n, signature in signatures.items()
        if reread or not signature or n not in cached or cached[n][0] != signature
    ]
    updates = {
        name: [signatures[name], value] for name, value in zip(stale, compute_hashes(stale), strict=True)
    }
    if any(cached.get(name) != entry for name, entry in updates.items()):
        cached |= updates
        with suppress(OSError):  # a read-only workspace still works
            write_atomically(record, json.dumps(cached))
    return {name: cached[name][1] for name in signatures}


def _stat_regular_files(directory: Path, names: Iterable[str]) -> dict[str, os.stat_result]:
    stats = {}
    for name in names:
        try:
            stat_result = os.stat(f"{directory}/{name}")  # noqa: PTH116 - a Path for each file triples the time
        except FileNotFoundError, NotADirectoryError:
            continue
        if stat.S_ISREG(stat_result.st_mode):
            stats[name] = stat_result
    return stats


def _compute_stat_signature(stat_result: os.stat_result, now_ns: int) -> str:
    """Empty if the file is too recent to cache. Tools can restore the modification time, but not ctime."""
    if not _is_timestamp_stable(stat_result, now_ns):
        return ""
    return f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns} {stat_result.st_ino}"


def _is_timestamp_stable(stat_result: os.stat_result, now_ns: int) -> bool:
    """A file written within the last tick of its file system's clock could change under one signature."""
    has_coarse_clock = stat_result.st_ctime_ns % 10**9 == 0
    return now_ns - stat_result.st_ctime_ns > (2 * 10**9 if has_coarse_clock else 2 * 10**7)


def _hash_files(paths: list[Path], total_bytes: int) -> list[str]:
    if not paths:
        return []
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        threaded = total_bytes > THREADED_BYTES * len(paths)
        hashes = pool.map(hash_file, paths) if threaded else map(hash_file, paths)
        return list(track(hashes, "Hashing files", total=len(paths)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
