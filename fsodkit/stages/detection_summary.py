"""How `find` and `predict` end: an overview image, the counts by class, and the next command."""

import logging
import shlex
from pathlib import Path

lazy import shapely

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.report.page import OVERVIEW_FILE
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
lazy from fsodkit.formats.readers.aoi import read_aoi
lazy from fsodkit.report.overview import write_overview
lazy from fsodkit.structures.shapely_conversion import get_window

log = logging.getLogger(__name__)

_MAX_EMPTY_CLASSES = 10
"""With more classes, only those that have a detection are listed."""


def write_detection_overview(
    directory: Path, detections: Dataset, min_score: float, aoi: Path | None, geometry: Geometry = "box"
) -> None:
    """Write the overview image into `directory`. With the layer `aoi`, it shows only that part of a scene."""
    windows_px = None
    if aoi:
        polygons = read_aoi(aoi, [image.path for image in detections.images], log_warnings=False)
        regions = (
            polygons[image.path] & shapely.box(0, 0, image.width, image.height) for image in detections.images
        )
        windows_px = {index: get_window(region) for index, region in enumerate(regions) if region.area}
    write_overview(directory / OVERVIEW_FILE, detections, min_score, windows_px, geometry=geometry)


def log_detection_summary(
    workspace: Workspace, artifact: Artifact, min_score: float, exported: Instances | None
) -> None:
    """Log the counts by class, the path of the overview image, and the command that estimates the objects.

    `exported` are the detections that were written to a file, if any; by default, those from `min_score` up.
    """
    if not log.isEnabledFor(logging.INFO):
        return
    detections = read_detections(artifact.file(DETECTIONS_FILE))
    instances = (
        detections.instances[detections.instances.scores >= min_score] if exported is None else exported
    )
    suffix = ", the examples included" if (instances.origin == Origin.EXAMPLE).any() else ""
    counts = instances.count_by_class(detections.classes)
    for name, count in counts.items():
        if count or len(counts) <= _MAX_EMPTY_CLASSES:
            log.info("%s: %s detection%s%s", name, f"{count:,}", "" if count == 1 else "s", suffix)
    if OVERVIEW_FILE in artifact.manifest.files:
        log.info("See where they are in %s", artifact.path / OVERVIEW_FILE)
    command = ["fsodkit", "count", artifact.id, "--sample", "30", "-o", "plots.gpkg"]
    if min_score and min_score != artifact.manifest.summary["min_score"]:
        command += ["--min-score", f"{min_score:g}"]
    if workspace.root != Workspace.open().root:
        command += ["-w", str(workspace.root)]
    log.info("For a count with an interval, draw plots to check: %s", shlex.join(command))
