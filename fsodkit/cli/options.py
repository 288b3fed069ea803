"""Options shared by several commands. None means unset; the defaults are in `fsodkit.settings`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fsodkit.errors import InputError

DEMO_DIRECTORY = Path("fsodkit-demo")

WorkspaceOption = Annotated[
    Path | None,
    Option(
        "--workspace",
        "-w",
        metavar="DIR",
        help="Workspace directory. Default: $FSODKIT_WORKSPACE if set, or ./fsodkit-workspace.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
QuietOption = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors on stderr.")]
ForceOption = Annotated[bool, Option("--force", help="Ignore cached results and checkpoints.")]
TagOption = Annotated[
    str | None,
    Option("--tag", metavar="NAME", help="Tag the result as KIND:NAME; prune keeps tagged results."),
]
ConfigOption = Annotated[
    Path | None, Option("--config", metavar="FILE.toml", help="Settings file; --set and flags override them.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one setting. Repeatable.")
]
DEVICE = Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
DeviceOption = Annotated[str, DEVICE]
SeedOption = Annotated[int | None, Option("--seed", help="Random seed; the same seed gives the same result.")]
ModelOption = Annotated[
    str | None,
    Option(
        "--model", metavar="REF", help="A path, model:v3 or model:TAG. Default: the latest compatible model."
    ),
]
DataOption = Annotated[
    str | None,
    Option(
        "--data", metavar="REF", help="Splits or tiles: a path, tiles:v2 or tiles:TAG. Default: the latest."
    ),
]
LabelsOption = Annotated[
    Path | None, Option("--labels", metavar="FILE_OR_DIR", help="The labels of the images.")
]
LabelFieldOption = Annotated[
    str | None, Option("--label-field", metavar="NAME", help="The field of a layer that holds the class.")
]
LabelFormatOption = Annotated[
    str | None, Option("--label-format", metavar="NAME", help="Label format. Default: auto-detected.")
]
NovelOption = Annotated[
    list[str] | None, Option("--novel", metavar="A,B", help="The few-shot classes. Repeatable.")
]
BandsOption = Annotated[
    str | None,
    Option("--bands", metavar="R,G,B[,...]|all", help="Input band indices from 1, such as 4,3,2 or 1,2,3,4."),
]
AlphaOption = Annotated[
    str | None,
    Option("--alpha", metavar="auto|mask|data", help="How to interpret a band tagged as alpha."),
]
OutputOption = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="Output file: .gpkg, .shp, .geojson, .csv, .json or .txt."),
]
OutputFormatOption = Annotated[
    str | None,
    Option(
        metavar="dota|yolo-obb", help="Write -o as text: a directory with a file for each image, or one .txt."
    ),
]
GeometryOption = Annotated[
    str | None, Option(metavar="box|oriented|polygon|point", help="The shape of each object. Default: box.")
]
SegmenterOption = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_FILE", help="The SAM 2.1 model for shapes. Default: the tiny one, downloaded once."
    ),
]
MinScoreOption = Annotated[
    float | None,
    Option("--min-score", help="Minimum score written to -o; 0 for all. Default: the model's threshold."),
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace -o even if it was edited.")]
AoiOption = Annotated[
    Path | None, Option("--aoi", metavar="FILE", help="Area of interest, as a polygon layer.")
]


def parse_novel(texts: list[str] | None) -> tuple[str, ...] | None:
    """Return the class names in the comma-separated `--novel` values `texts`, or None if unset."""
    if not texts:
        return None
    names = (name.strip() for name in ",".join(texts).split(","))
    return tuple(name for name in names if name)


def parse_bands(text: str | None) -> tuple[int, ...] | Literal["all"] | None:
    """Return the 1-based band indices in the `--bands` value `text`, or `all`; None if unset."""
    if text is None:
        return None
    if text.strip().casefold() == "all":
        return "all"
    try:
        return tuple(int(band) for band in text.split(","))
    except ValueError:
        raise InputError(
            f"--bands {text!r} is invalid: expected band indices such as 4,3,2, or 'all'."
        ) from None
