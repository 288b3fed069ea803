"""`fsodkit ttl`."""

from typing import Annotated

from typer import Argument, Option

from fsodkit.cli import options, output
from fsodkit.cli.training_options import StepsOption, TrainingDeviceOption
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.settings.ttl import TtlSettings
lazy from fsodkit.stages.ttl import ttl


def command(
    images: Annotated[
        list[str] | None,
        Argument(help="Unlabelled scenes: files, directories or URLs. Default: the model's test set."),
    ] = None,
    model: options.ModelOption = None,
    mode: Annotated[
        str | None,
        Option(metavar="NAME", help="epoch, or stream to predict each image before learning from it."),
    ] = None,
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
    """Adapt a model to unlabelled images (test-time learning).

    \b
    Example:
      fsodkit ttl
      fsodkit ttl new-scenes/ --model model:v2
    """
    output.configure_logging(quiet)
    settings = load_settings(
        TtlSettings, config=config, sets=overrides or (), mode=mode, steps=steps, seed=seed, device=device
    )
    adapted_model = ttl(
        images or (), model=model, settings=settings, workspace=workspace, force=force, tag=tag
    )
    output.print_result(adapted_model, as_json)
