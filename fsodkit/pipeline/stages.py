"""The stages that a pipeline can name, and what each takes."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from fsodkit.artifacts.store import Artifact
from fsodkit.methods.registry import get_settings_class
from fsodkit.settings.base import Settings
from fsodkit.settings.base_train import BaseTrainSettings
from fsodkit.settings.evaluate import EvaluateSettings
from fsodkit.settings.load import SettingsClass
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.settings.tile import TileSettings
from fsodkit.settings.ttl import TtlSettings


@dataclass(frozen=True)
class Stage:
    name: str
    settings: SettingsClass[Settings]
    input_names: tuple[str, ...]
    """The arguments that it gets from earlier stages."""
    output_name: str
    """The argument that its result is to later stages."""
    file_lists: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """With `file_lists`: the keys of its table that are paths to pass as arguments, not settings."""
    uses_device: bool = False

    @property
    def is_training(self) -> bool:
        """Whether the stage trains a model, and so has `device` among its settings."""
        return self.output_name == "model"

    @property
    def function(self) -> Callable[..., Artifact]:
        name = self.name.replace("-", "_")
        return getattr(import_module(f"fsodkit.stages.{name}"), name)


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "prepare-splits",
            PrepareSplitsSettings,
            (),
            "data",
            file_lists=("sources",),
            files=("labels", "test_list"),
        ),
        Stage("tile", TileSettings, ("data",), "data"),
        Stage("base-train", BaseTrainSettings, ("data",), "model", files=("weights",), uses_device=True),
        Stage(
            "finetune",
            get_settings_class,
            ("data", "model"),
            "model",
            files=("shot_list", "weights", "model"),
            uses_device=True,
        ),
        Stage(
            "ttl",
            TtlSettings,
            ("model",),
            "model",
            file_lists=("images",),
            files=("model",),
            uses_device=True,
        ),
        Stage("evaluate", EvaluateSettings, ("model",), "evaluation", files=("model",), uses_device=True),
    )
}
"""In the order that they run."""
