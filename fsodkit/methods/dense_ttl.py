"""`ttl` for a dense detector: the self-training of `find`, continued on unlabelled windows."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.runner import BatchRunner
from fsodkit.methods.from_examples.method import FromExamples
from fsodkit.methods.outlines import ShotMasks
from fsodkit.methods.presence import find_absent_classes
from fsodkit.runtime.device import Runtime
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.ttl import TtlSettings
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.window_selection import select_windows

_PSEUDO_LABEL_SCORE = 0.8
"""The reported score from which a detection becomes a pseudo-label."""


@dataclass(frozen=True)
class _StoredData:
    """The `FinetuneData` of a model's stored `shots` and the unlabelled `windows`."""

    shots: Sequence[Shot]
    windows: Sequence[LabelledImage]

    def crop_shots(self, margin_px: int) -> list[Shot]:
        return [shot.crop(margin_px) for shot in self.shots]

    def load_windows(self) -> list[LabelledImage]:
        return [*(shot.image for shot in self.shots), *self.windows]

    def sample_windows(self, budget_px: float, rng: Generator) -> list[LabelledImage]:
        return select_windows(self.load_windows(), budget_px, rng)


def find_absent_labels(
    detector: DenseDetector, runtime: Runtime, settings: TtlSettings, windows: Sequence[LabelledImage]
) -> list[int]:
    """Return the labels of `detector` that are not clearly present in `windows`."""
    if settings.sure is None:
        return []
    runner = BatchRunner(detector.to(runtime.device), runtime)
    detections = (runner([window.read()])[0].detections for window in windows)
    return find_absent_classes(detections, range(detector.class_count), _PSEUDO_LABEL_SCORE, settings.sure)


def build_self_training(
    detector: DenseDetector,
    runtime: Runtime,
    settings: TtlSettings,
    shots: Sequence[Shot],
    windows: Sequence[LabelledImage],
) -> FromExamples:
    """Return the method that continues the training of `detector` on its `shots` and unlabelled `windows`."""
    shared = settings.model_dump(include={"seed", "steps", "overhead", "device", "precision"})
    finetune_settings = FinetuneSettings(shots="all", **shared).adapt_to_inputs(True, False)
    data = _StoredData(shots, windows)
    return FromExamples(detector, runtime, finetune_settings, data, None, ShotMasks({}, {}), is_trained=True)
