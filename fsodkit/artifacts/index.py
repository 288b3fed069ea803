"""The workspace index: cache keys, tags and the order of use.

The directories are authoritative. Each load synchronizes the index with them, so a kill between publishing
and indexing, or a directory that was copied in or deleted by hand, does no harm.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from fsodkit.artifacts.artifact import VERSION_PATTERN
from fsodkit.artifacts.files import write_atomically
from fsodkit.artifacts.manifest import KIND_PATTERN, MANIFEST_FILE, Manifest, read_manifest
from fsodkit.errors import InputError

INDEX_FILE = "fsodkit-index.json"


class IndexEntry(BaseModel):
    model_config = ConfigDict(defer_build=True)

    key: str = ""
    digest: str = ""
    fault: str = ""
    """Why the manifest cannot be read. The key and digest are then empty."""
    stamp: str = ""
    """The stat signature of the manifest: its size and modification time."""
    used: int = 0
    """Higher is more recent. A count, since clocks differ between the machines that share a workspace."""
    tags: list[str] = []


class Index(BaseModel):
    model_config = ConfigDict(defer_build=True)

    last_version: dict[str, int] = {}
    """By kind. It never goes down, so the id of a pruned artifact is not given to another."""
    entries: dict[str, IndexEntry] = {}
    """By id."""
    outside: dict[str, str] = {}
    """The paths of inputs outside the workspace, by digest. Not in manifests, whose paths are not trusted."""

    @classmethod
    def load(cls, root: Path) -> Index:
        path = root / INDEX_FILE
        try:
            index = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            index = cls()
        except ValidationError:
            raise InputError(
                f"{path} is damaged. Restore it, or delete it: it is then rebuilt, without the tags."
            ) from None
        index._synchronize(root)
        return index

    def save(self, root: Path) -> None:
        write_atomically(root / INDEX_FILE, self.model_dump_json(exclude_defaults=True))

    def list_recent(self, kinds: tuple[str, ...] = ()) -> list[str]:
        """Ids, of these kinds if any are given, the last written or reused first."""
        ids = [id for id in self.entries if not kinds or get_artifact_kind(id) in kinds]
        return sorted(ids, key=lambda id: -self.entries[id].used)

    def add(self, manifest: Manifest, tag: str | None) -> str:
        """Give a new artifact the next id of its kind."""
        version = self.last_version[manifest.kind] = self.last_version.get(manifest.kind, 0) + 1
        id = f"{manifest.kind}:v{version}"
        self.entries[id] = IndexEntry(key=manifest.key, digest=manifest.digest)
        self.mark_used(id, tag)
        return id

    def mark_used(self, id: str, tag: str | None) -> None:
        """Make `id` the most recent, and move the tag to it from any other artifact of its kind."""
        entry = self.entries[id]
        entry.used = self._get_last_use() + 1
        if tag:
            if tagged_id := self.find_tagged(get_artifact_kind(id), tag):
                self.entries[tagged_id].tags.remove(tag)
            entry.tags.append(tag)

    def find_directories(self, root: Path, digest: str) -> list[Path]:
        """The directories that may hold the artifact with this digest."""
        directories = [
            get_artifact_directory(root, id) for id, entry in self.entries.items() if entry.digest == digest
        ]
        return [*directories, Path(self.outside[digest])] if digest in self.outside else directories

    def find_tagged(self, kind: str, tag: str) -> str | None:
        return next(
            (id for id, e in self.entries.items() if tag in e.tags and get_artifact_kind(id) == kind), None
        )

    def _get_last_use(self) -> int:
        return max((entry.used for entry in self.entries.values()), default=0)

    def _synchronize(self, root: Path) -> None:
        stored_entries = self.entries
        last_use = self._get_last_use()
        self.entries = {}
        new_entries = []
        for kind, version, directory in _scan_artifact_directories(root):
            self.last_version[kind] = max(self.last_version.get(kind, 0), version)
            id = f"{kind}:v{version}"
            try:
                stat_result = os.stat(f"{directory}/{MANIFEST_FILE}")  # noqa: PTH116 - a Path for each triples the time
            except FileNotFoundError, NotADirectoryError:
                if (
                    id in stored_entries
                ):  # an artifact that has lost its manifest, not a directory of the user's
                    self.entries[id] = stored_entries[id]
                    _refresh_entry(stored_entries[id], Path(directory), "")
                continue
            signature = f"{stat_result.st_size} {stat_result.st_mtime_ns}"
            entry = self.entries[id] = stored_entries.get(id) or IndexEntry()
            if entry.stamp != signature or entry.fault:
                _refresh_entry(entry, Path(directory), signature)
            if id not in stored_entries:
                new_entries.append((stat_result.st_mtime_ns, version, id))
        for order, (*_, id) in enumerate(sorted(new_entries), start=last_use + 1):
            self.entries[id].used = order


def get_artifact_kind(id: str) -> str:
    return id.partition(":")[0]


def get_artifact_directory(root: Path, id: str) -> Path:
    return root.joinpath(*id.split(":"))


def _refresh_entry(entry: IndexEntry, directory: Path, signature: str) -> None:
    try:
        manifest = read_manifest(directory)
        entry.key, entry.digest, entry.fault = manifest.key, manifest.digest, ""
    except InputError as error:
        entry.key, entry.digest, entry.fault = "", "", str(error)
    entry.stamp = signature


def _scan_artifact_directories(root: Path) -> Iterator[tuple[str, int, str]]:
    for kind in root.iterdir() if root.is_dir() else ():
        if re.fullmatch(KIND_PATTERN, kind.name) and kind.is_dir():
            with os.scandir(kind) as entries:
                yield from (
                    (kind.name, int(e.name[1:]), e.path) for e in entries if VERSION_PATTERN.fullmatch(e.name)
                )
