"""`count`: detections in; counts by class, zone and scene out, with an interval once plots are checked."""

import json
import logging
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.counting.plots import PLOTS_FILE, read_plots
from fsodkit.errors import InputError
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.formats.writers.output_ledger import get_ledger_directory
from fsodkit.report.counts import COUNTS_FILE
from fsodkit.report.page import REPORT_FILE
from fsodkit.settings.count import CountSettings
from fsodkit.stages.count_inputs import CountInputs
lazy from fsodkit.counting.export import write_plot_layer
lazy from fsodkit.counting.sample import PlotSample
lazy from fsodkit.stages.count_build import build_counts

log = logging.getLogger(__name__)

REVISION = 2
_PLOT_SUFFIXES = (".gpkg", ".geojson", ".csv")
_COUNT_SUFFIXES = (".csv", ".html", ".json")


class _CacheInputs(CountSettings):
    roles: str
    """A hash of which file has which role, and of the default threshold."""


def count(
    detections: Ref = None,
    *,
    images: str | Path | Sequence[str | Path] = (),
    zones: str | Path | None = None,
    aoi: str | Path | None = None,
    plots: str | Path | None = None,
    truth: str | Path | None = None,
    since: Ref = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: CountSettings | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Count detections, draw plots or estimate the objects, and return the `counts` artifact.

    Its summary has `counts`, `zones`, `scenes`, `plots` and `change`.

    Args:
        detections: A `detections` artifact, a layer or another label file. By default, the latest artifact.
        images: The scenes that were searched. By default, those of the artifact behind `detections`.
        zones: A layer of polygons to count by.
        aoi: A layer of polygons to stay within. By default, that of the artifact behind `detections`.
        plots: The plots that an earlier call wrote. With `settings.sample`, they are extended.
        truth: Every object in the checked plots, as points, boxes or polygons.
        since: The `counts` artifact of an earlier date, for the change.
        output: With `settings.sample`, a file for the plots; otherwise for the counts or the report.
        overwrite: Replace `output` even if it was edited.
    """
    workspace = Workspace.open(workspace)
    settings = settings or CountSettings()
    if truth and not plots:
        raise InputError("--truth needs --plots, the sample that was checked. Draw one with --sample 30.")
    if truth and settings.sample:
        raise InputError(
            "--sample draws plots, and --truth reads checked ones. Run them one after the other."
        )
    if plots and not truth and not settings.sample:
        raise InputError("--plots needs --truth, the objects in the checked plots, or --sample to extend it.")
    inputs = CountInputs.resolve(workspace, detections, images, zones, aoi, plots, truth, since)
    if (plots or settings.sample) and not inputs.scenes:
        raise InputError(
            f"Plots are drawn on the scenes, which {inputs.name} does not give. Name them with --images."
        )
    sources = inputs.list_sources()
    file = None
    if output is not None:
        file = OutputFile(Path(output).expanduser(), get_ledger_directory(workspace.root), sources, overwrite)
        suffixes = _PLOT_SUFFIXES if settings.sample else _COUNT_SUFFIXES
        if file.path.suffix.lower() not in suffixes:
            subject = "plots" if settings.sample else "counts"
            raise InputError(
                f"{file.path}: unsupported suffix for {subject}. Use one of {', '.join(suffixes)}."
            )
        file.check()
    artifact = workspace.produce(
        "counts",
        stage="count",
        revision=REVISION,
        settings=_CacheInputs(**settings.model_dump(), roles=inputs.hash_roles()),
        build=partial(build_counts, inputs, settings),
        inputs=inputs.list_artifacts(),
        sources=sources,
        force=force,
        tag=tag,
    )
    for warning in artifact.manifest.summary["warnings"]:
        log.warning("%s", warning)
    if file:
        file.write(partial(_write_output, artifact, inputs, bool(settings.sample)))
        log.info("Wrote %s", file.path)
    return artifact


def _write_output(artifact: Artifact, inputs: CountInputs, is_sample: bool, path: Path) -> None:
    match path.suffix:
        case ".csv":
            shutil.copyfile(artifact.file(PLOTS_FILE if is_sample else COUNTS_FILE), path)
        case ".html":
            shutil.copyfile(artifact.file(REPORT_FILE), path)
        case ".json":
            path.write_text(json.dumps(artifact.manifest.summary, indent=1) + "\n", encoding="utf-8")
        case _:
            table = artifact.file(PLOTS_FILE)
            write_plot_layer(path, PlotSample.from_plots(read_plots(table), table, inputs.study_area))
