"""`fsodkit tile`."""

from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options, output
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.settings.tile import TileSettings
lazy from fsodkit.stages.tile import tile


def command(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[SOURCE]...", help="Images, directories or URLs. Default: the scenes of --data."),
    ] = None,
    data: Annotated[
        str | None,
        Option(metavar="REF", help="The splits to tile: a path or splits:v2. Default: the latest."),
    ] = None,
    size: Annotated[int | None, Option(metavar="PX", help="Tile width and height.")] = None,
    overlap: Annotated[int | None, Option(metavar="PX", help="Overlap between adjacent tiles.")] = None,
    format: Annotated[
        str | None,
        Option(metavar="tif|png|jpg", help="tif keeps every band and value; the others are 8-bit."),
    ] = None,
    min_visible: Annotated[
        float | None,
        Option(
            metavar="FRACTION", help="An object with a smaller visible fraction becomes an ignore region."
        ),
    ] = None,
    labels: options.LabelsOption = None,
    label_field: options.LabelFieldOption = None,
    label_format: options.LabelFormatOption = None,
    bands: options.BandsOption = None,
    alpha: options.AlphaOption = None,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Cut scenes into overlapping tiles, with their labels clipped to fit.

    \b
    Examples:
      fsodkit tile
      fsodkit tile scene.tif --labels boxes.gpkg --size 512 --overlap 128
    """
    output.configure_logging(quiet)
    settings = load_settings(
        TileSettings,
        config=config,
        sets=overrides or (),
        size=size,
        overlap=overlap,
        format=format,
        min_visible=min_visible,
        label_field=label_field,
        label_format=label_format,
        bands=options.parse_bands(bands),
        alpha=alpha,
    )
    tiles = tile(
        sources or (), data=data, labels=labels, settings=settings, workspace=workspace, force=force, tag=tag
    )
    output.print_result(tiles, as_json)
