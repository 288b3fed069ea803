"""The TensorBoard run of a training stage: its directory, and its validation sample."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.event_logs import get_run_directory
from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.data.validation import SampleValidator, has_validation_scenes
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.detector.runner import BatchRunner
from fsodkit.errors import InputError
from fsodkit.runtime import distributed
from fsodkit.training.loop import Trainer
from fsodkit.training.monitor import VALIDATION_COUNT, Monitor

log = logging.getLogger(__name__)

_VALIDATION_AREA_FRACTION = 0.15
"""The area that a run's validations cover in all, as a fraction of the area of its training samples."""
_MAX_VALIDATION_AREA_PX = 60e6


@dataclass(frozen=True)
class TrainingRun:
    """Where a stage's events go, and the splits whose validation scenes it scores, if it has any."""

    directory: Path
    validation_splits: Artifact | None

    @classmethod
    def create(
        cls, workspace: Workspace, stage: str, staging: StagingDirectory, splits: Artifact | None
    ) -> Self:
        """Return the run of `stage` that builds in `staging`. The test scenes of `splits` are never used."""
        directory = get_run_directory(workspace.root, stage, staging)
        log.info("To watch %s: tensorboard --logdir %s", directory.name, shlex.quote(str(workspace.root)))
        if not (splits and has_validation_scenes(splits)):
            return cls(directory, None)
        try:
            workspace.check_sources(splits)
        except InputError as error:  # training on tiles does not need the scenes
            log.warning("There will be no validation AP. %s", error)
            return cls(directory, None)
        return cls(directory, splits)

    def build_monitor(
        self, trainer: Trainer, detector: Detector | DenseDetector, card: ModelCard, sample_px: int
    ) -> Monitor | None:
        """Return the monitor for `trainer`; None except in the main process.

        Args:
            detector: What is validated: the detector that trains, or its teacher.
            card: The scale, bands and classes of `detector`.
            sample_px: The side of a training sample.
        """
        if not distributed.is_main_process():
            return None
        if not self.validation_splits:
            return Monitor(self.directory)
        training_px = trainer.method.step_count * trainer.settings.batch * sample_px**2
        budget_px = min(_VALIDATION_AREA_FRACTION * training_px / VALIDATION_COUNT, _MAX_VALIDATION_AREA_PX)
        runner = BatchRunner(detector, trainer.method.runtime)
        return Monitor(self.directory, SampleValidator(runner, self.validation_splits, card, budget_px))
