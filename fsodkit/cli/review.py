"""`fsodkit review`."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, print_json
from fsodkit.cli.training_options import BackboneOption, StepsOption, TrainingDeviceOption, parse_backbone
lazy from fsodkit.artifacts.store import Workspace
lazy from fsodkit.review.server import open_session, serve
lazy from fsodkit.review.session import StageOptions
lazy from fsodkit.settings.find import FindSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.demo import ensure_demo_scene
lazy from fsodkit.stages.predict import resolve_model

log = logging.getLogger(__name__)


def command(
    images: Annotated[
        list[str] | None,
        Argument(metavar="[IMAGE...]", help="Scenes: files, directories or URLs. Default: a demo scene."),
    ] = None,
    examples: Annotated[
        Path | None,
        Option(metavar="FILE", help="An edits file to create or continue, or a label file to start from."),
    ] = None,
    edits: Annotated[
        Path | None, Option(metavar="FILE.gpkg", help="Where edits are saved. Default: SCENE-edits.gpkg.")
    ] = None,
    detections: Annotated[
        str | None, Option(metavar="REF", help="Detections of `find` or `predict` to start from.")
    ] = None,
    zones: Annotated[Path | None, Option(metavar="FILE", help="Polygons to count by in the export.")] = None,
    aoi: options.AoiOption = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1; 0 for any free one.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the URL.")] = False,
    bands: options.BandsOption = None,
    alpha: options.AlphaOption = None,
    label_field: options.LabelFieldOption = None,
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
) -> None:
    """Draw examples, correct detections and check a count, in a local page.

    \b
    Example:
      fsodkit review scene.tif
      fsodkit review scene.tif --examples boxes.gpkg --zones districts.gpkg
    """
    configure_logging(quiet)
    backbone_name, weights = parse_backbone(backbone)
    settings = load_settings(
        FindSettings,
        config=config,
        sets=overrides or (),
        label_field=label_field,
        scan={"bands": options.parse_bands(bands), "alpha": alpha},
        finetune={"detector": {"backbone": backbone_name}, "steps": steps, "seed": seed, "device": device},
    )
    store = Workspace.open(workspace)
    stage_options = StageOptions(
        sources=images or [str(ensure_demo_scene(options.DEMO_DIRECTORY))],
        workspace=store,
        settings=settings,
        model=resolve_model(store, model) if model else None,
        weights=weights,
        aoi=aoi,
        zones=zones,
    )
    session = open_session(stage_options, examples=examples, edits=edits, detections=detections)

    def print_url(url: str) -> None:
        log.info("Serving the page at this URL until Ctrl-C. Anyone on this computer who has it can edit.")
        if as_json:
            print_json({"url": url, "edits": session.edits.path})
        else:
            print(url)
        sys.stdout.flush()

    with suppress(KeyboardInterrupt):
        serve(session, port, not no_browser, print_url)
    log.info("Stopped. The edits are in %s", session.edits.path)
