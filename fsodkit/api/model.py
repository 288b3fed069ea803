"""A trained model that predicts in memory, with no workspace."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fsodkit.api.detections import Detections
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Ref, Workspace
from fsodkit.errors import InputError
from fsodkit.inference.model_loader import combine_detectors, create_runner, load_detector
from fsodkit.inference.passes import log_passes, plan_passes, predict_scene
from fsodkit.inference.shapes import ShapeFitter
from fsodkit.runtime.device import Runtime
from fsodkit.scenes.reader import SceneSource
from fsodkit.scenes.sources import resolve_scene_paths
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.settings.predict import PredictSettings, ScanSettings
from fsodkit.stages.predict import resolve_model
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.prediction import Runner


class Model:
    """The model in `artifact`, loaded on `device`. Get one from `load_model`."""

    def __init__(self, artifact: Artifact, device: str = "auto") -> None:
        self.artifact = artifact
        self.card = read_card(artifact)
        self.device = Runtime.select(device).device
        group_indices = range(len(self.card.list_groups()))
        self._detectors = [load_detector(artifact, index).to(self.device) for index in group_indices]
        self.detector = self._detectors[-1]
        self._get_fitter = lru_cache(maxsize=1)(ShapeFitter)  # which keeps its segmenter loaded
        self._get_runner = lru_cache(maxsize=len(group_indices))(self._create_runner)

    def __fspath__(self) -> str:
        """Lets a stage take this object as its `model`."""
        return str(self.artifact.location)

    def __repr__(self) -> str:
        return f"Model({self.artifact.id!r}, classes={self.classes}, device={str(self.device)!r})"

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names: base classes, then novel, in the order in which they were added."""
        return self.card.classes

    def predict(self, image: SceneSource, min_score: float | None = None, **settings: Any) -> Detections:
        """Return what `fsodkit predict` writes for one image of any size, best first.

        Args:
            image: An (H, W, C) or (H, W) array, a path or URL, or an open rasterio dataset, which stays open.
            min_score: The lowest score returned; by default, the model's own threshold.
            settings: Any other setting of `predict`, such as `geometry="oriented"` or `bands=(4, 3, 2)`.
        """
        parsed = PredictSettings(min_score=min_score, **settings)
        scan = parsed.scan
        if isinstance(image, str | Path):
            image, *others = resolve_scene_paths(image)
            if others:
                raise InputError(
                    f"Model.predict takes one image, not {1 + len(others)}. "
                    "Use fsodkit.predict for a directory."
                )
        passes = plan_passes([image], self.card, scan)
        log_passes(passes, self.card, scan)
        instances = predict_scene(passes, self.card, scan, partial(self._get_runner, scan))
        with passes[0].jobs[0].open_scene() as scene:
            input_spec = scene.input_spec
            record = Image(Path(scene.path).stem, scene.path, scene.width, scene.height)
            georeference = scene.georeference
        instances = instances[instances.scores >= (self.card.min_score if min_score is None else min_score)]
        shape_settings = GeometrySettings(geometry=parsed.geometry, segmenter=parsed.segmenter)
        dataset = self._get_fitter(shape_settings, str(self.device), scan.precision).add_shapes(
            Dataset((record,), self.classes, instances, self.card.novel),
            np.ones(len(instances), bool),
            input_spec,
            sources=(image,),
        )
        return Detections(dataset, (image,), input_spec, (georeference,), parsed.geometry)

    def _create_runner(self, scan: ScanSettings, group_indices: tuple[int, ...]) -> Runner:
        detector = combine_detectors(self.card, {index: self._detectors[index] for index in group_indices})
        return create_runner(detector, Runtime.select(str(self.device), scan.precision), scan)


def load_model(
    model: Ref = None, *, workspace: Workspace | str | Path | None = None, device: str = "auto"
) -> Model:
    """Load a trained model. No workspace is written, and only shapes need a download: the segmenter.

    Args:
        model: A model directory, `.zip` or artifact, or `model:vN` or `model:TAG` in `workspace`; by
            default, the latest.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA when present.
    """
    return Model(resolve_model(Workspace.open(workspace), model), device)
