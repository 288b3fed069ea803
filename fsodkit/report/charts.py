"""The report's curves, as SVG paths in a 100 x 100 view box with the y axis pointing up."""

import csv
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError

log = logging.getLogger(__name__)

_LOSSES_FILE = "losses.csv"
_MAX_POINT_COUNT = 60


class LossCurve(NamedTuple):
    """One smoothed loss of a training run, with its SVG path."""

    name: str
    path: str
    max_value: float
    """The value at the top of the view box; 0 is at the bottom."""
    last_value: float


class TrainingHistory(NamedTuple):
    """The loss curves of the stage that produced one model."""

    model: str
    stage: str
    step_count: int
    losses: list[LossCurve]


def build_precision_path(precision: Sequence[float]) -> str:
    """Return the step path of the 101 `precision` values at recalls 0, 0.01, ... 1."""
    heights = [round(100 * value) for value in precision]
    steps = (f"H{x}V{y}" for x, y in enumerate(heights[1:]) if y != heights[x])
    return f"M0 {heights[0]}{''.join(steps)}H100"


def read_training_histories(workspace: Workspace, model: Artifact | None) -> list[TrainingHistory]:
    """Return the training histories of `model` and of its ancestors, oldest first."""
    if model is None:
        return []
    link = model.manifest.inputs.get("model")
    histories = read_training_histories(workspace, workspace.resolve_link(model, link) if link else None)
    if _LOSSES_FILE not in model.manifest.files:
        return histories
    try:
        with report_corruption(model.path / _LOSSES_FILE, model.manifest.stage, csv.Error):
            text = workspace.check_integrity(model).file(_LOSSES_FILE).read_text("utf-8")
            header, *rows = csv.reader(text.splitlines())
            columns = zip(header[1:], np.array(rows, float).T[1:], strict=True)
            losses = [_build_loss_curve(name, values) for name, values in columns]
    except InputError as error:
        log.warning("The report omits the losses of %s. %s", model.id, error)
        return histories
    return [*histories, TrainingHistory(model.id, model.manifest.stage, len(rows), losses)]


def _build_loss_curve(name: str, values: np.ndarray) -> LossCurve:
    bins = np.array_split(values, min(len(values), _MAX_POINT_COUNT))
    means = np.array([bin_values.mean() for bin_values in bins])
    means = np.resize(means, max(len(means), 2))  # a line needs two points
    max_value = float(means.max()) or 1.0
    points = zip(np.linspace(0, 100, len(means)), 100 * means / max_value, strict=True)
    path = "M" + " ".join(f"{x:.3g} {y:.0f}" for x, y in points)
    return LossCurve(name, path, max_value, float(means[-1]))
