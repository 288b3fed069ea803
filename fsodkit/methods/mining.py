"""An addition to ST-FSOD: mining pseudo-labels for the novel objects that nobody labelled.

ST-FSOD's teachers see only the samples that training happens to draw, all of which hold a label. Most
unlabelled novel objects are in other images.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fsodkit.detector.matcher import match_boxes
from fsodkit.detector.model import Detector
from fsodkit.detector.rescoring import DiscriminantRescorer
from fsodkit.methods.pseudo_labels import (
    compute_best_iou,
    compute_top_scores,
    create_pseudo_labels,
    suppress_duplicates,
)
from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.prediction import Prediction, Runner
from fsodkit.structures.sample import Pixels
from fsodkit.training.images import LabelledImage
from fsodkit.training.window_selection import interleave

MIN_CANDIDATE_SCORE = 0.3
"""A detection that scores this much but is not accepted is ignored, instead of being background."""
_MIN_REFERENCE_SCORE = 0.8
"""A class whose best scores are lower may be absent, so its threshold falls no further."""
_MAX_IOU = 0.25
"""With a candidate or a label. At the usual 0.5, false positives that straddle packed objects stay."""
_ROUND_AREA_PX = 80e6
"""The area that a round searches on a CPU with bf16."""
_HOST = torch.device("cpu")


def select_images(
    images: Sequence[LabelledImage],
    searched: Collection[int],
    base_class_count: int,
    work_budget: float,
    rng: Generator,
) -> list[int]:
    """Return the indices of the `images` for one round, within `work_budget`.

    Objects occur in groups, so images with a shot or a pseudo-label alternate with the others. Of those,
    the ones not yet `searched` come first.
    """
    has_object = [_has_novel_label(image.instances, base_class_count) for image in images]
    shuffled = rng.permutation(len(images)).tolist()
    others = sorted((index for index in shuffled if not has_object[index]), key=searched.__contains__)
    order = list(interleave((index for index in shuffled if has_object[index]), others))
    cumulative_area = np.cumsum([images[index].width * images[index].height for index in order])
    return order[: 1 + int(cumulative_area.searchsorted(_ROUND_AREA_PX * work_budget))]


def _has_novel_label(instances: Instances, base_class_count: int) -> bool:
    return bool((~instances.ignore & (instances.labels >= base_class_count)).any())


def select_novel_objects(prediction: Prediction, base_class_count: int) -> Instances[Tensor]:
    """Return the novel detections over `MIN_CANDIDATE_SCORE` that survive class-agnostic NMS, on the host."""
    detections = prediction.detections[prediction.detections.scores > MIN_CANDIDATE_SCORE].to(_HOST)
    detections = detections[suppress_duplicates(detections, _MAX_IOU)]
    return detections[detections.labels >= base_class_count]


def _remove_labelled(detections: Instances[Tensor], image: LabelledImage) -> Instances[Tensor]:
    return detections[compute_best_iou(detections, image.instances.to(_HOST)) < _MAX_IOU]


def filter_candidates(candidates: Instances, image: LabelledImage) -> Instances:
    """Return `candidates` without those that duplicate a better one or a label of `image`."""
    tensors = candidates.to(_HOST)
    return _remove_labelled(tensors[suppress_duplicates(tensors, _MAX_IOU)], image).to_numpy()


def mine_images(
    images: Iterable[LabelledImage], runner: Runner, detector: Detector, overhead: bool
) -> Iterator[Instances]:
    """Yield the candidate pseudo-labels of each of `images`: novel detections that match none of its labels.

    Args:
        runner: Runs `detector`. Unless that has a `DiscriminantRescorer`, a detection must also be made in
            the flipped image.
    """
    for batch in batched(images, runner.batch_size, strict=False):
        arrays = [image.read() for image in batch]
        for image, pixels, prediction in zip(batch, arrays, runner(arrays), strict=True):
            detections = select_novel_objects(prediction, detector.base_class_count)
            detections = _remove_labelled(detections, image)
            if len(detections) and not detector.get_rescorer(DiscriminantRescorer):
                detections = _confirm_by_flipping(
                    detections, pixels, runner, detector.base_class_count, overhead
                )
            yield detections.to_numpy()


def _confirm_by_flipping(
    detections: Instances[Tensor], pixels: Pixels, runner: Runner, base_class_count: int, overhead: bool
) -> Instances[Tensor]:
    """Average each box with its match in the flipped image. Its score is their geometric mean, or 0."""
    if overhead:
        flipped = select_novel_objects(runner([pixels.transpose(1, 0, 2)])[0], base_class_count)
        flipped_boxes = flipped.boxes[:, [1, 0, 3, 2]]
    else:
        flipped = select_novel_objects(runner([pixels[:, ::-1]])[0], base_class_count)
        flipped_boxes = flipped.boxes.clone()
        flipped_boxes[:, [0, 2]] = pixels.shape[1] - flipped.boxes[:, [2, 0]]
    iou, matches = match_boxes(detections.boxes, flipped_boxes)
    rows = (iou > 0.6).nonzero()[:, 0]
    rows = rows[flipped.labels[matches[rows]] == detections.labels[rows]]
    scores = torch.zeros_like(detections.scores)
    scores[rows] = (detections.scores[rows] * flipped.scores[matches[rows]]).sqrt()
    boxes = detections.boxes.index_put((rows,), (detections.boxes[rows] + flipped_boxes[matches[rows]]) / 2)
    return replace(detections, boxes=boxes, scores=scores)


def compute_thresholds(mined: Iterable[Instances], class_count: int, fraction: float) -> Floats:
    """Return the (classes,) lowest scores of pseudo-labels: `fraction` of each class's best in `mined`."""
    candidates = Instances.concatenate([Instances.from_boxes(), *mined])
    top_scores = compute_top_scores(candidates.scores, candidates.labels, class_count)
    return fraction * top_scores.clip(_MIN_REFERENCE_SCORE)


def add_pseudo_labels(image: LabelledImage, candidates: Instances, thresholds: Floats) -> LabelledImage:
    """Return `image` with `candidates` as labels or, under the (classes,) `thresholds`, as ignore regions.

    The rest of it is background. Nothing else teaches that a box between two packed objects is wrong.
    """
    pseudo_labels = create_pseudo_labels(candidates, ignore=candidates.scores < thresholds[candidates.labels])
    return replace(
        image, instances=Instances.concatenate([image.instances, pseudo_labels]), partially_labelled=False
    )


def encode_candidates(candidates: Instances) -> dict[str, Any]:
    """Return mined `candidates` as tensors, which a checkpoint can hold."""
    # Copies, because unpickled empty arrays share one address, and torch refuses to save that as two dtypes.
    columns = ("boxes", "scores", "labels", "shape_sources")
    state: dict[str, Any] = {name: torch.tensor(getattr(candidates, name)) for name in columns}
    if candidates.polygons:
        state["polygons"] = [torch.tensor(array) for array in astuple(candidates.polygons)]
    return state


def decode_candidates(polygons: Sequence[Tensor] = (), **columns: Any) -> Instances:
    """Return the candidates from the output of `encode_candidates`."""
    arrays = [tensor.numpy() for tensor in polygons]
    return Instances.from_boxes(polygons=Polygons(*arrays) if arrays else None, **columns)
