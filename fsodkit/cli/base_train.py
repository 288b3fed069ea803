"""`fsodkit base-train`."""

from fsodkit.cli import options, output
from fsodkit.cli.training_options import (
    BackboneOption,
    DetectorOption,
    StepsOption,
    TrainingDeviceOption,
    parse_backbone,
)
lazy from fsodkit.settings.base_train import BaseTrainSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.base_train import base_train


def command(
    data: options.DataOption = None,
    detector: DetectorOption = None,
    backbone: BackboneOption = None,
    bands: options.BandsOption = None,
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
    """Train a detector on the base classes.

    \b
    Example:
      fsodkit base-train
      fsodkit base-train --detector r50-fpn --steps 10000 --set batch=16
    """
    output.configure_logging(quiet)
    backbone_name, weights = parse_backbone(backbone)
    settings = load_settings(
        BaseTrainSettings,
        config=config,
        sets=overrides or (),
        detector={"name": detector, "backbone": backbone_name},
        bands=options.parse_bands(bands),
        steps=steps,
        seed=seed,
        device=device,
    )
    model = base_train(
        data=data, weights=weights, settings=settings, workspace=workspace, force=force, tag=tag
    )
    output.print_result(model, as_json)
