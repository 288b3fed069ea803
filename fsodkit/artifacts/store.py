"""The workspace: find artifacts, follow their lineage, and make new ones."""

import json
import logging
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fsodkit.artifacts.artifact import VERSION_PATTERN, Artifact, Ref, StagingDirectory
from fsodkit.artifacts.files import list_file_names
from fsodkit.artifacts.hashing import HashCache
from fsodkit.artifacts.index import INDEX_FILE, Index, get_artifact_directory
from fsodkit.artifacts.manifest import (
    FORMAT,
    FORMAT_SINCE,
    KIND_PATTERN,
    MANIFEST_FILE,
    InputLink,
    Manifest,
    compute_cache_key,
    compute_content_digest,
    get_library_versions,
    hash_json,
    write_manifest,
)
from fsodkit.artifacts.sources import find_changed_sources, find_source_changes, fingerprint_sources
from fsodkit.artifacts.staging import StagingArea, detect_full_disk
from fsodkit.credentials import redact_json
from fsodkit.errors import InputError, check_path_encoding
from fsodkit.settings.base import Settings

__all__ = ["Artifact", "Ref", "StagingDirectory", "Workspace"]

log = logging.getLogger(__name__)

_TAG = re.compile(r"\w[\w.+-]{0,99}")
_REFERENCE = re.compile(rf"({KIND_PATTERN}):({_TAG.pattern})")


