"""`fsodkit count`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy from rich.box import SIMPLE
lazy from rich.table import Column, Table

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, console, print_result
lazy from fsodkit.counting.plots import PLOTS_FILE
lazy from fsodkit.report.counts import build_tables, describe_count
lazy from fsodkit.report.page import REPORT_FILE
lazy from fsodkit.settings.count import CountSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.count import count

_MAX_ROWS = 30
_JSON_KEYS = ("counts", "zones", "scenes", "plots", "change", "warnings")


def command(
    detections: Annotated[
        str | None,
        Argument(
            metavar="[DETECTIONS]", help="A layer, a CSV or detections:v2. Default: the latest detections."
        ),
    ] = None,
    images: Annotated[
        list[str] | None, Option(metavar="PATH", help="The scenes that were searched. Repeatable.")
    ] = None,
    zones: Annotated[Path | None, Option(metavar="FILE", help="Polygons to count by.")] = None,
    zone_field: Annotated[str | None, Option(metavar="NAME", help="The field that names a zone.")] = None,
    aoi: options.AoiOption = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="Draw N plots to check; 30 is a good start.")
    ] = None,
    seed: options.SeedOption = None,
    plots: Annotated[Path | None, Option(metavar="FILE", help="The plots that --sample wrote.")] = None,
    truth: Annotated[
        Path | None, Option(metavar="FILE", help="Every object in the checked plots, as points or boxes.")
    ] = None,
    checked: Annotated[
        str | None,
        Option(
            metavar="auto|marked|all",
            help="Which plots are checked. auto: the marked ones, or all if none is.",
        ),
    ] = None,
    since: Annotated[str | None, Option(metavar="REF", help="An earlier count, such as counts:june.")] = None,
    min_score: Annotated[
        float | None, Option(help="Minimum score. Default: the model's for an artifact; all rows of a file.")
    ] = None,
    label_field: options.LabelFieldOption = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Counts: .csv, .html or .json. Plots: .gpkg, .geojson or .csv.",
        ),
    ] = None,
    overwrite: options.OverwriteOption = False,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Count by class and zone, with a 95% interval once a sample of plots is checked.

    \b
    Examples:
      fsodkit count found.gpkg --zones districts.gpkg -o counts.csv
      fsodkit count found.gpkg --images scene.tif --sample 30 -o plots.gpkg
      fsodkit count found.gpkg --images scene.tif --plots plots.gpkg --truth checked.gpkg -o report.html
    """
    configure_logging(quiet)
    settings = load_settings(
        CountSettings,
        config=config,
        sets=overrides or (),
        sample=sample,
        seed=seed,
        checked=checked,
        min_score=min_score,
        zone_field=zone_field,
        label_field=label_field,
    )
    artifact = count(
        detections,
        images=images or (),
        zones=zones,
        aoi=aoi,
        plots=plots,
        truth=truth,
        since=since,
        output=output,
        overwrite=overwrite,
        settings=settings,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    summary = artifact.manifest.summary
    _print_tables(summary)
    lines = [describe_count(summary), f"Report: {artifact.path / REPORT_FILE}"]

    def format_command(**flags: object) -> str:
        link = artifact.manifest.inputs.get("detections")
        words = ["fsodkit", "count", detections or (link.id if link else "")]
        words += [word for path in images or () for word in ("--images", path)]
        shared = {"aoi": aoi, "zones": zones, "zone_field": zone_field, "label_field": label_field}
        for name, value in (shared | {"workspace": workspace} | flags).items():
            words += [] if value is None else [f"--{name.replace('_', '-')}", str(value)]
        return "  " + shlex.join(words)

    if settings.sample:
        lines += [
            f"Drew {summary['plots']['drawn']} plots, with {summary['plots']['detections']:,} detections.",
            "In their order, add every object of a plot to checked.gpkg and tick its `checked`. Then run:",
            format_command(plots=output or artifact.path / PLOTS_FILE, truth="checked.gpkg"),
        ]
    elif not plots:
        needs_images = not images and not summary["area_km2"] and "detections" not in artifact.manifest.inputs
        flags = {"images": "SCENE" if needs_images else None, "min_score": settings.min_score}
        lines += [
            "For an estimate of the objects, draw plots:",
            format_command(**flags, sample=30, output="plots.gpkg"),
        ]
    console.print("\n".join(lines), soft_wrap=True)
    print_result(
        artifact, as_json, output=output and output.absolute(), **{key: summary[key] for key in _JSON_KEYS}
    )


def _print_tables(summary: dict[str, Any]) -> None:
    for content in build_tables(summary, _MAX_ROWS):
        columns = (
            Column(heading, justify="left" if index < content.text_columns else "right", overflow="fold")
            for index, heading in enumerate(content.header)
        )
        table = Table(*columns, box=SIMPLE, show_edge=False, collapse_padding=True)
        for row in content.rows:
            table.add_row(*row)
        console.print(table)
        if content.omitted_count:
            console.print(f" and {content.omitted_count:,} more rows, which -o counts.csv writes")
        console.print()
