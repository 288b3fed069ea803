"""`fsodkit prepare-splits`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy from rich.table import Column, Table

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, console, print_result
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.settings.prepare_splits import PrepareSplitsSettings
lazy from fsodkit.stages.prepare_splits import prepare_splits


def command(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="A dataset directory, or images.")],
    labels: options.LabelsOption = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="A benchmark, such as nwpu-1, dior-fsodm, isaid-1 or voc-1.")
    ] = None,
    novel: options.NovelOption = None,
    test_list: Annotated[
        Path | None,
        Option(metavar="PATH", help="The test scenes: a directory, a list of names, or a COCO file."),
    ] = None,
    test_fraction: Annotated[
        float | None, Option(metavar="F", help="Fraction of the scenes sampled for testing.")
    ] = None,
    validation_fraction: Annotated[
        float | None,
        Option(
            metavar="F", help="Exclude the test scenes; evaluate on this fraction of the training scenes."
        ),
    ] = None,
    seed: options.SeedOption = None,
    label_format: options.LabelFormatOption = None,
    label_field: options.LabelFieldOption = None,
    unlabelled: Annotated[
        str | None, Option(metavar="auto|skip|background", help="How to treat images without labels.")
    ] = None,
    ignore_declared_size: Annotated[
        bool, Option("--ignore-declared-size", help="Accept labels that declare another image size.")
    ] = False,
    allow_empty_classes: Annotated[
        bool, Option("--allow-empty-classes", help="Accept novel or preset classes with no training object.")
    ] = False,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Split scenes into train and test, and classes into base and novel.

    \b
    Examples:
      fsodkit prepare-splits NWPU-VHR-10/ --preset nwpu-1
      fsodkit prepare-splits scenes/ --labels boxes.gpkg --novel ship,harbor
    """
    configure_logging(quiet)
    settings = load_settings(
        PrepareSplitsSettings,
        config=config,
        sets=overrides or (),
        preset=preset,
        novel=options.parse_novel(novel),
        test_fraction=test_fraction,
        validation_fraction=validation_fraction,
        seed=seed,
        label_format=label_format,
        label_field=label_field,
        unlabelled=unlabelled,
        ignore_declared_size=ignore_declared_size or None,
        allow_empty_classes=allow_empty_classes or None,
    )
    splits = prepare_splits(
        sources,
        labels=labels,
        test_list=test_list,
        settings=settings,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    _print_counts(splits.manifest.summary)
    print_result(splits, as_json)


def _print_counts(summary: dict[str, Any]) -> None:
    count_columns = (Column(subset, justify="right") for subset in ("train", "test"))
    table = Table(Column("class", overflow="fold"), "", *count_columns, box=None)
    for name, subset_counts in summary["counts"].items():
        group = "novel" if name in summary["novel"] else "base"
        table.add_row(name, group, *(f"{count:,}" for count in subset_counts.values()))
    for key in ("objects", "scenes"):
        table.add_row(f"all {key}", "", *(f"{count:,}" for count in summary[key].values()), style="bold")
    console.print(table)
