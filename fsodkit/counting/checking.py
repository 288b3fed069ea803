"""From the objects that were checked in plots to estimates, refusing what would give a wrong one."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from fsodkit.counting.estimation import Estimate, SampleWeights, estimate_totals
from fsodkit.counting.objects import locate_boxes, locate_layer, read_feature_table, read_pixel_labels
from fsodkit.counting.sample import PlotSample
from fsodkit.counting.survey import Survey
from fsodkit.counting.unmarked_plots import PlotComparison
from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.raw_annotations import DEFAULT_CLASS, format_quoted_list
from fsodkit.settings.count import CountSettings
from fsodkit.structures.boxes import Flags, Floats, compute_centres, compute_sizes
from fsodkit.structures.dataset import Dataset, normalize_class_name
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_intersecting_pairs


@dataclass(frozen=True)
class CheckedSample:
    """The plots that were checked, and every object in them."""

    checked_count: int
    """The number of plots, from the first, that are checked."""
    objects: Dataset
    """Its classes start with those of the detections."""
    is_doubtful: Flags
    """(checked_count,) the plots that count as checked, but may not be. The intervals allow for either."""
    warnings: Sequence[str]

    @classmethod
    def read(
        cls, layout: DatasetLayout, sample: PlotSample, detections: Dataset, settings: CountSettings
    ) -> Self:
        """Read the objects of `layout` that lie in the checked plots of `sample`, drawn for `detections`."""
        file = layout.files[0]
        mode = settings.checked
        warnings: list[str] = []
        if layout.format == "vector":
            layer, table = read_feature_table(layout, settings.label_field)
            truth = locate_layer(layer, table, file, sample.area)
            if outside_count := len(table.instances) - len(truth.instances):
                warnings.append(
                    f"{outside_count:,} objects of {file.name} lie outside the area that is counted."
                )
            if layer.is_edits and mode == "auto":  # It holds the detections of unchecked plots too.
                mode = "marked"
        else:
            labels = read_pixel_labels(layout, settings.label_field)
            truth, _ = locate_boxes(labels, file, sample.area, merge=False)
        object_plots = sample.locate(truth.instances)
        detection_plots = sample.locate(detections.instances)
        marks = [plot.checked for plot in sample.plots]
        checked_count = len(marks)
        if mode == "marked" or (mode == "auto" and any(marks)):
            checked_count = _count_marked_plots(marks, warnings)
        is_in_checked_plot = (object_plots >= 0) & (object_plots < checked_count)
        if mode == "auto" and checked_count and not is_in_checked_plot.any():
            raise InputError(
                f"{file} has no object in any plot that counts as checked. Check that it is saved, and "
                f"its CRS. If those plots are empty, give --checked {'marked' if any(marks) else 'all'}."
            )
        is_doubtful = np.zeros(checked_count, bool)
        if mode == "auto" and not any(marks):
            comparison = PlotComparison.from_instances(sample, truth.instances, detections.instances)
            is_doubtful = comparison.find_doubtful_plots(file, warnings)
        instances = truth.instances[is_in_checked_plot]
        in_plots = detections.instances[(detection_plots >= 0) & (detection_plots < checked_count)]
        objects = _align_classes(
            replace(truth, instances=instances), replace(detections, instances=in_plots), file
        )
        if extra := objects.classes[len(detections.classes) :]:
            warnings.append(f"{file.name} has classes that were never detected: {format_quoted_list(extra)}.")
        keys = np.c_[objects.instances.boxes, objects.instances.labels]
        distinct = objects.instances[np.unique(keys, axis=0, return_index=True)[1]]
        if duplicate_count := len(instances) - len(distinct):
            warnings.append(f"{duplicate_count:,} exact duplicates in {file.name} are counted once.")
        return cls(checked_count, replace(objects, instances=distinct), is_doubtful, warnings)

    def estimate(self, survey: Survey, sample: PlotSample, detections: Instances) -> dict[str, Floats]:
        """Return (1 + Z, C) arrays by JSON key: for the study area, then each zone. NaN is unknown.

        `detections` are those that `sample` was drawn for, with the labels of `objects`.
        """
        sample = sample.select(np.arange(self.checked_count))
        class_count = len(self.objects.classes)

        def tabulate_plots(instances: Instances) -> Floats:
            plot_indices = sample.locate(instances)
            is_inside = plot_indices >= 0
            return survey.tabulate(
                instances[is_inside], class_count, plot_indices[is_inside], self.checked_count
            )

        totals = survey.tabulate_totals(detections, class_count)
        detection_table = tabulate_plots(detections)

        def estimate_from(table: Floats, is_used: Flags) -> Estimate:
            used = sample.select(np.flatnonzero(is_used))
            probabilities = np.array([plot.probability for plot in used.plots])
            weights = SampleWeights.from_probabilities(probabilities, used.plots[0].frame_size)
            unchecked_areas = _measure_unchecked_areas(survey, used)
            return estimate_totals(weights, table[is_used], detection_table[is_used], totals, unchecked_areas)

        objects = self.objects.instances
        object_table = tabulate_plots(objects)
        is_checked = np.ones(self.checked_count, bool)
        counts = estimate_from(object_table, is_checked)
        if self.is_doubtful.any():
            other = estimate_from(object_table, ~self.is_doubtful)
            counts = Estimate(
                counts.total, np.minimum(counts.low, other.low), np.maximum(counts.high, other.high)
            )
        matched = estimate_from(tabulate_plots(objects[_match_objects(objects, detections)]), is_checked)
        true_positives = np.minimum(matched.total, np.minimum(totals, counts.total))
        if len(objects) and not compute_sizes(np.r_[objects.boxes, detections.boxes]).any():
            true_positives = np.full(totals.shape, np.nan)  # Points cannot be matched to points.
        with np.errstate(invalid="ignore"):
            columns = {
                "estimate": counts.total.round(),
                "low": np.floor(counts.low.round(6)),
                "high": np.ceil(counts.high.round(6)),
                "precision": true_positives / totals,
                "recall": true_positives / counts.total,
            }
        is_searched = np.r_[True, survey.zones.coverage != 0][:, None]
        return {key: np.where(is_searched, values, np.nan) for key, values in columns.items()}


def _count_marked_plots(marks: list[bool], warnings: list[str]) -> int:
    """Return how many plots are marked before the first that is not. Only those are a random sample."""
    count = [*marks, False].index(False)
    if later_count := sum(marks[count:]):
        warnings.append(
            f"{later_count} checked plots are not used until plot {count + 1} is checked too, since "
            "skipping a plot could bias the count."
        )
    return count


def _align_classes(truth: Dataset, detections: Dataset, file: Path) -> Dataset:
    """Return `truth` with the classes of `detections`, then any others. Both hold only the checked plots."""
    classes = list(detections.classes)
    keys = [normalize_class_name(name) for name in classes]
    used = [truth.classes[label] for label in np.unique(truth.instances.labels)]
    unchecked_keys = {keys[label] for label in detections.instances.labels} - set(
        map(normalize_class_name, used)
    )
    labels = np.zeros(len(truth.classes), int)
    for name in used:
        key = normalize_class_name(name)
        if (
            key not in keys
            and len(detections.classes) == 1
            and (key == DEFAULT_CLASS or (keys[0] == DEFAULT_CLASS and len(used) == 1))
        ):
            key = keys[0]
            unchecked_keys.clear()
        elif key not in keys and key == DEFAULT_CLASS and classes:
            raise InputError(
                f"{file} has objects with no class. Give each one of "
                f"{format_quoted_list(detections.classes)} in the field 'label', or set --label-field."
            )
        elif key not in keys:
            similar = [
                other
                for other in difflib.get_close_matches(key, keys, cutoff=0.75)
                if not _differ_in_digits(key, other)
            ]
            if candidates := [*similar, *sorted(unchecked_keys)]:
                raise InputError(
                    f"{file} has the class {name!r}, and the detections have "
                    f"{classes[keys.index(candidates[0])]!r}. "
                    "If they are one class, spell them alike. If not, remove those objects."
                )
            classes.append(name)
            keys.append(key)
        labels[truth.classes.index(name)] = keys.index(key)
    instances = replace(truth.instances, labels=labels[truth.instances.labels])
    return Dataset(truth.images, tuple(classes), instances)


def _differ_in_digits(first: str, second: str) -> bool:
    return re.findall(r"\d+", first) != re.findall(r"\d+", second)


def _match_objects(objects: Instances, detections: Instances) -> Flags:
    """Return which `objects` match a detection of their class, one to one, with a centre in the other."""
    batches = find_intersecting_pairs(objects.boxes, detections.boxes, objects.labels, detections.labels)
    rows, columns = np.hstack([np.stack(batch) for batch in batches])
    first = objects.boxes[rows]
    second = detections.boxes[columns]
    distances = np.abs(compute_centres(first) - compute_centres(second))
    is_match = (2 * distances <= compute_sizes(first)).all(1) | (2 * distances <= compute_sizes(second)).all(
        1
    )
    graph = csr_array(
        (np.ones(is_match.sum()), (rows[is_match], columns[is_match])), (len(objects), len(detections))
    )
    return maximum_bipartite_matching(graph, "column") >= 0


def _measure_unchecked_areas(survey: Survey, sample: PlotSample) -> Floats:
    """Return the (1 + Z,) square pixels outside the plots of `sample`: in all, then in each zone."""
    polygons = survey.zones.polygons
    plot_rows, rows = shapely.STRtree(polygons).query(sample.polygons, "intersects")
    shared_areas = shapely.area(shapely.intersection(sample.polygons[plot_rows], polygons[rows]))
    remaining = shapely.area(polygons) - np.bincount(rows, shared_areas, len(polygons))
    total = shapely.area(sample.area.regions).sum() - shapely.area(sample.polygons).sum()
    areas = np.r_[total, survey.zones.sum_by_zone(remaining)]
    return np.where(areas < 1, 0, areas)
