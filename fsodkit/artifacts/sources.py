"""Fingerprints of the files and URLs that a stage reads from outside the workspace.

A fingerprint's prefix names its method: `sha256:` (the bytes), `normalized:` (see `hash_normalized`), `http:`
(the server's validator) or `unchecked:`. A recorded fingerprint is checked by the method that produced it.
"""

# A dataset has tens of thousands of files, and pathlib is slow to take each apart.
# ruff: noqa: PTH112, PTH118, PTH122

import functools
import hashlib
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fsodkit.artifacts.files import list_file_names
from fsodkit.artifacts.hashing import HashCache
from fsodkit.artifacts.normalization import EMPTY_HASH, NORMALIZED_SUFFIXES, hash_normalized
from fsodkit.credentials import register_credentials, strip_credentials
from fsodkit.errors import InputError, check_path_encoding
from fsodkit.scenes.files import (
    IMAGE_SUFFIXES,
    INSTANCE_MASK_SUFFIX,
    SEMANTIC_MASK_SUFFIX,
    is_url,
    list_layer_files,
)
from fsodkit.scenes.sidecars import SidecarFinder
lazy from fsodkit.scenes.remote import open_remote_file
lazy from fsodkit.scenes.sources import list_scene_files

HEAD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 23
_HTTP = re.compile(r"(/vsicurl/)?https?://|/vsicurl\?", re.IGNORECASE)
_UNCHECKED, _NORMALIZED = "unchecked:", "normalized:"
_NO_CONTENT = _NORMALIZED + EMPTY_HASH
_DERIVED_SUFFIXES = (".gpkg-wal", ".gpkg-shm", ".ovr")


def fingerprint_sources(sources: Iterable[str | Path], cache: HashCache) -> dict[str, str]:
    """Absolute location -> fingerprint, in the order given. A directory stands for every file below it.

    Omitted are credentials in URLs, a GeoPackage's journals (its own fingerprint covers their edits),
    external overviews, and an `.aux.xml` that holds only cached statistics.
    """
    resolved = functools.cache(os.path.realpath)
    locations: list[str] = []
    for source in map(str, sources):
        if is_url(source):
            locations.append(register_credentials(source))
        elif os.path.isdir(source):
            locations += (str(Path(resolved(source), name)) for name in list_file_names(Path(source)))
        else:
            directory, name = os.path.split(source)
            locations.append(os.path.join(resolved(directory), name))  # a link keeps its own name
    locations = [location for location in locations if not location.lower().endswith(_DERIVED_SUFFIXES)]
    found = _compute_fingerprints(locations, cache)
    for location in locations:
        check_path_encoding(location)
        if location not in found:
            raise InputError(f"{location} does not exist or is not a regular file. Check the path.")
    return {location: found[location] for location in locations if found[location] != _NO_CONTENT}


def find_changed_sources(recorded: Mapping[str, str], cache: HashCache) -> dict[str, str]:
    """Location -> "is gone" or "has changed", for each source that is no longer as recorded."""
    checkable = [
        location for location, fingerprint in recorded.items() if not fingerprint.startswith(_UNCHECKED)
    ]
    if any(map(is_url, checkable)):
        _register_source_credentials(checkable)
    hashed_as_bytes = {location for location in checkable if not recorded[location].startswith(_NORMALIZED)}
    found = _compute_fingerprints(checkable, cache, hashed_as_bytes)
    return {
        strip_credentials(location): "has changed" if location in found else "is gone"
        for location in checkable
        if found.get(location) != recorded[location]
    }


def find_source_changes(recorded: Mapping[str, str], cache: HashCache) -> dict[str, str]:
    """`find_changed_sources`, and "was added" for each new sidecar that changes how a source is read."""
    changes = find_changed_sources(recorded, cache)
    finder = SidecarFinder()
    sidecars: list[str] = []
    for location, fingerprint in recorded.items():
        suffix = os.path.splitext(location)[1].lower()
        if (
            location in changes
            or is_url(location)
            or location.endswith((INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX))
        ):
            continue
        if suffix in IMAGE_SUFFIXES:
            sidecars += finder.find_sidecars(location)
        elif suffix in (".shp", ".gpkg") and not fingerprint.startswith(_NORMALIZED):
            sidecars += (str(path) for path in list_layer_files(Path(location)) if path.stat().st_size)
    added = _compute_fingerprints([path for path in sidecars if path not in recorded], cache)
    return changes | {
        location: "was added" for location, fingerprint in added.items() if fingerprint != _NO_CONTENT
    }


def _register_source_credentials(locations: Iterable[str]) -> None:
    """Register the credentials in recorded URLs, and in the source URLs of recorded VRT files."""
    for location in locations:
        if is_url(location):
            register_credentials(location, is_stored=True)
        if location.partition("?")[0].lower().endswith(".vrt"):
            with suppress(InputError):  # its own fingerprint reports a VRT that is missing or damaged
                list_scene_files([location])


def _compute_fingerprints(
    locations: Iterable[str], cache: HashCache, hashed_as_bytes: Collection[str] = ()
) -> dict[str, str]:
    """Location -> fingerprint, for those that exist. Files in `hashed_as_bytes` are not normalized."""
    urls = []
    groups: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for location in dict.fromkeys(locations):
        if is_url(location):
            urls.append(location)
        else:
            directory, name = os.path.split(location)
            is_normalized = name.lower().endswith(NORMALIZED_SUFFIXES) and location not in hashed_as_bytes
            groups[directory, is_normalized][name] = location
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(urls, pool.map(_fingerprint_url, urls), strict=True))
    for (directory, is_normalized), names in groups.items():
        if is_normalized:
            hashes = cache.compute_normalized_hashes(Path(directory), names, hash_normalized)
            found |= {names[name]: _NORMALIZED + value for name, value in hashes.items()}
        else:
            contents = cache.hash_files(Path(directory), names)
            found |= {names[name]: f"sha256:{content.sha256}" for name, content in contents.items()}
    return found


def _fingerprint_url(url: str) -> str:
    """Hash the server's validator and the first bytes, or the whole body if there is no reliable validator.

    Other protocols than HTTP, such as s3://, get a unique value, so that their results are never reused.
    """
    if not _HTTP.match(url):
        return f"{_UNCHECKED}{uuid.uuid4().hex}"
    with open_remote_file(url) as file:
        etag, last_modified = file.fetch_headers("ETag", "Last-Modified")
        if validator := etag if etag.startswith('"') else last_modified:
            head = file.read_range(0, HEAD_BYTES)
            return "http:" + hashlib.sha256(f"{validator} {file.size} ".encode() + head).hexdigest()
        digest = hashlib.sha256()
        for offset in range(0, file.size, _CHUNK_BYTES):
            digest.update(file.read_range(offset, _CHUNK_BYTES))
        return f"sha256:{digest.hexdigest()}"
