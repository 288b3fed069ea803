"""Dividing a model's class groups into passes over the scenes.

Each group is scanned with its own bands, scale and windows, exactly as if it were the whole model. Groups
for which those are the same in every scene share one pass.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import shapely

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.errors import InputError, format_list
from fsodkit.inference.planning import log_plans, plan_scan
from fsodkit.inference.predictor import Predictor
from fsodkit.inference.window_loader import ScanJob
from fsodkit.progress import track
from fsodkit.scenes.radiometry import Radiometry
from fsodkit.scenes.reader import Scene, SceneSource
from fsodkit.settings.predict import ScanSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction, Runner

log = logging.getLogger(__name__)


class ScanPass(NamedTuple):
    """One scan of the scenes, for the class groups `group_indices`."""

    group_indices: tuple[int, ...]
    jobs: dict[int, ScanJob]
    """By scene index. A scene that these groups cannot be run on has none."""
    radiometry: dict[int, Radiometry]
    """By scene index."""


def plan_passes(
    sources: Sequence[SceneSource],
    card: ModelCard,
    settings: ScanSettings,
    aois_px: Sequence[shapely.Geometry | None] | None = None,
) -> list[ScanPass]:
    """Return the passes that run the model of `card` on `sources`, within each one's item of `aois_px`.

    A group whose bands or resolution do not suit a scene is left out there, with a warning.

    Raises:
        InputError: There is a scene that no group can be run on.
    """
    groups = card.list_groups()
    passes = [ScanPass((index,), {}, {}) for index in range(len(groups))]
    errors: list[list[InputError]] = [[] for _ in groups]
    for scene_index, source in enumerate(track(sources, "Opening scenes")):
        for group, scan_pass, group_errors in zip(groups, passes, errors, strict=True):
            try:
                input_spec = group.input_spec.override(settings.bands, settings.alpha)
                with Scene(source, input_spec=input_spec) as scene:
                    group_settings = _convert_scale(settings, groups[0], group)
                    plan = plan_scan(scene, group, group_settings, aois_px[scene_index] if aois_px else None)
                    radiometry = scene.radiometry
            except InputError as error:
                group_errors.append(error)
                continue
            open_scene = partial(Scene, source, radiometry=radiometry, input_spec=input_spec)
            scan_pass.jobs[scene_index] = ScanJob(open_scene, plan)
            scan_pass.radiometry[scene_index] = radiometry
        if not any(scene_index in scan_pass.jobs for scan_pass in passes):
            raise errors[0][-1]
    for index, group_errors in enumerate(errors):
        if group_errors:
            names = format_list(card.get_group_classes(index), 5)
            log.warning("%d scene(s) are not searched for %s. %s", len(group_errors), names, group_errors[0])
    return _merge_equal_passes(passes, groups)


def _convert_scale(settings: ScanSettings, first: ModelCard, group: ModelCard) -> ScanSettings:
    """Return `settings` with a `scale` that refers to the training imagery of `group` instead of `first`."""
    if not (settings.scale and first.resolution_m and group.resolution_m):
        return settings
    return settings.model_copy(update={"scale": settings.scale * (first.resolution_m / group.resolution_m)})


def _merge_equal_passes(passes: Sequence[ScanPass], groups: Sequence[ModelCard]) -> list[ScanPass]:
    merged: dict[Hashable, ScanPass] = {}
    for scan_pass, group in zip(passes, groups, strict=True):
        scans = tuple(
            (
                index,
                scan_pass.radiometry[index].model_dump_json(),
                plan.scale,
                plan.windows_px.tobytes(),
                plan.overlap_px if len(plan.windows_px) > 1 else None,
            )
            for index, (_, plan) in scan_pass.jobs.items()
        )
        key = group.scaling, scans
        if key in merged:
            merged[key] = merged[key]._replace(
                group_indices=merged[key].group_indices + scan_pass.group_indices
            )
        elif scans:
            merged[key] = scan_pass
    return list(merged.values())


def log_passes(passes: Sequence[ScanPass], card: ModelCard, settings: ScanSettings) -> None:
    """Call `log_plans` for each of `passes`."""
    for scan_pass in passes:
        group = card.list_groups()[scan_pass.group_indices[0]]
        log_plans([job.plan for job in scan_pass.jobs.values()], group, settings)


def predict_scene(
    passes: Sequence[ScanPass],
    card: ModelCard,
    settings: ScanSettings,
    build_runner: Callable[[tuple[int, ...]], Runner],
) -> Instances:
    """Return the detections, best first, in the one scene of `passes`.

    Args:
        build_runner: Returns the runner of the class groups with these indices.
    """
    predictions = []
    for scan_pass in passes:
        (job,) = scan_pass.jobs.values()
        with job.open_scene() as scene:
            predictor = Predictor(build_runner(scan_pass.group_indices), card, settings)
            predictions.append(predictor.predict(scene, job.plan))
    return combine_predictions(predictions).detections


def combine_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Return the `predictions` that several passes made of one scene as one, best first."""
    detections = Instances.concatenate([prediction.detections for prediction in predictions])
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    return Prediction(
        replace(detections, ids=np.arange(1, len(detections) + 1)),
        np.concatenate([prediction.proposals for prediction in predictions]),
    )
