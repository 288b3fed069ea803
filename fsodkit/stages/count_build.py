"""Building a `counts` artifact: the counts, the plots or the estimates, the table and the report."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fsodkit.artifacts.schemas.detections import read_detections, write_detections
from fsodkit.artifacts.store import StagingDirectory
from fsodkit.counting.change import compute_change
from fsodkit.counting.checking import CheckedSample
from fsodkit.counting.estimation import MIN_PLOTS
from fsodkit.counting.export import write_count_table
from fsodkit.counting.plots import PLOTS_FILE, write_plot_table
from fsodkit.counting.sample import PlotSample
from fsodkit.counting.study_area import StudyArea, translate_geometries
from fsodkit.counting.survey import Survey
from fsodkit.errors import InputError
from fsodkit.evaluation.pairing import match_class_indices
from fsodkit.process import pause_garbage_collection
from fsodkit.report.counts import COUNTS_FILE, write_count_report
from fsodkit.report.overview import write_overview
from fsodkit.report.page import OVERVIEW_FILE
from fsodkit.settings.count import CountSettings
from fsodkit.stages.count_inputs import BASELINE_FILE, CountInputs
from fsodkit.structures.boxes import Floats
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.shapely_conversion import get_window


@pause_garbage_collection()
def build_counts(inputs: CountInputs, settings: CountSettings, staging: StagingDirectory) -> dict[str, Any]:
    """Write the files of a `counts` artifact into `staging`, and return its summary."""
    survey = _read_survey(inputs, settings)
    warnings = [*survey.warnings, *survey.zones.list_warnings()]
    min_score = inputs.default_min_score if settings.min_score is None else settings.min_score
    sample = None
    if inputs.plots_file:
        sample = PlotSample.from_plots(inputs.plots, inputs.plots_file, inputs.study_area)
        drawn_min_score = inputs.plots[0].min_score
        if settings.min_score is None and sample.is_drawn_for(survey.filter_scores(drawn_min_score)):
            min_score = drawn_min_score
    detections = survey.filter_scores(min_score)
    if outside_count := int((survey.input_scores >= min_score).sum()) - len(detections.instances):
        warnings.append(
            f"{outside_count:,} detections of {inputs.name} are not counted, since they lie on nodata, "
            "or outside the scenes or the AOI."
        )
    baseline = detections
    is_changed = sample is not None and not sample.is_drawn_for(detections)
    if sample and is_changed:
        baseline = _read_baseline(inputs, sample)
        warnings.append(
            f"{inputs.name} is not what the plots were drawn for, and may have learned from them. "
            "The estimate uses the detections of the draw. For precision and recall, draw new plots."
        )

    plots = None
    estimates: dict[str, Floats] = {}
    if settings.sample:
        sample = _draw_sample(inputs, settings, baseline, min_score, staging.path)
        plots = _describe_sample(sample, 0) | {"imagery": inputs.hash_imagery()}
    elif sample and inputs.truth:
        if not is_changed and inputs.layout and inputs.truth.files == inputs.layout.files:
            _check_is_marked(inputs, settings)
        checked = CheckedSample.read(inputs.truth, sample, baseline, settings)
        warnings += checked.warnings
        plots = _describe_sample(sample, checked.checked_count) | {"objects": len(checked.objects.instances)}
        plots["doubtful"] = (np.flatnonzero(checked.is_doubtful) + 1).tolist()
        if checked.checked_count >= min(MIN_PLOTS, sample.plots[0].frame_size):
            estimates = checked.estimate(survey, sample, baseline.instances)
            detections, estimates = _merge_classes(detections, checked.objects.classes, estimates)
        if is_changed:
            estimates = {key: estimates[key] for key in estimates.keys() - {"precision", "recall"}}

    summary = {
        **survey.build_records(detections, estimates),
        "min_score": min_score,
        "area_km2": survey.area_km2 if math.isfinite(survey.area_km2) else None,
        "centre": survey.area and survey.area.compute_centre(),
        "plots": plots,
        "detections_changed": is_changed,
        "change": None,
        "warnings": warnings,
    }
    if inputs.since:
        summary["change"] = compute_change(inputs.since.manifest.summary, summary, inputs.since.id, warnings)
    write_count_table(staging.path / COUNTS_FILE, summary)
    if survey.area:
        _draw_overview(staging.path / OVERVIEW_FILE, survey.area, detections, min_score, sample)
    write_count_report(staging.path, inputs.name, summary)
    return summary


def _read_survey(inputs: CountInputs, settings: CountSettings) -> Survey:
    if inputs.layout and not inputs.scenes:
        return Survey.from_file(inputs.layout, inputs.zones, inputs.aoi, settings)
    file = inputs.detections_file
    return Survey.from_scenes(
        inputs.layout or read_detections(file), file, inputs.study_area, inputs.zones, settings
    )


def _read_baseline(inputs: CountInputs, sample: PlotSample) -> Dataset:
    """Return the detections that `sample` was drawn for. Only those are independent of what was checked."""
    if inputs.draw is None:
        raise InputError(
            f"{inputs.plots_file} was drawn for other detections than {inputs.name}, "
            "or for another threshold or area. "
            f"Give the detections, --min-score ({sample.plots[0].min_score:g}), --images and --aoi "
            "of the draw, or its --workspace; or draw new plots with --sample."
        )
    recorded = inputs.draw.manifest.summary["plots"]
    if recorded["imagery"] != inputs.hash_imagery():
        raise InputError(f"{inputs.plots_file} was drawn on other imagery. Draw new plots with --sample.")
    baseline = read_detections(inputs.draw.file(BASELINE_FILE))
    if not sample.is_drawn_for(baseline):
        raise InputError(
            f"{inputs.plots_file} was drawn in another area. Give the --aoi of the draw, if any."
        )
    return baseline


def _draw_sample(
    inputs: CountInputs, settings: CountSettings, detections: Dataset, min_score: float, directory: Path
) -> PlotSample:
    """Draw the plots, and write them and `detections` into `directory`."""
    assert settings.sample
    seed = settings.seed or 0
    if inputs.plots:
        seed = inputs.plots[0].seed if settings.seed is None else seed
        min_score = inputs.plots[0].min_score
    sample = PlotSample.draw(
        inputs.study_area, detections, settings.sample, seed, settings.plot_detections, min_score
    )
    if inputs.plots_file:
        sample = sample.copy_marks(inputs.plots, inputs.plots_file)
    write_plot_table(directory / PLOTS_FILE, sample.plots)
    write_detections(directory / BASELINE_FILE, detections)
    return sample


def _describe_sample(sample: PlotSample, checked_count: int) -> dict[str, Any]:
    first = sample.plots[0]
    return {
        "drawn": len(sample.plots),
        "checked": checked_count,
        "frame_size": first.frame_size,
        "detections": sum(plot.detected for plot in sample.plots),
        "seed": first.seed,
        "design": first.design,
    }


def _check_is_marked(inputs: CountInputs, settings: CountSettings) -> None:
    if settings.checked == "auto" and not any(plot.checked for plot in inputs.plots):
        raise InputError(
            f"--truth is {inputs.name} itself, with no correction. Give the checked objects or, if every "
            "detection in the plots is right and none is missing, --checked all."
        )


def _merge_classes(
    detections: Dataset, classes: tuple[str, ...], estimates: dict[str, Floats]
) -> tuple[Dataset, dict[str, Floats]]:
    """Return both with one list of classes: the `classes` of `estimates`, then those only detected."""
    labels = match_class_indices(detections.classes, classes)
    extra = tuple(name for name, label in zip(detections.classes, labels, strict=True) if label < 0)
    labels[labels < 0] = len(classes) + np.arange(len(extra))
    instances = replace(detections.instances, labels=labels[detections.instances.labels])
    padding = ((0, 0), (0, len(extra)))
    padded = {key: np.pad(values, padding, constant_values=np.nan) for key, values in estimates.items()}
    return Dataset(detections.images, classes + extra, instances), padded


def _draw_overview(
    path: Path, area: StudyArea, detections: Dataset, min_score: float, sample: PlotSample | None
) -> None:
    instances = detections.instances
    boxes_px = instances.boxes - np.tile(area.origins[instances.image_indices], 2)
    regions_px = translate_geometries(area.regions, -area.origins)
    windows_px = {
        index: get_window(region) for index, region in enumerate(regions_px) if shapely.area(region)
    }
    plots = (
        list(zip(sample.scene_indices.tolist(), (plot.window_px for plot in sample.plots), strict=True))
        if sample
        else []
    )
    write_overview(
        path, replace(detections, instances=replace(instances, boxes=boxes_px)), min_score, windows_px, plots
    )
