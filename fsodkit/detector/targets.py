"""The ground truth of a training batch, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.oriented_boxes import compute_minimum_rectangles
from fsodkit.structures.sample import Sample
from fsodkit.structures.transfer import copy_to_device


@dataclass(frozen=True)
class Targets:
    """Lists with an item for each image. They are divided on the host, so no loss has to select rows."""

    objects: list[Instances[Tensor]]
    """Those of base classes come first."""
    oriented_boxes: list[Tensor]
    """(N, 5) the minimum rectangle of each of `objects`; NaN unless a label or a mask gives a polygon."""
    base_counts: list[int]
    """How many of `objects` are of base classes."""
    ignore_boxes: list[Tensor]
    """(M, 4) regions that are neither object nor background."""
    partially_labelled: list[bool]
    """As in `Sample`."""

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], base_class_count: int, device: torch.device) -> Self:
        """Return the targets of `samples` on `device`, transferred for the whole batch at once."""
        objects = [
            s.instances[~s.instances.ignore & (s.instances.origin != Origin.NEGATIVE)] for s in samples
        ]
        objects = [part[np.argsort(part.labels >= base_class_count, kind="stable")] for part in objects]
        parts = [*objects, *(sample.instances[sample.instances.ignore] for sample in samples)]
        instances = Instances.concatenate(parts)
        on_device = replace(instances, polygons=None).to(device)
        oriented_boxes = torch.full((len(instances), 5), torch.nan)
        if instances.polygons:
            is_segmented = instances.shape_sources == ShapeSource.SEGMENTER
            polygons = instances.polygons.mask_rows((instances.origin != Origin.PSEUDO_LABEL) | is_segmented)
            oriented_boxes.numpy()[polygons.present] = compute_minimum_rectangles(polygons)
        oriented_boxes = copy_to_device(oriented_boxes, device)
        spans = [slice(*span) for span in pairwise(accumulate(map(len, parts), initial=0))]
        return cls(
            objects=[on_device[span] for span in spans[: len(samples)]],
            oriented_boxes=[oriented_boxes[span] for span in spans[: len(samples)]],
            base_counts=[int((part.labels < base_class_count).sum()) for part in objects],
            ignore_boxes=[on_device.boxes[span] for span in spans[len(samples) :]],
            partially_labelled=[sample.partially_labelled for sample in samples],
        )

    def __len__(self) -> int:
        return len(self.objects)

    def filter_base(self) -> Self:
        """Return the targets without novel objects. Base objects are always fully labelled."""
        targets = self._slice_objects([slice(count) for count in self.base_counts])
        return replace(targets, partially_labelled=[False] * len(self))

    def filter_novel(self) -> Self:
        """Return the targets without base objects."""
        targets = self._slice_objects([slice(count, None) for count in self.base_counts])
        return replace(targets, base_counts=[0] * len(self))

    def _slice_objects(self, spans: list[slice]) -> Self:
        return replace(
            self,
            objects=[part[span] for part, span in zip(self.objects, spans, strict=True)],
            oriented_boxes=[part[span] for part, span in zip(self.oriented_boxes, spans, strict=True)],
        )
