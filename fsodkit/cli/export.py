"""`fsodkit export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, print_json
lazy from fsodkit.settings.export import ExportSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.export import export


def command(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output file: .zip or .onnx.")],
    model: options.ModelOption = None,
    include_imagery: Annotated[
        bool,
        Option("--include-imagery", help="For .zip: include crops of your imagery, which ttl needs."),
    ] = False,
    tile_size: Annotated[
        int | None,
        Option(metavar="PX", help="For .onnx: the side of the input. Default: 1024 px at the model's scale."),
    ] = None,
    geometry: Annotated[
        str | None,
        Option(metavar="box|oriented", help="For .onnx. Default: oriented, if the model has learned it."),
    ] = None,
    overwrite: options.OverwriteOption = False,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
) -> None:
    """Write a model as one file: a .zip for fsodkit, or an .onnx graph for QGIS and other runtimes.

    \b
    Examples:
      fsodkit export --model model:v2 -o ships.zip
      fsodkit export --model ships.zip -o ships.onnx
    """
    configure_logging(quiet)
    settings = load_settings(
        ExportSettings, include_imagery=include_imagery, tile_size=tile_size, geometry=geometry
    )
    path = export(output, model=model, overwrite=overwrite, settings=settings, workspace=workspace)
    if as_json:
        print_json({"artifact": path, "output": path})
    else:
        print(path)
