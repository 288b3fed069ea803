"""Snapping pseudo-labels to a segmenter's masks, so that the detector learns extent from them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from fsodkit.detector.dense.peaks import Peaks
from fsodkit.detector.matcher import match_boxes
from fsodkit.detector.segmenter import Segmenter
from fsodkit.methods.outlines import UNIT_CIRCLE, compute_bounds, segment_objects
from fsodkit.structures.boxes import Floats, Ints
from fsodkit.structures.instances import Instances
from fsodkit.training.images import LabelledImage


class WindowMasks(NamedTuple):
    """The masks of M detections in one window. They are kept, as segmenting costs more than training."""

    prompts: Floats
    """(M, 4) the detections' boxes when they were segmented."""
    hulls: Floats
    """(M, 16, 2), enlarged as the user's boxes are."""

    @classmethod
    def create_empty(cls) -> Self:
        """Return no masks."""
        return cls(np.empty((0, 4)), np.empty((0, *UNIT_CIRCLE.shape)))

    def match(self, peaks: Peaks) -> Ints:
        """Return the (N,) index of the mask of each of `peaks`, or -1. A mask goes to its best match only."""
        prompts = torch.from_numpy(self.prompts).float()
        bounds = torch.from_numpy(compute_bounds(self.hulls)).float()
        indices = np.full(len(peaks.boxes), -1)
        for boxes in (prompts, bounds):
            iou, rows = match_boxes(boxes, peaks.boxes)
            masks = np.flatnonzero((iou > 0.5).numpy() & ~np.isin(np.arange(len(boxes)), indices))
            indices[rows.numpy()[masks]] = masks
        return indices


def segment_best_peaks(
    segmenter: Segmenter,
    images: Sequence[LabelledImage],
    peaks: Sequence[Peaks],
    priorities: Sequence[Floats],
    masks: Sequence[WindowMasks],
    box_ratios: dict[int, float],
    max_count: int,
) -> list[WindowMasks]:
    """Return each window's `masks`, with those of up to `max_count` more of all the windows' `peaks`.

    Args:
        priorities: For each window, (N,) values. The highest are segmented, and none that is 0.
        box_ratios: As in `ShotMasks`. Other classes are not segmented.
    """
    is_new = np.concatenate([known.match(part) < 0 for known, part in zip(masks, peaks, strict=True)])
    labels = torch.cat([part.labels for part in peaks]).numpy()
    ranking = np.concatenate(priorities) * (is_new & np.isin(labels, list(box_ratios)))
    rows = np.argsort(-ranking, kind="stable")[: min(max_count, np.count_nonzero(ranking))]
    if not len(rows):
        return list(masks)
    image_indices = np.repeat(np.arange(len(peaks)), [len(part.boxes) for part in peaks])[rows]
    prompts = torch.cat([part.boxes for part in peaks]).double().numpy()[rows]
    objects = Instances.from_boxes(prompts, labels=labels[rows])
    hulls = segment_objects(segmenter, images, objects, image_indices, box_ratios)
    return [
        WindowMasks(
            np.concatenate([known.prompts, prompts[image_indices == index]]),
            np.concatenate([known.hulls, hulls[image_indices == index]]),
        )
        for index, known in enumerate(masks)
    ]
