"""`fsodkit find`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, print_result
from fsodkit.cli.training_options import BackboneOption, StepsOption, TrainingDeviceOption, parse_backbone
lazy from fsodkit.settings.find import FindSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.find import PREVIEW_FILE, find


def command(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Scenes: files, directories or URLs.")],
    examples: Annotated[
        Path, Option(metavar="FILE", help="Boxes or points on some of the objects, in any label format.")
    ],
    rejects: Annotated[
        Path | None, Option(metavar="FILE", help="False positives from an earlier run.")
    ] = None,
    complete: Annotated[
        Path | None, Option(metavar="FILE", help="Polygons inside which every object is an example.")
    ] = None,
    object_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The size of point examples: 20 (pixels) or 4.5m. Default: segmented."),
    ] = None,
    output: options.OutputOption = None,
    output_format: options.OutputFormatOption = None,
    geometry: options.GeometryOption = None,
    segmenter: options.SegmenterOption = None,
    min_score: options.MinScoreOption = None,
    overwrite: options.OverwriteOption = False,
    aoi: options.AoiOption = None,
    bands: options.BandsOption = None,
    alpha: options.AlphaOption = None,
    label_field: options.LabelFieldOption = None,
    label_format: options.LabelFormatOption = None,
    model: Annotated[
        str | None, Option(metavar="REF", help="Initial model. Default: the pretrained backbone.")
    ] = None,
    backbone: BackboneOption = None,
    steps: StepsOption = None,
    seed: options.SeedOption = None,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    device: TrainingDeviceOption = None,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Train on a few example boxes, and detect the other objects of their classes.

    \b
    Example:
      fsodkit find scene.tif --examples boxes.gpkg -o found.gpkg
      fsodkit find scene.tif --examples boxes.gpkg --rejects wrong.gpkg -o found.gpkg
    """
    configure_logging(quiet)
    backbone_name, weights = parse_backbone(backbone)
    settings = load_settings(
        FindSettings,
        config=config,
        sets=overrides or (),
        min_score=min_score,
        object_size=object_size,
        geometry=geometry,
        segmenter=segmenter,
        label_field=label_field,
        label_format=label_format,
        scan={"bands": options.parse_bands(bands), "alpha": alpha},
        finetune={
            "detector": {"backbone": backbone_name},
            "steps": steps,
            "seed": seed,
            "device": device,
            "segmenter": segmenter,
        },
    )
    detections = find(
        images,
        examples=examples,
        rejects=rejects,
        complete=complete,
        output=output,
        output_format=output_format,
        overwrite=overwrite,
        aoi=aoi,
        model=model,
        weights=weights,
        settings=settings,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    print_result(
        detections, as_json, output=output and output.absolute(), preview=detections.path / PREVIEW_FILE
    )
