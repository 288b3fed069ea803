"""Recomputing the hashes of an edited artifact, as anyone can."""

from fsodkit.artifacts.files import list_file_names
from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.manifest import (
    MANIFEST_FILE,
    FileRecord,
    compute_cache_key,
    compute_content_digest,
    hash_json,
    read_manifest,
    write_manifest,
)


def reseal(folder):
    """Recompute the artifact's hashes, and return its new digest."""
    old = read_manifest(folder)
    paths = {name: folder / name for name in list_file_names(folder) if name != MANIFEST_FILE}
    files = {name: FileRecord(path.stat().st_size, hash_file(path)) for name, path in paths.items()}
    key = compute_cache_key(old.kind, old.stage, old.revision, old.settings, old.inputs, old.sources)
    hashes = {
        "key": key,
        "digest": compute_content_digest(key, files),
        "summary_hash": hash_json(old.summary),
    }
    write_manifest(folder, old.model_copy(update={"files": files, **hashes}))
    return hashes["digest"]
