"""`tile`: scenes or splits in; tiles with their clipped labels out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.tile import TileSettings
lazy from fsodkit.artifacts.schemas.splits import read_splits
lazy from fsodkit.data.tiles import write_tiles_artifact
lazy from fsodkit.formats.discovery import discover_layout
lazy from fsodkit.formats.labels import read_layout
lazy from fsodkit.scenes.sources import find_scenes, list_scene_files, resolve_scene_paths
lazy from fsodkit.structures.dataset import Dataset
lazy from fsodkit.structures.instances import Instances

REVISION = 3


class _ModelTileSettings(TileSettings):
    """The cache key of tiles that are cut to score one model."""

    input_spec: InputSpec
    subset: str = "test"


def tile(
    sources: Sequence[str | Path] | str | Path = (),
    *,
    data: Ref = None,
    labels: str | Path | None = None,
    settings: TileSettings | None = None,
    input_spec: InputSpec | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Cut `sources` (files, directories or URLs), with `labels` if given; or else the splits `data`.

    `input_spec` is the preprocessing of a model to score. It replaces the `bands`, `alpha` and `scaling` of
    `settings`, and only the test scenes of `data` are cut.
    """
    store = Workspace.open(workspace)
    resolved = settings or TileSettings()
    spec = input_spec or InputSpec(bands=resolved.bands, alpha=resolved.alpha, scaling=resolved.scaling)
    if input_spec:
        preprocessing = spec.model_dump(include={"bands", "alpha", "scaling"})
        resolved = _ModelTileSettings(**resolved.model_dump() | preprocessing, input_spec=spec)
    sources = [sources] if isinstance(sources, str | Path) else sources
    if sources and data is not None:
        raise InputError("Both scenes and --data were given. Tile one or the other.")
    if labels is not None and not sources:
        raise InputError(f"--labels {labels} needs its scenes: `fsodkit tile SCENE... --labels FILE`.")
    if labels is None and (resolved.label_field or resolved.label_format):
        raise InputError("--label-field and --label-format describe --labels, which was not given.")

    inputs: dict[str, Artifact] = {}
    files: list[str | Path] = []
    if sources:
        layout = None if labels is None else discover_layout(sources, labels, resolved.label_format)
        paths = layout.image_paths if layout else resolve_scene_paths(sources)
        files = [*list_scene_files(paths), *([*layout.files, *layout.auxiliary_files] if layout else [])]
    else:
        hint = "Run `fsodkit prepare-splits` first, or name scenes: `fsodkit tile scene.tif`."
        inputs["splits"] = store.resolve(data, ("splits",), hint=hint)
        store.check_sources(inputs["splits"])

    def build(staging: StagingDirectory) -> dict[str, Any]:
        warning_counts: dict[str, int] = {}
        if not sources:
            scenes = read_splits(inputs["splits"].path, with_polygons=True)
            if isinstance(resolved, _ModelTileSettings):
                scenes = scenes.filter_subset(resolved.subset)
        elif layout:
            labelled = read_layout(layout, resolved.label_field)
            scenes, warning_counts = labelled.dataset, dict(labelled.warning_counts)
        else:
            scenes = Dataset(find_scenes(paths), (), Instances.from_boxes())
        summary = write_tiles_artifact(scenes, resolved, spec, staging)
        return summary | {"notes": warning_counts | summary["notes"]}

    return store.produce(
        "tiles",
        stage="tile",
        revision=REVISION,
        settings=resolved,
        build=build,
        inputs=inputs,
        sources=files,
        force=force,
        tag=tag,
    )
