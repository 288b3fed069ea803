"""`fsodkit predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, print_result
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.settings.predict import PredictSettings
lazy from fsodkit.stages.predict import predict


def command(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Scenes: files, directories or URLs.")],
    model: options.ModelOption = None,
    output: options.OutputOption = None,
    output_format: options.OutputFormatOption = None,
    geometry: options.GeometryOption = None,
    segmenter: options.SegmenterOption = None,
    min_score: options.MinScoreOption = None,
    overwrite: options.OverwriteOption = False,
    aoi: options.AoiOption = None,
    bands: options.BandsOption = None,
    alpha: options.AlphaOption = None,
    scale: Annotated[
        float | None,
        Option(help="Scene pixel size / training pixel size. Default: from the georeference."),
    ] = None,
    coco_ids: Annotated[
        Path | None,
        Option(metavar="FILE", help="A COCO file whose image and category ids a .json should use."),
    ] = None,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    device: options.DeviceOption = "auto",
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Detect objects in scenes of any size, and write them as a vector layer or a table.

    \b
    Examples:
      fsodkit predict scene.tif -o found.gpkg
      fsodkit predict scene.tif --geometry oriented -o found.gpkg
    """
    configure_logging(quiet)
    flags = {"min_score": min_score, "bands": options.parse_bands(bands), "alpha": alpha, "scale": scale}
    flags |= {"geometry": geometry, "segmenter": segmenter}
    artifact = predict(
        images,
        model=model,
        output=output,
        output_format=output_format,
        overwrite=overwrite,
        aoi=aoi,
        coco_ids=coco_ids,
        settings=load_settings(PredictSettings, config=config, sets=overrides or (), **flags),
        device=device,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    print_result(artifact, as_json, output=output and output.absolute())
