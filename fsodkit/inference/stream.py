"""`ttl --mode stream`: each scene is predicted before it is learned from, and those detections are kept."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fsodkit.artifacts.files import replace_atomically
from fsodkit.artifacts.schemas.detections import read_detections, write_detections
from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.inference.passes import plan_passes, predict_scene
from fsodkit.settings.predict import ScanSettings
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Runner


class StreamRecorder:
    """Predicts `scenes` in the `order` of their indices, with a model that changes meanwhile.

    Each scene's detections wait in a file in `scratch`, so that a resumed run keeps those already made.

    Args:
        build_runner: Returns the runner, as it is now, of the class groups of `card` with these indices.
    """

    def __init__(
        self,
        build_runner: Callable[[tuple[int, ...]], Runner],
        card: ModelCard,
        settings: ScanSettings,
        scenes: Sequence[Image],
        order: list[int],
        scratch: Path,
    ) -> None:
        self.build_runner = build_runner
        self.card = card
        self.settings = settings
        self.scenes = tuple(scenes)
        self.scratch = scratch
        self.pending = dict.fromkeys(order)
        scratch.mkdir(exist_ok=True)

    def predict_through(self, last_index: int) -> None:
        """Predict the pending scenes in their order, as far as the scene `last_index`."""
        while last_index in self.pending:
            index = next(iter(self.pending))
            if not self._get_path(index).exists():
                detections = Dataset((), (), self._predict_scene(index))
                with replace_atomically(self._get_path(index)) as temporary_path:
                    write_detections(temporary_path, detections)
            del self.pending[index]

    def finish(self) -> Dataset:
        """Predict the remaining scenes, and return the detections of all."""
        for index in list(self.pending):
            self.predict_through(index)
        parts = [read_detections(self._get_path(index)).instances for index in range(len(self.scenes))]
        return Dataset(self.scenes, self.card.classes, Instances.concatenate(parts), self.card.novel)

    def _get_path(self, index: int) -> Path:
        return self.scratch / f"{index}.npz"

    def _predict_scene(self, index: int) -> Instances:
        passes = plan_passes([self.scenes[index].path], self.card, self.settings)
        detections = predict_scene(passes, self.card, self.settings, self.build_runner)
        return replace(detections, image_indices=np.full(len(detections), index))
