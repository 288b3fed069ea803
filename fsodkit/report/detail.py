"""The template data for one evaluation."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fsodkit.artifacts.overview import Lineage
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.report.charts import TrainingHistory, build_precision_path, read_training_histories
from fsodkit.report.lineage import format_lineage

CURVES_FILE = "curves.json"
GALLERIES_FILE = "galleries.json"


class EvaluationDetail(NamedTuple):
    """What `detail.html` renders."""

    summary: Mapping[str, Any]
    curves: dict[str, str]
    """Each class's precision-recall curve, as an SVG path."""
    galleries: dict[str, Any]
    trainings: list[TrainingHistory]
    lineage: list[str]


def read_detail(
    directory: Path,
    summary: Mapping[str, Any],
    workspace: Workspace,
    model: Artifact | None,
    origin: Lineage,
    max_crops: int | None = None,
) -> EvaluationDetail:
    """Read the evaluation in `directory`, which may be a staging directory.

    Args:
        model: The evaluated model, whose loss curves are included.
        origin: The lineage of the evaluation.
        max_crops: The limit for each gallery; None for no limit.
    """
    curves = json.loads((directory / CURVES_FILE).read_bytes())
    galleries = json.loads((directory / GALLERIES_FILE).read_bytes())
    return EvaluationDetail(
        summary,
        {name: build_precision_path(curve["precision"]) for name, curve in curves["classes"].items()},
        {key: gallery | {"chips": gallery["chips"][:max_crops]} for key, gallery in galleries.items()},
        read_training_histories(workspace, model),
        format_lineage(origin),
    )
