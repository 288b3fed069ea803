"""`fsodkit finetune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fsodkit.cli import options, output
from fsodkit.cli.training_options import (
    BackboneOption,
    DetectorOption,
    StepsOption,
    TrainingDeviceOption,
    parse_backbone,
)
lazy from fsodkit.methods.registry import get_settings_class
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.finetune import finetune


def command(
    shots: Annotated[str | None, Option(metavar="K|all", help="Labelled objects per novel class.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="REF|none",
            help="Any model, to add the data's new classes to. Default: the data's latest base model; "
            "none starts from the backbone.",
        ),
    ] = None,
    data: options.DataOption = None,
    method: Annotated[str | None, Option(metavar="NAME", help="st-fsod, tfa, defrcn, or a plug-in.")] = None,
    shot_list: Annotated[
        Path | None, Option(metavar="PATH", help="Read the shots from a published list or a label file.")
    ] = None,
    detector: DetectorOption = None,
    backbone: BackboneOption = None,
    bands: options.BandsOption = None,
    steps: StepsOption = None,
    seed: Annotated[int | None, Option(help="Seed for shot sampling and training.")] = None,
    train_seed: Annotated[int | None, Option(help="Seed for training only.")] = None,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    device: TrainingDeviceOption = None,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Fine-tune a model on K objects per novel class.

    \b
    Example:
      fsodkit finetune --shots 10
      fsodkit finetune --shots 3 --seed 1 --method tfa
      fsodkit finetune --shots 10 --model model:v2 --data splits:v2
    """
    output.configure_logging(quiet)
    backbone_name, weights = parse_backbone(backbone)
    settings = load_settings(
        get_settings_class,
        config=config,
        sets=overrides or (),
        shots=shots,
        method=method,
        detector={"name": detector, "backbone": backbone_name},
        bands=options.parse_bands(bands),
        steps=steps,
        seed=seed,
        train_seed=train_seed,
        device=device,
    )
    finetuned_model = finetune(
        settings=settings,
        model=model,
        data=data,
        shot_list=shot_list,
        weights=weights,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    output.print_result(finetuned_model, as_json)
