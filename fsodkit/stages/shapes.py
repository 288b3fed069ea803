"""`--geometry`: the step between inference and output that `predict`, `find` and `evaluate` share."""

from pathlib import Path
from typing import Any

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections, write_detections
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, StagingDirectory, Workspace
from fsodkit.runtime import distributed
from fsodkit.scenes.files import list_input_files
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.settings.predict import PredictSettings, ScanSettings
from fsodkit.stages.detection_summary import write_detection_overview
from fsodkit.stages.distributed import produce_distributed
from fsodkit.structures.dataset import Dataset
lazy from fsodkit.inference.shapes import ShapeFitter

REVISION = 2


def produce_shapes(
    workspace: Workspace,
    detections: Artifact,
    input_spec: InputSpec,
    settings: GeometrySettings,
    scan: ScanSettings,
    min_score: float,
    *,
    aoi: Path | None = None,
    device: str = "auto",
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Return an artifact of `detections` in which those from `min_score` up have the shape of `settings`.

    For boxes, that is `detections` itself. `input_spec`, `scan` and `aoi` are what produced it.
    """
    if settings.geometry == "box":
        return detections

    def build(staging: StagingDirectory) -> dict[str, Any]:
        if not distributed.is_main_process():
            return {}
        dataset = read_detections(detections.file(DETECTIONS_FILE))
        scan_spec = input_spec.override(scan.bands, scan.alpha)
        dataset = ShapeFitter(settings, device, scan.precision).add_shapes(
            dataset, dataset.instances.scores >= min_score, scan_spec, staging.scratch
        )
        write_detections(staging.path / DETECTIONS_FILE, dataset)
        write_detection_overview(
            staging.path, dataset, detections.manifest.summary["min_score"], aoi, settings.geometry
        )
        return {key: value for key, value in detections.manifest.summary.items() if key != "seconds"}

    shape_settings = {"geometry": settings.geometry, "segmenter": settings.segmenter, "min_score": min_score}
    return produce_distributed(
        workspace,
        "detections",
        stage="predict",
        revision=REVISION,
        settings=PredictSettings(**scan.model_dump() | shape_settings),
        build=build,
        inputs={"detections": detections},
        sources=list_segmenter_files(settings),
        force=force,
        tag=tag,
    )


def list_segmenter_files(settings: GeometrySettings) -> list[Path]:
    """Return the local files of the segmenter, if `settings` may use one and it is not a published model."""
    return list_local_model_files(settings.segmenter) if settings.has_polygons else []


def list_local_model_files(name: str) -> list[Path]:
    """Return the files of the model `name` if it is a path, and none if it is a published model."""
    return list_input_files(name) if Path(name).expanduser().exists() else []


def get_shape_settings(detections: Artifact) -> GeometrySettings:
    """Return the geometry and the segmenter that the artifact `detections` was made with."""
    stored = detections.manifest.settings
    return GeometrySettings(
        **{name: stored[name] for name in GeometrySettings.model_fields if name in stored}
    )


def read_input_spec(workspace: Workspace, detections: Artifact) -> InputSpec:
    """Return how the scenes of the artifact `detections` were rendered for its model."""
    model = workspace.find_ancestor(detections, "model")
    input_spec = read_card(model).input_spec if model else InputSpec()
    stored = detections.manifest.settings
    return input_spec.override(stored.get("bands"), stored.get("alpha"))


def add_missing_shapes(
    workspace: Workspace, artifact: Artifact, detections: Dataset, min_score: float = 0, device: str = "auto"
) -> Dataset:
    """Return the `detections` of `artifact`, with shapes for those from `min_score` up to its threshold."""
    settings = get_shape_settings(artifact)
    if not settings.has_polygons:
        return detections
    scores = detections.instances.scores
    is_missing = (scores >= min_score) & (scores < artifact.manifest.settings["min_score"])
    return ShapeFitter(settings, device).add_shapes(
        detections, is_missing, read_input_spec(workspace, artifact)
    )
