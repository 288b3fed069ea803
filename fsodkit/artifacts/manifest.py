"""`manifest.json`: what an artifact holds and how it was made."""

import functools
import hashlib
import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple
lazy from importlib import metadata

from pydantic import (
    BaseModel,
    ConfigDict,
    StringConstraints,
    ValidationError,
    field_serializer,
    field_validator,
)

from fsodkit import __version__
from fsodkit.errors import InputError

MANIFEST_FILE = "manifest.json"
FORMAT = 1
FORMAT_SINCE = "0.1.0"
"""The first release that reads `FORMAT`. Older releases name it when they refuse the artifact."""
MAX_BYTES = 1 << 30
LIBRARIES = (
    "hotcoco",
    "numpy",
    "pycocotools",
    "pyogrio",
    "rasterio",
    "shapely",
    "timm",
    "torch",
    "torchvision",
)
KIND_PATTERN = r"[a-z][a-z_-]*"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class FileRecord(NamedTuple):
    """A file's size in bytes and its hash."""

    size: int
    sha256: str


class InputLink(_Record):
    """An input artifact. The digest identifies it; the id only says where to look first."""

    id: str
    kind: str
    digest: str


class _Header(_Record):
    """The two fields that every format, present or future, has."""

    format: int
    needs_fsodkit: str


class Manifest(_Header):
    kind: Annotated[str, StringConstraints(pattern=f"^{KIND_PATTERN}$")]
    stage: str
    revision: int
    created: datetime
    key: str
    """`compute_cache_key` of the recipe."""
    digest: str
    """`compute_content_digest` of the recipe and the files."""
    summary_hash: str
    """`hash_json` of the summary, which holds times and so is not part of the digest."""
    seed: int | None
    settings: dict[str, Any]
    summary: dict[str, Any]
    libraries: dict[str, str]
    inputs: dict[str, InputLink]
    sources: dict[str, str]
    """The fingerprint of each outside file or URL that was read."""
    files: dict[str, FileRecord]

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, FileRecord]) -> dict[str, FileRecord]:
        for name in files:
            if not is_contained_path(name):
                raise ValueError(f"{name!r} points outside the artifact")
        return files

    @field_serializer("files")
    def _named(self, files: dict[str, FileRecord]) -> dict[str, dict[str, Any]]:
        return {name: {"size": content.size, "sha256": content.sha256} for name, content in files.items()}

    def compute_hashes(self) -> dict[str, str]:
        """Return the `key`, `digest` and `summary_hash` that the other fields determine."""
        key = compute_cache_key(
            self.kind, self.stage, self.revision, self.settings, self.inputs, self.sources
        )
        digest = compute_content_digest(key, self.files)
        return {"key": key, "digest": digest, "summary_hash": hash_json(self.summary)}

    def has_valid_hashes(self) -> bool:
        return all(getattr(self, name) == value for name, value in self.compute_hashes().items())


def is_contained_path(name: str) -> bool:
    """Whether a relative name with `/` separators stays below its directory, on every platform."""
    parts = name.replace("\\", "/").split("/")
    return "" not in parts and ".." not in parts and name[1:2] != ":" and "\0" not in name


def compute_cache_key(
    kind: str,
    stage: str,
    revision: int,
    settings: Mapping[str, Any],
    inputs: Mapping[str, InputLink],
    sources: Mapping[str, str],
) -> str:
    """A hash of everything that decides a stage's result."""
    digests = {name: link.digest for name, link in inputs.items()}
    return hash_json([kind, stage, revision, settings, digests, list(sources.items())])


def compute_content_digest(key: str, files: Mapping[str, FileRecord]) -> str:
    """An artifact's identity. It leaves out times and version numbers, so a rebuild can equal the first."""
    return hash_json([key, files])


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def get_library_versions() -> dict[str, str]:
    """The versions of Python, of fsodkit and of the libraries it uses, found without importing them."""
    versions = {"fsodkit": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    if path.is_symlink():
        raise InputError(f"{path} is a link. Copy the artifact's files themselves, not links to them.")
    if not path.is_file():
        raise InputError(
            f"{directory} is not an artifact: it has no {MANIFEST_FILE}. Name a folder that fsodkit wrote, "
            f"such as "
            "fsodkit-workspace/model/v1, and copy such folders whole."
        )
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the {MAX_BYTES >> 30} GiB limit of a manifest. Restore it.")
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        header = _Header.model_validate(fields)
        if header.format > FORMAT:
            raise InputError(
                f"{directory} has artifact format {header.format}, "
                f"and fsodkit {__version__} reads up to format "
                f"{FORMAT}. Upgrade to fsodkit {header.needs_fsodkit} or later."
            )
        return Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(
        f"{path} is damaged ({cause}). Restore the folder, or delete it and run its stage again."
    )


def write_manifest(directory: Path, manifest: Manifest) -> None:
    text = json.dumps(manifest.model_dump(mode="json"), indent=1)
    (directory / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")
