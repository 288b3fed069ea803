"""A bounded subset of the windows of scenes, so that training time does not grow with a scene's area."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, zip_longest

import numpy as np
from numpy.random import Generator

from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Origin
from fsodkit.training.images import LabelledImage

_NEGATIVE_MARGIN_PX = 96
_MAX_PROBED_WINDOWS = 1000
"""Unlabelled windows that are read to see whether they are all nodata."""
_PROBE_BATCH_SIZE = 16

type _Candidate = tuple[int, LabelledImage]


def select_windows(windows: Sequence[LabelledImage], budget_px: float, rng: Generator) -> list[LabelledImage]:
    """Return windows with about `budget_px` pixels in all.

    Windows with a complete area, the largest area first, and crops around the negatives alternate for up to
    half of the budget. Then windows with and without an object alternate. They are returned in their given
    order, because a PNG or JPEG is slow to read backwards.
    """
    order = rng.permutation(len(windows)).tolist()
    negatives: dict[int, tuple[int, Floats]] = {}
    for index in order:
        instances = windows[index].instances
        instances = instances[instances.origin == Origin.NEGATIVE]
        negatives |= {
            id: (index, box) for id, box in zip(instances.ids.tolist(), instances.boxes, strict=True)
        }
    crops = (
        (index, windows[index].crop_around(box, _NEGATIVE_MARGIN_PX)) for index, box in negatives.values()
    )
    areas = {index: area.compute_total_area() for index in order if (area := windows[index].complete_area)}
    complete = ((index, windows[index]) for index in sorted(areas, key=lambda index: -areas[index]))
    selected = _take_within_budget(interleave(complete, crops), budget_px / 2)
    selected_indices = {index for index, window in selected if window is windows[index]}
    order = [index for index in order if index not in selected_indices]

    has_object = [window.has_novel_object(0) for window in windows]
    labelled = (index for index in order if has_object[index])
    unlabelled = _filter_blank(
        windows, [index for index in order if not has_object[index]][:_MAX_PROBED_WINDOWS]
    )
    candidates = ((index, windows[index]) for index in interleave(labelled, unlabelled))
    remaining_px = budget_px - sum(window.width * window.height for _, window in selected)
    selected += _take_within_budget(candidates, remaining_px)
    return [window for _, window in sorted(selected, key=lambda candidate: candidate[0])]


def interleave[Item](first: Iterable[Item], second: Iterable[Item]) -> Iterator[Item]:
    """Yield the items of `first` and `second` in turn, and then the rest of the longer."""
    return (item for item in chain.from_iterable(zip_longest(first, second)) if item is not None)


def _take_within_budget(candidates: Iterator[_Candidate], budget_px: float) -> list[_Candidate]:
    taken = []
    for index, window in candidates:
        taken.append((index, window))
        budget_px -= window.width * window.height
        if budget_px <= 0:
            break
    return taken


def _filter_blank(windows: Sequence[LabelledImage], order: list[int]) -> Iterator[int]:
    for indices in batched(order, _PROBE_BATCH_SIZE, strict=False):
        varied = {index for index in sorted(indices) if np.ptp(windows[index].read(), (0, 1)).any()}
        yield from (index for index in indices if index in varied)
