"""Weighting detections by their similarity to the examples, in the frozen features.

Augmentation teaches the head to disregard size, brightness and surroundings, so it also fires on clutter of
the right shape. The examples' similarity to one another says how similar a true object should be.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from fsodkit.detector.boxes import compute_centres, compute_sizes
from fsodkit.detector.dense.peaks import Peaks
from fsodkit.detector.dense.projection import CELL_PX
from fsodkit.detector.tracing import can_skip_rows, map_chunks

_POOLED_FRACTIONS = 0.7, 3
"""Of a box's sides: the object's interior, and the object in its surroundings."""
_TEMPERATURE = 0.1
_LOG_WEIGHT_PER_SIGMA = 0.4
_MAX_PENALIZED_SIGMAS = 1.5
"""Objects vary, so unless the examples show that there is clutter, no weight is under 0.55."""
_TOLERANCE_SIGMAS = 0.5
"""By how much the examples' mean similarity can exceed the detections' by chance."""
_MAX_STORED_EXAMPLES = 64
_BOXES_PER_CHUNK = 4096


def describe_boxes(features: Tensor, boxes: Tensor) -> Tensor:
    """Return the (N, 2, D) means of the (D, H / 8, W / 8) `features` in and around (N, 4) `boxes`."""
    centres = compute_centres(boxes)[:, None]
    radii = compute_sizes(boxes)[:, None] * boxes.new_tensor(_POOLED_FRACTIONS)[:, None] / 2
    limits = CELL_PX * boxes.new_tensor(features.shape[:0:-1] * 2)
    regions = torch.cat([centres - radii, centres + radii], 2).clamp(min=0).minimum(limits)
    rois = functional.pad(regions.flatten(0, 1).to(features), (1, 0))
    pooled = roi_align(features[None], rois, 1, 1 / CELL_PX, 4, aligned=True)
    return pooled.view(boxes.shape[0], len(_POOLED_FRACTIONS), len(features))


class Comparison(NamedTuple):
    """How one class's detections compare with its examples."""

    centre: Tensor
    """(2, D) the mean descriptor of the confident detections."""
    part_lengths: Tensor
    """(2,) the spread of their descriptors."""
    examples: Tensor
    """(M, 2 D) unit vectors."""
    mean: Tensor
    """With `deviation`, of the confident detections' similarity."""
    deviation: Tensor
    clutter_sigmas: Tensor
    """By how much more than chance the examples resemble one another than the detections resemble them, in
    units of `deviation`. 0 is no evidence of clutter."""

    def compute_weights(self, similarities: Tensor) -> Tensor:
        """Return the (N,) factors, up to 1, of the scores of detections with these (N,) `similarities`."""
        sigmas = ((similarities - self.mean) / self.deviation).clamp(min=-_MAX_PENALIZED_SIGMAS)
        return (-_LOG_WEIGHT_PER_SIGMA * (self.clutter_sigmas - sigmas).clamp(min=0)).exp()


def _normalize(descriptors: Tensor, centre: Tensor, part_lengths: Tensor) -> Tensor:
    return functional.normalize(((descriptors - centre) / part_lengths[:, None]).flatten(1))


def _compute_kernel(vectors: Tensor, examples: Tensor) -> Tensor:
    return (vectors @ examples.T / _TEMPERATURE).exp()


def compare_with_examples(
    detections: Tensor, confident_rows: Tensor, examples: Tensor, is_neighbour: Tensor
) -> tuple[Comparison, Tensor]:
    """Return the comparison of one class's `detections` with its `examples`, and their (N,) weights.

    Args:
        detections: (N, 2, D) from `describe_boxes`.
        confident_rows: The detections that standardize the similarities. A row may be repeated.
        examples: (M, 2, D).
        is_neighbour: (M, M) the pairs of examples that are not compared, as they share their surroundings.
    """
    count = len(examples)
    centre = detections[confident_rows].mean(0)
    part_lengths = (detections[confident_rows] - centre).square().sum(2).mean(0).sqrt().clamp(min=1e-6)
    vectors = _normalize(torch.cat([examples, detections]), centre, part_lengths)
    kernel = _compute_kernel(vectors, vectors[:count])
    kernel[:count][is_neighbour] = torch.nan
    expected, observed = kernel.nanmean(1).log().tensor_split([count])
    deviation, mean = torch.std_mean(observed[confident_rows])
    deviation = deviation.clamp(min=1e-6)
    clutter_sigmas = (((expected - mean) / deviation).nanmean() - _TOLERANCE_SIGMAS).clamp(min=0)
    comparison = Comparison(centre, part_lengths, vectors[:count], mean, deviation, clutter_sigmas)
    return comparison, comparison.compute_weights(observed)


class ClutterFilter(nn.Module):
    """Lowers the scores of peaks that are unlike the examples, in the classes that `set_class` gave clutter.

    Its buffers are the fields of a `Comparison` for each class, on features of `width` channels.
    """

    example_weights: Tensor
    """(classes, 64) in the mean over the examples; 0 for padding."""

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        shapes = (2, width), (2,), (_MAX_STORED_EXAMPLES, 2 * width), (), (), ()
        for name, shape in zip(Comparison._fields, shapes, strict=True):
            self.register_buffer(name, torch.empty(class_count, *shape))
        self.register_buffer("example_weights", torch.empty(class_count, _MAX_STORED_EXAMPLES))
        self.reset()

    def reset(self) -> None:
        """Leave every score as it is."""
        for name, buffer in self.named_buffers():
            buffer.fill_(name in ("part_lengths", "deviation", "example_weights"))

    def set_class(self, label: int, comparison: Comparison) -> None:
        """Store the `comparison` of the class `label`, with evenly spaced examples if it has too many."""
        examples = comparison.examples[:: -(-len(comparison.examples) // _MAX_STORED_EXAMPLES)]
        padding = _MAX_STORED_EXAMPLES - len(examples)
        comparison = comparison._replace(examples=functional.pad(examples, (0, 0, 0, padding)))
        for name, value in comparison._asdict().items():
            self.get_buffer(name)[label] = value
        self.example_weights[label] = (torch.arange(_MAX_STORED_EXAMPLES) < len(examples)) / len(examples)

    def forward(self, features: Tensor, peaks: Peaks) -> Peaks:
        """Return the `peaks` of an image with the (D, H / 8, W / 8) map `features`, rescored."""
        if can_skip_rows(peaks.boxes):
            return peaks
        weigh = partial(self._compute_weights, features.float())
        with torch.autocast(features.device.type, enabled=False):
            weights = map_chunks(weigh, peaks.boxes, peaks.labels, chunk_size=_BOXES_PER_CHUNK)
        return peaks._replace(scores=peaks.scores * weights.to(peaks.scores))

    def _compute_weights(self, features: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        descriptors = describe_boxes(features, boxes)
        labels = labels.to(descriptors.device)
        weights = torch.ones_like(descriptors[:, 0, 0])
        for label, example_weights in enumerate(self.example_weights):
            comparison = Comparison(*(self.get_buffer(name)[label] for name in Comparison._fields))
            vectors = _normalize(descriptors, comparison.centre, comparison.part_lengths)
            similarities = (_compute_kernel(vectors, comparison.examples) @ example_weights).log()
            strength = (comparison.clutter_sigmas / _TOLERANCE_SIGMAS).clamp(max=1)
            weights = torch.where(
                labels == label, comparison.compute_weights(similarities) ** strength, weights
            )
        return weights
