"""Telling a finished check from a partial one, when no plot is marked as checked.

An unchecked plot has the initial state of the layer of objects: empty, or a copy of the detections. So does a
checked plot whose detections are all false positives, or all correct.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from fsodkit.counting.estimation import MIN_PLOTS
from fsodkit.counting.sample import PlotSample
from fsodkit.errors import InputError, format_list
from fsodkit.structures.boxes import Flags, Ints, compute_centres
from fsodkit.structures.instances import Instances

_MARK_HINT = "Set the field `checked` of the plots that are done or, if all are, give --checked all."
_COPY_TOLERANCE_PX = 0.02
_MIN_DENSE_FRACTION = 0.5
"""A dense plot has at least this fraction of the median detections of the plots that have any."""
_MAX_RUN_PROBABILITY = 0.001


@dataclass(frozen=True)
class PlotComparison:
    """(n + 1,) counts: in each of n plots, and last outside them."""

    objects: Ints
    detections: Ints
    differences: Ints
    """The objects that are not at the centre of a detection, and the detections that have no such object."""

    @classmethod
    def from_instances(cls, sample: PlotSample, objects: Instances, detections: Instances) -> Self:
        """Compare `objects` with `detections`, which are in the plane of `sample`."""
        bin_count = len(sample.plots) + 1
        object_bins = sample.locate(objects) % bin_count
        distances, _ = KDTree(compute_centres(detections.boxes)).query(compute_centres(objects.boxes))
        object_counts = np.bincount(object_bins, minlength=bin_count)
        copy_counts = np.bincount(object_bins[distances <= _COPY_TOLERANCE_PX], minlength=bin_count)
        detection_counts = np.bincount(sample.locate(detections) % bin_count, minlength=bin_count)
        differences = (object_counts + detection_counts - 2 * copy_counts).clip(0)
        return cls(object_counts, detection_counts, differences)

    def find_doubtful_plots(self, file: Path, warnings: list[str]) -> Flags:
        """Return the (n,) mask of the plots that may be unchecked in `file`, and add warnings for them.

        The mask is empty if too few plots would remain for an estimate.

        Raises:
            InputError: If the check evidently stopped before the last plots.
        """
        detections = self.detections[:-1]
        is_occupied = detections > 0
        is_doubtful = np.zeros(len(detections), bool)
        if not is_occupied.any():
            return is_doubtful
        is_dense = detections >= _MIN_DENSE_FRACTION * np.median(detections[is_occupied])
        messages = []
        for edit_counts, state in ((self.objects, "has no object"), (self.differences, "corrects nothing")):
            is_unedited = is_occupied & (edit_counts[:-1] == 0)
            if not is_unedited[is_dense].any():
                continue
            numbers = format_list([str(index + 1) for index in np.flatnonzero(is_unedited)], 8)
            message = (
                f"{file.name} {state} in the plots {numbers}, which have detections and may be unchecked."
            )
            if _has_improbable_tail(is_unedited[is_dense]):
                raise InputError(f"{message} {_MARK_HINT}")
            # With more edits outside the plots, the layer had another initial state or covers the whole area.
            is_initial_state = edit_counts[-1] <= edit_counts[:-1].sum()
            if is_initial_state:
                is_doubtful |= is_unedited
            if is_initial_state or edit_counts is self.objects:
                messages.append(message)
        is_doubtful &= (~is_doubtful).sum() >= MIN_PLOTS
        if messages:
            widening = ", and the interval is widened in case they are not" if is_doubtful.any() else ""
            warnings.append(f"{' '.join(messages)} They count as checked{widening}. {_MARK_HINT}")
        return is_doubtful


def _has_improbable_tail(flags: Flags) -> bool:
    """Whether `flags` ends in a longer run of True than the random order of the plots explains."""
    run_length = [*flags[::-1].tolist(), False].index(False)
    return math.comb(int(flags.sum()), run_length) / math.comb(len(flags), run_length) < _MAX_RUN_PROBABILITY
