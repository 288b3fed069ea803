"""A finished artifact, and one that is being built."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from fsodkit.artifacts.files import list_file_names, walk_files
from fsodkit.artifacts.hashing import HashCache
from fsodkit.artifacts.manifest import MANIFEST_FILE, Manifest, is_contained_path, read_manifest
from fsodkit.errors import InputError
lazy from fsodkit.artifacts.archive import extract_model

VERSION_PATTERN = re.compile(r"v[1-9][0-9]*")


class FileError(StrEnum):
    """How a file differs from its manifest entry. The value completes a sentence about the file."""

    CHANGED = "has changed"
    MISSING = "is missing"
    LINK = "is a link"


@dataclass(frozen=True)
class StagingDirectory:
    """The directories in which a stage builds an artifact."""

    path: Path
    """Empty at the start. What is written here becomes the artifact."""
    scratch: Path
    """For checkpoints: as the same command left it if it was stopped, and never published."""


@dataclass(frozen=True)
class Artifact:
    """An immutable directory and its manifest. It can be used wherever a path can."""

    path: Path
    manifest: Manifest = field(repr=False, compare=False)
    reused: bool = field(default=False, compare=False)
    """Whether the stage that returned it reused it."""
    archive: Path | None = field(default=None, compare=False)
    """The zip file that it was opened from. `path` is then a temporary directory."""

    @classmethod
    def open(cls, directory: str | Path) -> Artifact:
        """Open the artifact in `directory`, which may also be the zip file of a model."""
        path = Path(directory).resolve()
        if not path.is_file():
            return cls(path, read_manifest(path))
        extracted = extract_model(path)
        return cls(extracted, read_manifest(extracted), archive=path)

    def __fspath__(self) -> str:
        return str(self.location)

    @property
    def location(self) -> Path:
        """The path by which another process can open it."""
        return self.archive or self.path

    @property
    def id(self) -> str:
        """Such as `model:v3`; the path, for a zip file or a directory outside any workspace."""
        return f"{self.kind}:{self.path.name}" if self.workspace_root else str(self.location)

    @property
    def workspace_root(self) -> Path | None:
        """The workspace that it lies in."""
        is_in_workspace = self.path.parent.name == self.kind and VERSION_PATTERN.fullmatch(self.path.name)
        return self.path.parent.parent if is_in_workspace else None

    @property
    def kind(self) -> str:
        return self.manifest.kind

    @property
    def digest(self) -> str:
        return self.manifest.digest

    @property
    def size(self) -> int:
        """Bytes in all its files."""
        return sum(content.size for content in self.manifest.files.values())

    def file(self, name: str) -> Path:
        """The path of a file or directory inside the artifact. Names and links that lead out are refused."""
        path = self.path / name
        if not is_contained_path(name) or not path.resolve().is_relative_to(self.path):
            raise InputError(f"{self.path}: {name!r} points outside the artifact. Get an unaltered copy.")
        return path

    def find_file_errors(self, cache: HashCache, *, reread: bool = False) -> dict[str, FileError]:
        """Return the error of each damaged file, by name. Added regular files are not errors."""
        expected = self.manifest.files
        entries = dict(walk_files(self.path) if self.path.is_dir() else ())
        links = {name: FileError.LINK for name, entry in entries.items() if entry.is_symlink()}
        present = [name for name in expected if name in entries and name not in links]
        records = cache.hash_files(self.path, present, reread=reread)
        errors = {} if self.manifest.has_valid_hashes() else {MANIFEST_FILE: FileError.CHANGED}
        for name, content in expected.items():
            if records.get(name) != content:
                errors[name] = FileError.CHANGED if name in entries else FileError.MISSING
        return errors | links

    def list_paths(self) -> list[Path]:
        """The files that it consists of, which no output may replace."""
        return [self.archive] if self.archive else list(self.path.rglob("*"))

    def list_added_files(self) -> list[str]:
        """Files in the directory that fsodkit did not write."""
        return [
            name
            for name in list_file_names(self.path)
            if name != MANIFEST_FILE and name not in self.manifest.files
        ]


Ref = Artifact | str | Path | None
"""An artifact, its path, `kind:vN` or `kind:TAG`. None selects the most recently used suitable one."""
