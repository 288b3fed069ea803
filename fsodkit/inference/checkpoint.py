"""The unmerged predictions of the windows scanned so far, saved so that a stopped scan resumes."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsodkit.artifacts.files import replace_atomically
from fsodkit.artifacts.schemas.detections import decode_polygons, encode_polygons
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction

CHECKPOINT_SECONDS = 5.0
_COLUMNS = ("boxes", "scores", "labels", "ignore")


class ScanCheckpoint:
    """Holds a prediction for each window, in order. With a `directory`, they outlive the process."""

    def __init__(self, directory: Path | None = None) -> None:
        self.predictions: list[Prediction] = []
        self._directory = directory
        while directory and (path := _get_part_path(directory, len(self.predictions))).exists():
            self.predictions += _read_part(path)
        self._saved_at = time.monotonic()
        self._saved_count = len(self.predictions)

    def extend(self, predictions: Sequence[Prediction]) -> None:
        """Append the next windows' `predictions`, and save those that are unsaved if a checkpoint is due."""
        self.predictions += predictions
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the predictions that are unsaved."""
        if self._directory and (unsaved := self.predictions[self._saved_count :]):
            _write_part(_get_part_path(self._directory, self._saved_count), unsaved)
            self._saved_count = len(self.predictions)
            self._saved_at = time.monotonic()


def _get_part_path(directory: Path, first_window: int) -> Path:
    return directory / f"windows-{first_window}.npz"


def _write_part(path: Path, predictions: Sequence[Prediction]) -> None:
    detections = Instances.concatenate([prediction.detections for prediction in predictions])
    path.parent.mkdir(exist_ok=True)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(
            file,
            allow_pickle=False,
            detection_counts=[len(prediction.detections) for prediction in predictions],
            proposal_counts=[len(prediction.proposals) for prediction in predictions],
            proposals=np.concatenate([prediction.proposals for prediction in predictions]),
            **{name: getattr(detections, name) for name in _COLUMNS} | encode_polygons(detections),
        )


def _read_part(path: Path) -> list[Prediction]:
    with np.load(path) as part:
        counts = part["detection_counts"]
        window_indices = np.repeat(np.arange(len(counts)), counts)
        detections = Instances.from_boxes(
            image_indices=window_indices, **{name: part[name] for name in _COLUMNS} | decode_polygons(part)
        )
        proposals = np.split(part["proposals"], part["proposal_counts"].cumsum()[:-1])
    return list(map(Prediction, detections.split_by_image(len(counts)), proposals, strict=True))
