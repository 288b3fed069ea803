"""The state of a review: the edits, the current detections, and which of those still need a verdict."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.review.detections import Round, compare_rounds
from fsodkit.review.edits_file import EditsFile
from fsodkit.review.features import TRAINING_ROLES, Change, Role, stack_boxes
from fsodkit.review.plots_layer import ScenePlot, read_scene_plots
from fsodkit.review.proposals import propose_areas
from fsodkit.settings.find import FindSettings
from fsodkit.structures.boxes import Flags
from fsodkit.structures.dataset import Image, normalize_class_name
from fsodkit.structures.instances import Instances

log = logging.getLogger(__name__)

_SNAPSHOT_DIRECTORY = "review"


@dataclass(frozen=True)
class StageOptions:
    """What a review passes to the stages."""

    sources: Sequence[str]
    """The scenes as they were given, with the credentials of URLs."""
    workspace: Workspace
    settings: FindSettings = field(default_factory=FindSettings)
    model: Artifact | None = None
    """The initial model of the first round."""
    weights: Path | None = None
    aoi: Path | None = None
    zones: Path | None = None


class Session:
    """A review of the scenes of `edits`. It is not thread-safe."""

    def __init__(self, edits: EditsFile, options: StageOptions) -> None:
        self.edits = edits
        self.options = options
        self.images: Sequence[Image] = edits.images
        self.round: Round | None = None
        self.plots: list[ScenePlot] = []
        self.changes = (Instances.from_boxes(), Instances.from_boxes())
        """The detections that the last retraining added, and those that it dropped."""
        self._reviewed: dict[int, Flags] = {}
        self._load_state()

    @property
    def min_score(self) -> float:
        return float(self.edits.state.get("min_score", 0.5))

    @property
    def tag(self) -> str:
        """The tag of this review's artifacts, which keeps them from `prune`."""
        return f"review-{hashlib.sha256(bytes(self.edits.path)).hexdigest()[:8]}"

    def refresh(self, force: bool = False) -> None:
        """Read the edits file again if another program has changed it."""
        if force or self.edits.is_stale():
            self.edits.reload()
            self._load_state()

    def apply(self, change: Change, **state: Any) -> Change:
        """Save `change` and the `state` entries, and return `change` with the new feature ids."""
        saved = self.edits.apply(change, **state)
        if saved.removed:
            self._reviewed.clear()  # a removed feature may lie on neighbouring scenes too
        for index in self._reviewed.keys() & {feature.image_index for feature in saved.added}:
            added = [feature for feature in saved.added if feature.image_index == index]
            self._reviewed[index] |= self.get_round().scenes[index].find_reviewed(added)
        return saved

    def list_classes(self) -> list[str]:
        """Return the class names: those that were typed, then any others of the model and the features."""
        names = [
            *self.edits.state.get("classes", ()),
            *(self.round.classes if self.round else ()),
            *dict.fromkeys(feature.label for feature in self.edits.list_features() if feature.label),
        ]
        unique: dict[str, str] = {}
        for name in names:
            unique.setdefault(normalize_class_name(name), name)
        return list(unique.values())

    def get_round(self) -> Round:
        if self.round is None:
            raise InputError("There are no detections yet. Run Find in step 2.")
        return self.round

    def set_detections(self, artifact: Artifact) -> None:
        """Make `artifact` the current detections, with its model's threshold."""
        if self.round and self.round.artifact.digest == artifact.digest:
            return
        previous = self.list_pending(self.min_score) if self.round else None
        new_round = Round.from_artifact(artifact, self.images)
        reference = {"id": artifact.id, "path": str(artifact.path), "digest": artifact.digest}
        self.edits.save_state(
            detections=reference, min_score=new_round.min_score, classes=self.list_classes()
        )
        self.round = new_round
        self._reviewed.clear()
        if previous is not None:
            self.changes = compare_rounds(self.list_pending(self.min_score), previous)

    def find_reviewed(self, image_index: int) -> Flags:
        """Return the mask of a scene's detections that the examples, rejects and complete areas settle."""
        if image_index not in self._reviewed:
            scene = self.get_round().scenes[image_index]
            self._reviewed[image_index] = scene.find_reviewed(self.edits.list_features(image_index))
        return self._reviewed[image_index]

    def list_pending(self, min_score: float = 0) -> Instances:
        """Return the detections that have no verdict. Their labels index the round's classes."""
        return Instances.concatenate(
            [
                scene.instances[~self.find_reviewed(index) & (scene.instances.scores >= min_score)]
                for index, scene in enumerate(self.get_round().scenes)
            ]
        )

    def get_plot_area(self, image_index: int, only_checked: bool = False) -> shapely.Geometry:
        """Return the union of the sample plots on a scene, in its pixels."""
        boxes = [
            shapely.box(*plot.box)
            for plot in self.plots
            if plot.image_index == image_index and (plot.record.checked or not only_checked)
        ]
        return shapely.union_all(boxes)

    def propose_area(self, skipped: Instances) -> Instances:
        """Return the best area to check next, if any, outside the complete areas, plots and `skipped`."""
        areas = [feature for feature in self.edits.list_features() if feature.role == Role.COMPLETE]
        complete = Instances.from_boxes(
            stack_boxes(areas), image_indices=[area.image_index for area in areas]
        )
        plots = Instances.from_boxes(
            [plot.box for plot in self.plots], image_indices=[plot.image_index for plot in self.plots]
        )
        checked = Instances.concatenate([complete, skipped])
        return propose_areas(self.list_pending(), self.images, checked, self.min_score, excluded=plots)

    def write_snapshot(self, *layers: str) -> Path:
        return self.edits.write_snapshot(self.options.workspace.root / _SNAPSHOT_DIRECTORY, layers)

    def build_find_arguments(self) -> dict[str, Any]:
        """Return the arguments of `find` for the next round, which starts from the last round's model."""
        roles = {feature.role for feature in self.edits.list_features()}
        if Role.EXAMPLES not in roles:
            raise InputError("There are no examples. Draw a box around each of about ten objects in step 1.")
        options = self.options
        model, weights, settings = options.model, options.weights, options.settings
        if self.round and (last_model := options.workspace.find_ancestor(self.round.artifact, "model")):
            model = last_model
            # It has its detector and backbone, which `find` would refuse to be given again.
            weights = None
            values = settings.model_dump(exclude_unset=True, exclude={"finetune": {"detector"}})
            settings = FindSettings.model_validate(values)
        snapshot = self.write_snapshot(*TRAINING_ROLES)
        return {
            "images": options.sources,
            **{role.value: snapshot for role in TRAINING_ROLES if role in roles},
            "model": model.location if model else None,
            "weights": weights,
            "aoi": options.aoi,
            "settings": settings,
            "workspace": options.workspace.root,
            "tag": self.tag,
        }

    def _load_state(self) -> None:
        self._reviewed.clear()
        self.plots = read_scene_plots(self.edits)
        reference = self.edits.state.get("detections")
        if reference and not (self.round and self.round.artifact.digest == reference["digest"]):
            self.round = self._open_round(reference)

    def _open_round(self, reference: dict[str, str]) -> Round | None:
        for directory in (self.options.workspace.get_directory(reference["id"]), Path(reference["path"])):
            if directory.is_dir() and (artifact := Artifact.open(directory)).digest == reference["digest"]:
                return Round.from_artifact(artifact, self.images)
        log.warning("The last detections (%s) are not in this workspace. Run Find again.", reference["id"])
        return None


def get_default_class(classes: Sequence[str]) -> str:
    """Return the class of a feature whose label is blank: as in `count`, the only one; otherwise none."""
    return classes[0] if len(classes) == 1 else ""


def find_label_indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of each of `names`, in any spelling."""
    indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
    by_name = {name: indices[normalize_class_name(name)] for name in set(names)}
    return np.array([by_name[name] for name in names], np.int64)
