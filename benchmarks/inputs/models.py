"""The splits and models that jobs start from. Without `--model`, models are trained once and cached."""

import csv
from collections import Counter
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.inputs.imagery import write_images
from fsodkit.artifacts.store import Artifact, Workspace

R50 = "resnet50.a1_in1k"
_TINY_BACKBONE = "test_resnet"


def write_backbone(directory: Path, name: str) -> None:
    """Write the weights of the timm model `name`: pretrained if `name` has a tag, else random."""
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model(name, pretrained="." in name).state_dict(), directory / f"{name}.safetensors")


def get_weights(bench: Bench, name: str) -> Path:
    return bench.get_input(write_backbone, name=name) / f"{name}.safetensors"


def get_detector_options(bench: Bench) -> list[object]:
    """Return no options, or for a smoke run those of a tiny detector that needs no download."""
    return ["--backbone", get_weights(bench, _TINY_BACKBONE)] if bench.smoke else []


def get_sample_options(bench: Bench) -> list[str]:
    return ["--set=crop=128", "--set=batch=2"] if bench.smoke else []


def build_split_command(imagery: Path) -> list[object]:
    """Return the `prepare-splits` arguments for `imagery`. Its second most frequent class is novel."""
    with (imagery / "labels.csv").open(newline="") as file:
        novel = Counter(row["label"] for row in csv.DictReader(file)).most_common(2)[1][0]
    return ["prepare-splits", imagery / "images", "--labels", imagery / "labels.csv", "--novel", novel]


def get_splits(bench: Bench) -> Path:
    if bench.smoke:
        return bench.build_artifact(
            *build_split_command(bench.get_input(write_images, bench.nwpu, count=16, size_px=256))
        )
    return bench.build_artifact("prepare-splits", bench.nwpu, "--preset", "nwpu-1")


def get_base_model(bench: Bench) -> Path:
    if bench.options.model is None:
        step_options = ["--steps=1"] if bench.smoke else []
        options = *get_detector_options(bench), *get_sample_options(bench), *step_options
        return bench.build_artifact("base-train", "--data", get_splits(bench), *options)
    model = Artifact.open(bench.options.model)
    while model.manifest.stage != "base-train":
        model = Workspace.open(bench.scratch).get_input(model, "model")
    return model.path


def get_default_model(bench: Bench) -> Path:
    return bench.options.model or get_base_model(bench)


def build_r50_training_command(bench: Bench, steps: int, size_px: int, batch: int) -> list[object]:
    detector = "--detector", "r50-fpn", "--backbone", get_weights(bench, R50)
    sizes = f"--steps={steps}", f"--set=crop={size_px}", f"--set=batch={batch}"
    return ["base-train", "--data", get_splits(bench), *detector, *sizes]


def get_r50_model(bench: Bench) -> Path:
    """Return an R50-FPN trained just long enough to classify most RoIs as background."""
    return bench.build_artifact(
        *build_r50_training_command(bench, *bench.select_size((30, 384, 2), smoke=(1, 128, 1)))
    )