class Workspace:
    """A directory of artifacts, `<kind>/v<N>/`. It is created when the first is written."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The workspace {self.root} is a file. Name a folder with --workspace.")
        self.staging = StagingArea(self.root / ".fsodkit")
        self.hashes = HashCache(self.root / ".fsodkit" / "hashes")

    @classmethod
    def open(cls, workspace: Workspace | str | Path | None = None) -> Workspace:
        """The workspace given, else `$FSODKIT_WORKSPACE`, else `./fsodkit-workspace`."""
        if isinstance(workspace, Workspace):
            return workspace
        return cls(Path(workspace or os.environ.get("FSODKIT_WORKSPACE") or "fsodkit-workspace"))

    def load_index(self) -> Index:
        return Index.load(self.root)

    @contextmanager
    def edit_index(self) -> Iterator[Index]:
        with self.staging.lock("index"):
            index = self.load_index()
            yield index
            index.save(self.root)

    def get_directory(self, id: str) -> Path:
        return get_artifact_directory(self.root, id)

    def find_containing_artifacts(self, sources: Iterable[str]) -> set[str]:
        """The ids of the artifacts that contain the files `sources`, such as a directory of tiles."""
        pattern = re.compile(
            rf"{re.escape(str(self.root))}[/\\]({KIND_PATTERN})[/\\]({VERSION_PATTERN.pattern})[/\\]"
        )
        return {":".join(match.groups()) for match in map(pattern.match, sources) if match}

    def resolve(
        self,
        ref: Ref,
        kinds: tuple[str, ...],
        *,
        predicate: Callable[[Artifact], bool] | None = None,
        hint: str,
    ) -> Artifact:
        """The artifact that `ref` names, of one of `kinds` (of any, if empty).

        If `ref` is None, return the most recently used artifact that satisfies `predicate`. `hint` is
        appended to error messages.
        """
        expected_kinds = " or ".join(kinds)
        if ref is not None:
            artifact = ref if isinstance(ref, Artifact) else Artifact.open(self.locate(ref))
            if kinds and artifact.kind not in kinds:
                raise InputError(f"{artifact.id} is a {artifact.kind} artifact, not {expected_kinds}. {hint}")
            return artifact
        for id in self.load_index().list_recent(kinds):
            artifact = Artifact.open(self.get_directory(id))
            if predicate is None or predicate(artifact):
                log.info("Using %s, from %s", artifact.id, artifact.manifest.stage)
                return artifact
        raise InputError(
            f"The workspace {self.root} has no {'fitting ' if predicate else ''}{expected_kinds}. {hint}"
        )

    def locate(self, ref: str | Path) -> Path:
        """The directory that a path, `kind:vN` or `kind:TAG` names."""
        match = _REFERENCE.fullmatch(str(ref))
        if not match:
            path = Path(ref).expanduser()
            if not str(ref) or not path.exists():
                raise InputError(
                    f"There is no artifact at '{ref}'. Give a directory, a .zip, a version such as model:v3 "
                    "or a tag such as model:best; `fsodkit list` shows them."
                )
            return path.parent if path.name == MANIFEST_FILE else path
        index = self.load_index()
        id = match[0] if match[0] in index.entries else index.find_tagged(*match.groups())
        if id is None:
            recent_ids = [
                " ".join([id, *index.entries[id].tags]) for id in index.list_recent((match[1],))[:8]
            ]
            hint = f"The latest are: {', '.join(recent_ids)}." if recent_ids else "Check --workspace."
            raise InputError(f"The workspace {self.root} has no {ref}. {hint} `fsodkit list` shows them all.")
        return self.get_directory(id)

    def resolve_link(self, artifact: Artifact, link: InputLink) -> Artifact | None:
        """The input that `link` names, identified by its digest: in this workspace or in `artifact`'s."""
        for directory in self._iterate_candidate_directories(artifact, link):
            with suppress(InputError):
                candidate = Artifact.open(directory)
                if candidate.digest == link.digest:
                    return candidate
        return None

    def _iterate_candidate_directories(self, artifact: Artifact, link: InputLink) -> Iterator[Path]:
        roots = dict.fromkeys([self.root, artifact.workspace_root or self.root])
        if _REFERENCE.fullmatch(link.id):
            yield from (get_artifact_directory(root, link.id) for root in roots)
        for root in roots:
            if root == self.root or (root / INDEX_FILE).exists():
                yield from Index.load(root).find_directories(root, link.digest)

    def get_input(self, artifact: Artifact, name: str) -> Artifact:
        link = artifact.manifest.inputs.get(name)
        if link is None:
            raise InputError(f"{artifact.id} was made with no {name}. Name the {name} to use.")
        candidate = self.resolve_link(artifact, link)
        if candidate is None:
            raise InputError(
                f"{artifact.id} was made from {link.id}, which is not in {self.root}. Use the workspace it "
                "was made in (--workspace), or copy that artifact into this one."
            )
        return self.check_integrity(candidate)

    def find_ancestor(self, artifact: Artifact, kind: str) -> Artifact | None:
        """The nearest artifact of `kind` in the lineage, itself included; None if none can be found."""
        queue = deque([artifact])
        visited_digests = {artifact.digest}
        while queue:
            current = queue.popleft()
            if current.kind == kind:
                return current if current is artifact else self.check_integrity(current)
            # Stop at a direct input of that kind: if it is missing, an older ancestor would be wrong.
            links = list(current.manifest.inputs.values())
            direct = [link for link in links if link.kind == kind]
            for link in direct[:1] or links:
                if link.digest not in visited_digests and (candidate := self.resolve_link(current, link)):
                    visited_digests.add(link.digest)
                    queue.append(candidate)
        return None

    def check_integrity(self, artifact: Artifact) -> Artifact:
        """The artifact, if its files are as they were written."""
        if errors := artifact.find_file_errors(self.hashes):
            raise InputError(
                f"{artifact.path} is damaged: {_format_errors(errors)}. Restore it, or run `fsodkit "
                f"{artifact.manifest.stage}` again as before."
            )
        return artifact

    def check_sources(self, artifact: Artifact) -> None:
        """Raise `InputError` if a source file of `artifact` has changed since it was built."""
        if changes := find_source_changes(artifact.manifest.sources, self.hashes):
            raise InputError(
                f"{artifact.id} depends on outside files, and {_format_errors(changes)}. Undo that change, "
                f"or run `fsodkit {artifact.manifest.stage}` and the later stages again."
            )

    def produce(
        self,
        kind: str,
        *,
        stage: str,
        revision: int,
        settings: Settings,
        build: Callable[[StagingDirectory], dict[str, Any]],
        inputs: Mapping[str, Artifact] = {},
        sources: Sequence[str | Path] = (),
        force: bool = False,
        tag: str | None = None,
    ) -> Artifact:
        """Return the artifact with this cache key: the existing one, or a new one from `build`.

        `build` writes files under `staging.path` and returns the summary. `sources` are the outside files and
        URLs that it reads. Raise `revision` with any change to what `build` gives.
        """
        check_tag(tag)
        check_path_encoding(str(self.root))
        cache_inputs: dict[str, Any] = {
            "kind": kind,
            "stage": stage,
            "revision": revision,
            "settings": redact_json(settings.model_dump(mode="json")),
            "inputs": {name: InputLink(id=a.id, kind=a.kind, digest=a.digest) for name, a in inputs.items()},
            "sources": fingerprint_sources(sources, self.hashes),
        }
        key = compute_cache_key(**cache_inputs)
        dependencies = [
            *(a.digest for a in inputs.values()),
            *self.find_containing_artifacts(cache_inputs["sources"]),
        ]
        with self.staging.lease(*dependencies), self.staging.lock_build(key, stage):
            self._record_external_inputs(inputs.values())
            if not force and (existing := self._reuse(key, tag)):
                self.staging.discard(key)  # left by a command that was killed just after publishing
                log.info("Reusing %s: %s has run with these settings and inputs", existing.id, stage)
                return existing
            for artifact in inputs.values():
                self.check_integrity(artifact)
            with self.staging.open_directory(key, resume=not force, dependencies=dependencies) as staging:
                manifest = self._build(staging, build, key, cache_inputs)
                artifact = self._publish(staging, manifest, tag)
        log.info("Wrote %s", artifact.id)
        return artifact

    def _record_external_inputs(self, inputs: Iterable[Artifact]) -> None:
        if outside := {a.digest: str(a.location) for a in inputs if a.workspace_root != self.root}:
            with self.edit_index() as index:
                index.outside |= outside

    def _reuse(self, key: str, tag: str | None) -> Artifact | None:
        index = self.load_index()
        for id in (id for id in index.list_recent() if index.entries[id].key == key):
            with self.staging.lease(index.entries[id].digest):
                try:
                    artifact = self.check_integrity(Artifact.open(self.get_directory(id)))
                except InputError as error:
                    log.warning("Not reusing %s. %s", id, error)
                    continue
                with self.edit_index() as latest:
                    latest.mark_used(id, tag)
                return replace(artifact, reused=True)
        return None

    def _build(
        self,
        staging: StagingDirectory,
        build: Callable[[StagingDirectory], dict[str, Any]],
        key: str,
        cache_inputs: dict[str, Any],
    ) -> Manifest:
        started = time.monotonic()
        with detect_full_disk(staging):
            summary = build(staging)
        if changes := find_changed_sources(cache_inputs["sources"], self.hashes):
            shutil.rmtree(staging.scratch, ignore_errors=True)
            raise InputError(
                f"While {cache_inputs['stage']} ran, {_format_errors(changes)}. "
                "Run it again once that is over."
            )
        files = self.hashes.hash_files(staging.path, list_file_names(staging.path))
        summary = {"seconds": round(time.monotonic() - started, 3), **summary}
        json_summary = json.loads(
            to_json(summary, inf_nan_mode="null", fallback=lambda array: array.tolist())
        )
        json_summary = redact_json(json_summary)
        return Manifest(
            format=FORMAT,
            needs_fsodkit=FORMAT_SINCE,
            created=datetime.now(UTC),
            key=key,
            digest=compute_content_digest(key, files),
            seed=cache_inputs["settings"].get("seed"),
            summary=json_summary,
            summary_hash=hash_json(json_summary),
            libraries=get_library_versions(),
            files=files,
            **cache_inputs,
        )

    def _publish(self, staging: StagingDirectory, manifest: Manifest, tag: str | None) -> Artifact:
        write_manifest(staging.path, manifest)
        with self.edit_index() as index:
            id = index.add(manifest, tag)
            directory = self.get_directory(id)
            directory.parent.mkdir(exist_ok=True)
            staging.path.rename(directory)
        return Artifact.open(directory)


def check_tag(tag: str | None) -> None:
    if tag is not None and (not _TAG.fullmatch(tag) or VERSION_PATTERN.fullmatch(tag)):
        raise InputError(
            f"{tag!r} cannot be a tag. Use up to 100 letters, digits and _ . + -, and not a version like v3."
        )


def _format_errors(errors: Mapping[str, str]) -> str:
    name, error = next(iter(errors.items()))
    return f"{name} {error}" + (f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else "")
