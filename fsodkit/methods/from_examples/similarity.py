"""Comparing the detections in all the windows with the examples, so that clutter is not reinforced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsodkit.detector.dense.peaks import Peaks
from fsodkit.detector.dense.similarity import Comparison, compare_with_examples, describe_boxes
from fsodkit.methods.from_examples.pseudo_labels import CONFIDENT_FRACTION
from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Origin
from fsodkit.training.images import LabelledImage

_MIN_WEIGHTED_FRACTION = 0.2
"""Of the reference score. No weight would make a lower detection a pseudo-label."""
_MIN_CONFIDENT_COUNT = 10
_MIN_EXAMPLE_WINDOWS = 3
_HOST = torch.device("cpu")


class Similarity(NamedTuple):
    """How similar the detections are to the examples."""

    weights: list[Tensor]
    """For each window, (N,) factors of its detections' scores, up to 1."""
    comparisons: dict[int, Comparison]
    """By label, of the classes that have enough evidence."""


def _describe_windows(features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(map(describe_boxes, features, boxes, strict=True))).cpu()


def measure_similarity(
    peaks: Sequence[Peaks],
    images: Sequence[LabelledImage],
    features: Sequence[Tensor],
    references: Floats,
    window_repeats: Sequence[int] | None = None,
) -> Similarity:
    """Compare the `peaks` of each of the windows `images` with the examples in all of them.

    A class's weights are 1 if it has too few confident detections, or examples in too few windows.

    Args:
        features: Each window's (D, H / 8, W / 8) map.
        references: (classes,) from `compute_reference_scores`.
        window_repeats: How many windows of the scenes each one stands for; by default, one.
    """
    labelled = (image.instances for image in images)
    examples = [part[(part.origin == Origin.ANNOTATION) & ~part.ignore].to(_HOST) for part in labelled]
    example_vectors = _describe_windows(features, [part.boxes for part in examples])
    example_labels = torch.cat([part.labels for part in examples])
    ids = torch.cat([part.ids for part in examples])
    window_indices = torch.repeat_interleave(torch.tensor([len(part) for part in examples]))

    fractions = [part.scores / torch.from_numpy(references)[part.labels] for part in peaks]
    boxes = [part.boxes[x > _MIN_WEIGHTED_FRACTION] for part, x in zip(peaks, fractions, strict=True)]
    vectors = _describe_windows(features, boxes)
    rows = (torch.cat(fractions) > _MIN_WEIGHTED_FRACTION).nonzero()[:, 0]
    is_confident = torch.cat(fractions)[rows] > CONFIDENT_FRACTION
    labels = torch.cat([part.labels for part in peaks])[rows]
    weights = torch.ones(sum(map(len, fractions)))
    counts = torch.tensor([len(part) for part in fractions])
    repeats = torch.tensor(window_repeats or [1] * len(peaks)).repeat_interleave(counts)[rows] * is_confident
    comparisons = {}
    for label in range(len(references)):
        is_member = labels == label
        is_example = example_labels == label
        windows = window_indices[is_example]
        if (
            is_confident[is_member].sum() >= _MIN_CONFIDENT_COUNT
            and min(len(windows.unique()), len(ids[is_example].unique())) >= _MIN_EXAMPLE_WINDOWS
        ):
            is_neighbour = (windows[:, None] == windows) | (ids[is_example, None] == ids[is_example])
            confident_rows = torch.repeat_interleave(repeats[is_member])
            comparisons[label], weights[rows[is_member]] = compare_with_examples(
                vectors[is_member], confident_rows, example_vectors[is_example], is_neighbour
            )
    return Similarity(list(weights.split(counts.tolist())), comparisons)
