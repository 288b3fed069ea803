"""`fsodkit demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options, output
from fsodkit.cli.score_tables import print_scores
from fsodkit.cli.training_options import BackboneOption, parse_backbone
lazy from fsodkit.settings.detector import DetectorSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.demo import demo


def command(
    directory: Annotated[
        Path, Argument(help="Output directory for the scenes and results.")
    ] = options.DEMO_DIRECTORY,
    steps: Annotated[
        int | None, Option(min=1, help="Base training steps; fine-tuning runs half as many.")
    ] = None,
    backbone: BackboneOption = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
) -> None:
    """Run every stage on synthetic scenes, in a few minutes.

    \b
    Example:
      fsodkit demo
    """
    output.configure_logging(quiet)
    backbone_name, weights = parse_backbone(backbone)
    detector = load_settings(DetectorSettings, backbone=backbone_name)
    evaluation = demo(directory, steps=steps, detector=detector, weights=weights, device=device)
    print_scores(evaluation.manifest.summary)
    output.print_result(evaluation, as_json, metrics=evaluation.manifest.summary["metrics"])
