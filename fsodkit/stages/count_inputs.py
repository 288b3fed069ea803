"""Resolving the inputs of `count`: the detections, and the scenes, AOI and plots that belong to them."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fsodkit.artifacts.manifest import hash_json
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.sources import find_changed_sources, fingerprint_sources
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.counting.plots import Plot, read_plots
from fsodkit.errors import InputError
from fsodkit.formats.discovery import VECTOR_SUFFIXES, DatasetLayout, discover_layout
from fsodkit.scenes.files import is_url, list_layer_files, resolve_existing_path
from fsodkit.scenes.sources import find_scenes, list_scene_files, resolve_scene_paths
from fsodkit.stages.inputs import find_exported_detections, names_detections_artifact
lazy from fsodkit.counting.study_area import StudyArea

log = logging.getLogger(__name__)

BASELINE_FILE = "baseline.npz"
"""In an artifact that drew plots: the detections that they were drawn for."""


@dataclass(frozen=True)
class CountInputs:
    """The inputs of one count. Exactly one of `artifact` and `layout` holds the detections."""

    workspace: Workspace
    artifact: Artifact | None
    layout: DatasetLayout | None
    scenes: tuple[str, ...]
    """Sorted; empty if they are not known."""
    zones: Path | None
    aoi: Path | None
    plots_file: Path | None
    truth: DatasetLayout | None
    since: Artifact | None
    default_min_score: float
    """That of an artifact. Every row of a file is counted, unless it was exported with every score."""

    @classmethod
    def resolve(
        cls,
        workspace: Workspace,
        detections: Ref,
        images: str | Path | Sequence[str | Path],
        zones: str | Path | None,
        aoi: str | Path | None,
        plots: str | Path | None,
        truth: str | Path | None,
        since: Ref,
    ) -> Self:
        """Find the files and artifacts behind the arguments of `count`."""
        artifact = None
        if detections is None or names_detections_artifact(detections):
            hint = "Run `fsodkit find` or `fsodkit predict` first, or name a file of detections."
            origin: Artifact | None = workspace.resolve(detections, ("detections",), hint=hint)
            artifact = origin
            is_complete_list = True
        else:
            exported = find_exported_detections(workspace, resolve_existing_path(str(detections)))
            origin = exported[0] if exported else None
            is_complete_list = exported is not None and exported[1] == 0
        scan = origin and _find_scan(workspace, origin)
        min_score = 0
        if origin and scan and is_complete_list:
            min_score = origin.manifest.summary["min_score"] or scan.manifest.summary["min_score"]
        scenes = resolve_scene_paths(images) if images else []
        if origin and not scenes:
            scenes = [image.path for image in read_detections(origin.file(DETECTIONS_FILE)).images]
            if missing := next(
                (path for path in scenes if not is_url(path) and not Path(path).exists()), None
            ):
                if artifact:
                    raise InputError(
                        f"{artifact.id} is about {missing}, which is gone. Name it with --images."
                    )
                scenes = []
        if scan and scan.manifest.stage == "predict" and not aoi:
            aoi = _find_aoi(workspace, scan)
        scenes = sorted(scenes)

        def discover(path: Ref, role: str) -> DatasetLayout:
            return discover_layout(scenes, resolve_existing_path(str(path)), layer_role=role)

        return cls(
            workspace,
            artifact,
            None if artifact else discover(detections, "detections"),
            tuple(scenes),
            _resolve_file(zones),
            _resolve_file(aoi),
            _resolve_file(plots),
            discover(truth, "truth") if truth else None,
            workspace.resolve(since, ("counts",), hint="Give --since an earlier count.") if since else None,
            min_score,
        )

    @property
    def name(self) -> str:
        """Of the detections, for messages."""
        return self.artifact.id if self.artifact else self.detections_file.name

    @property
    def detections_file(self) -> Path:
        if self.artifact:
            return self.artifact.file(DETECTIONS_FILE)
        assert self.layout
        return self.layout.files[0]

    @cached_property
    def study_area(self) -> StudyArea:
        return StudyArea.from_images(find_scenes(self.scenes), self.aoi)

    @cached_property
    def plots(self) -> list[Plot]:
        return read_plots(self.plots_file) if self.plots_file else []

    @cached_property
    def draw(self) -> Artifact | None:
        """The artifact that first drew `plots`, if the workspace has it."""
        ids = self.workspace.load_index().list_recent(("counts",)) if self.plots else []
        for id in sorted(ids, key=lambda id: int(id.partition(":v")[2])):
            if (self.workspace.get_directory(id) / BASELINE_FILE).is_file():
                with suppress(InputError):
                    artifact = Artifact.open(self.workspace.get_directory(id))
                    if artifact.manifest.summary["plots"]["design"] == self.plots[0].design:
                        return artifact
        return None

    @cached_property
    def scene_files(self) -> list[str]:
        return list_scene_files(self.scenes)

    def hash_imagery(self) -> str:
        """Return a hash of the scenes' content, whatever their paths."""
        return hash_json(sorted(fingerprint_sources(self.scene_files, self.workspace.hashes).values()))

    def hash_roles(self) -> str:
        """Return a hash of which file has which role, and of the default threshold, for the cache key."""
        layouts = [layout and layout.files for layout in (self.layout, self.truth)]
        return hash_json(
            repr([self.scenes, self.zones, self.aoi, self.plots_file, layouts, self.default_min_score])
        )

    def list_artifacts(self) -> dict[str, Artifact]:
        artifacts = {"detections": self.artifact, "plots": self.draw, "since": self.since}
        return {name: artifact for name, artifact in artifacts.items() if artifact}

    def list_sources(self) -> list[str | Path]:
        """Return the outside files that the result depends on."""
        layouts = filter(None, (self.layout, self.truth))
        layers = filter(None, (self.zones, self.aoi, self.plots_file))
        return [
            *(file for layout in layouts for file in (*layout.files, *layout.auxiliary_files)),
            *(file for layer in layers for file in list_layer_files(layer)),
            *self.scene_files,
        ]


def _resolve_file(path: str | Path | None) -> Path | None:
    if path and not resolve_existing_path(path).is_file():
        raise InputError(f"{path} is a directory. Name a file.")
    return resolve_existing_path(path) if path else None


def _find_scan(workspace: Workspace, detections: Artifact) -> Artifact:
    """Return the result of `predict` that `detections` derive from, or the oldest ancestor that is left."""
    link = detections.manifest.inputs.get("detections")
    parent = link and workspace.resolve_link(detections, link)
    return _find_scan(workspace, parent) if parent else detections


def _find_aoi(workspace: Workspace, scan: Artifact) -> Path | None:
    """Return the AOI that `scan` was restricted to, which is its only source in a vector format."""
    scenes = {Path(image.path).name for image in read_detections(scan.file(DETECTIONS_FILE)).images}
    for location, fingerprint in scan.manifest.sources.items():
        path = Path(location)
        if (
            path.suffix.lower() in (*VECTOR_SUFFIXES, ".json")
            and path.name not in scenes
            and not is_url(location)
        ):
            if find_changed_sources({location: fingerprint}, workspace.hashes):
                raise InputError(
                    f"{scan.id} covers only the AOI {path}, which has changed or is gone. "
                    "Name the area that was searched with --aoi."
                )
            log.info("Counting inside %s, the AOI of %s", path, scan.id)
            return path
    return None
