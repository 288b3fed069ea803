"""Staging directories, their checkpoints, and the leases that protect artifacts in use from `prune`.

All use operating-system locks, which are released when their process exits for any reason.
"""

import logging
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.files import check_disk_space, write_atomically
from fsodkit.errors import FsodkitError

log = logging.getLogger(__name__)

_DEPENDENCIES_FILE = "needs.txt"
_STAGING_NAME = re.compile(r"[0-9a-f]{16,64}")
_NAME_LENGTH = 16
"""Hexadecimal digits in a staging, lock or lease name. Windows limits a path to 260 characters."""


class StagingArea:
    """The staging directories, locks and leases under a workspace's `.fsodkit` directory."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def lock(self, name: str) -> FileLock:
        directory = self.root / "locks"
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / f"{name}.lock")

    @contextmanager
    def lock_build(self, key: str, stage: str) -> Iterator[None]:
        """Of two commands with the same cache key, one builds while the other waits to reuse its result."""
        lock = self.lock(key[:_NAME_LENGTH])
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another command that is running the same %s", stage)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def open_directory(
        self, key: str, *, resume: bool, dependencies: Sequence[str]
    ) -> Iterator[StagingDirectory]:
        """Yield an empty staging directory.

        Its scratch directory persists after a failure, and protects `dependencies` from `prune`.
        """
        directory = self.root / "drafts" / key[:_NAME_LENGTH]
        staging = _get_staging_directory(directory)
        stale = staging.path if resume else directory
        if stale.exists():
            shutil.rmtree(stale)
        try:
            staging.path.mkdir(parents=True)
            staging.scratch.mkdir(exist_ok=True)
            write_atomically(directory / _DEPENDENCIES_FILE, "\n".join(dependencies))
            yield staging
        except BaseException:
            shutil.rmtree(staging.path if any(staging.scratch.glob("*")) else directory, ignore_errors=True)
            raise
        self.discard(key)

    def discard(self, key: str) -> None:
        """Delete the staging directory and checkpoints of `key`. Call it inside `lock_build`."""
        shutil.rmtree(self.root / "drafts" / key[:_NAME_LENGTH], ignore_errors=True)

    def list_keys(self) -> list[str]:
        """Return the start of the cache key of each running or interrupted build."""
        return [directory.name for directory in self.root.glob("drafts/*")]

    def iterate_interrupted(self) -> Iterator[StagingDirectory]:
        """Yield the staging directories of interrupted commands, each locked until the next is yielded."""
        for directory in sorted(self.root.glob("drafts/*")):
            if not _STAGING_NAME.fullmatch(directory.name) or directory.is_symlink():
                continue
            with suppress(Timeout), self.lock(directory.name).acquire(blocking=False):
                if directory.is_dir():
                    yield _get_staging_directory(directory)

    def move_to_staging(self, directory: Path) -> Path:
        """Move an artifact out of the workspace atomically. It then counts as an interrupted build."""
        target = self.root / "drafts" / secrets.token_hex(_NAME_LENGTH // 2)
        target.parent.mkdir(exist_ok=True)
        return directory.rename(target)

    @contextmanager
    def lease(self, *names: str) -> Iterator[Callable[..., None]]:
        """While this is open, `prune` keeps these digests or ids, and any given to the function yielded."""
        path = self.root / "leases" / f"{secrets.token_hex(_NAME_LENGTH // 2)}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)

        def extend_lease(*added_names: str) -> None:
            # With the index locked, a running `prune` ends first.
            with self.lock("index"), path.open("a", encoding="utf-8") as stream:
                stream.writelines(f"{name}\n" for name in added_names)

        try:
            with FileLock(path.with_suffix(".lock")):
                extend_lease(*names)
                yield extend_lease
        finally:
            _release_lease(path)

    def list_leased(self) -> set[str]:
        """The digests and ids that running commands use. Call it with the index locked."""
        names: set[str] = set()
        for path in self.root.glob("leases/*.txt"):
            try:
                with FileLock(path.with_suffix(".lock"), blocking=False):
                    pass
                _release_lease(path)
            except Timeout:
                with suppress(FileNotFoundError):
                    names.update(path.read_text(encoding="utf-8").split())
        return names


def read_dependencies(staging: StagingDirectory) -> list[str]:
    """The digests and ids without which a stopped command could not resume."""
    path = staging.path.with_name(_DEPENDENCIES_FILE)
    return path.read_text(encoding="utf-8").split() if path.exists() else []


@contextmanager
def detect_full_disk(staging: StagingDirectory) -> Iterator[None]:
    """Libraries report a full disk in their own words (torch) or not at all (Pillow), so ask the disk."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, FsodkitError | OSError):
            check_disk_space(staging.path.parent)
        raise
    check_disk_space(staging.path.parent)


def _get_staging_directory(directory: Path) -> StagingDirectory:
    return StagingDirectory(directory / "artifact", directory / "scratch")


def _release_lease(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)
