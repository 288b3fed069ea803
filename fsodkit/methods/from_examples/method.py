"""Self-training of a dense head, in rounds.

The backbone is frozen, so the windows' features are computed once and each round searches them in a moment.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.dense.peaks import Peaks, find_peaks
from fsodkit.detector.rpn import Losses
from fsodkit.detector.segmenter import Segmenter
from fsodkit.methods.base import FinetuneData
from fsodkit.methods.from_examples.heatmaps import DenseTargets, compute_dense_losses
from fsodkit.methods.from_examples.pseudo_labels import (
    CONFIDENT_FRACTION,
    average_rounds,
    compute_reference_scores,
    label_image,
    remove_labelled,
)
from fsodkit.methods.from_examples.samples import EmbeddedSample, SampleSource, embed_samples
from fsodkit.methods.from_examples.similarity import measure_similarity
from fsodkit.methods.from_examples.snapping import WindowMasks, segment_best_peaks
from fsodkit.methods.from_examples.thresholds import (
    THRESHOLD_FRACTION,
    calibrate_thresholds,
    compute_agreement,
)
from fsodkit.methods.outlines import ShotMasks, add_outlines
from fsodkit.progress import track
from fsodkit.runtime.device import Runtime
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import compute_oriented_boxes
from fsodkit.training.ema import create_teacher, update_ema
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.method import Batch, Method
from fsodkit.training.sample_loading import Sampler
from fsodkit.training.schedule import select_crop_size

_AREA_BUDGET_PX = 10e6
_RESAMPLED_AREA_PX = 15e6
_MIN_RESAMPLED_AREA_PX = 3 * _AREA_BUDGET_PX
_MAX_REPEATS = 20
"""Of a new window, which stands for many. The limit keeps a few detections from deciding."""
_CROP_PX = 128
_STEP_COUNT = 900
"""For one class, and samples of `_CROP_PX`."""
_MAX_CLASS_FACTOR = 3
_CONTINUED_FRACTION = 0.4
"""Of the steps and the rounds, when the head is already trained."""
_SAMPLE_REUSE = 4
"""How many times the head sees a sample, on average."""
_MAX_ROUND_PX = 30e6
"""The area of one round's samples, which bounds the memory of a long schedule."""
_UNAUGMENTED_FRACTION = 0.25
_FEATURE_DROPOUT = 0.2
_TEACHER_MOMENTUM = 0.93
_EARLIER_HEAD_WEIGHT = 0.4
"""In the average with the continued head. Corrections are few and unusual, and alone they mislead it."""
_MASKS_PER_ROUND = 50
_MIN_SEGMENTED_FRACTION = 0.35
"""Of its class's reference score, which a detection needs to be segmented."""


class FromExamples(Method[DenseDetector]):
    """Trains the head of `detector` on the shots of `data`, and on its own detections in the same scenes.

    Args:
        segmenter: Outlines the pseudo-labels of the classes that `shot_masks` shows it to suit.
        is_trained: Whether `detector` comes from an earlier run on these classes, and continues from there.
    """

    def __init__(
        self,
        detector: DenseDetector,
        runtime: Runtime,
        settings: FinetuneSettings,
        data: FinetuneData,
        segmenter: Segmenter | None,
        shot_masks: ShotMasks,
        is_trained: bool = False,
    ) -> None:
        super().__init__(detector, runtime)
        self.settings = settings
        self.data = data
        self.segmenter = segmenter
        outlines, self.box_ratios = shot_masks
        instances = Instances.concatenate([shot.image.instances for shot in data.crop_shots(0)])
        self.crop_size = select_crop_size(settings, instances, _CROP_PX)
        self.round_boundaries = plan_rounds(settings, self.crop_size, detector.class_count, is_trained)
        self.step_count = self.round_boundaries[-1]
        shots = data.crop_shots(self.crop_size * 3 // 4)
        self.shots = [replace(shot, image=add_outlines(shot.image, outlines)) for shot in shots]
        windows = data.sample_windows(_AREA_BUDGET_PX, np.random.default_rng(settings.training_seed))
        self.images = [add_outlines(image, outlines) for image in windows]

        vectors = list(map(self._extract_vectors, track(self.images, "Embedding the images")))
        if not is_trained:
            detector.projection.fit(vectors)
        self.features = [detector.projection(part)[0] for part in vectors]
        self.teacher = create_teacher(detector.head)
        self.earlier_head = create_teacher(detector.head) if is_trained else None
        self.round_index = 0
        self.peaks: list[Peaks] = []
        """The unlabelled detections in each window, as of the last round; empty before the first."""
        self.similarities: list[Tensor] = []
        """The weight of each of `peaks`, which its score includes."""
        self.first_peaks: list[Peaks] = []
        self.masks = [WindowMasks.create_empty() for _ in self.images]
        if is_trained:
            self._mine()

    def _extract_vectors(self, image: LabelledImage) -> list[Tensor]:
        with self.runtime.autocast():
            return self.detector.extract_vectors(self.runtime.stack_images([image.read()]))

    @torch.no_grad()
    def search_windows(self, images: Sequence[LabelledImage], maps: Sequence[Tensor]) -> list[Peaks]:
        """Return the teacher's detections, on the host, in each of `images`, whose features are `maps`."""
        found = (
            find_peaks(self.teacher(features[None]), 0, (image.height, image.width))
            for image, features in zip(images, maps, strict=True)
        )
        return [Peaks(*(column.cpu() for column in peaks)) for peaks in found]

    def label_images(self) -> list[LabelledImage]:
        """Return the windows with the labels that the last round's detections give."""
        if not self.peaks:
            return self.images
        references = compute_reference_scores(self.peaks, self.detector.class_count)
        threshold = self.settings.mining_threshold
        windows = zip(self.images, self.peaks, self.similarities, self.masks, strict=True)
        return [label_image(*window, references, threshold) for window in windows]

    def build_sampler(self) -> Sampler:
        settings = self.settings
        rng = np.random.default_rng([settings.training_seed, self.round_index])
        source = SampleSource(self.shots, self.label_images(), settings, self.crop_size)
        start, stop = self.round_boundaries[self.round_index : self.round_index + 2]
        total_count = min(settings.batch * (stop - start) / _SAMPLE_REUSE, _MAX_ROUND_PX / self.crop_size**2)
        count = math.ceil(total_count * (1 - _UNAUGMENTED_FRACTION))
        augmented = embed_samples(
            [source.draw_augmented(rng) for _ in range(count)], self.detector, self.runtime
        )
        unaugmented = [
            source.draw_unaugmented(self.features, self.detector.class_count, rng)
            for _ in range(math.ceil(total_count * _UNAUGMENTED_FRACTION))
        ]
        samples = [*augmented, *unaugmented]
        samples = [samples[index] for index in rng.permutation(len(samples))]
        return lambda indices, rng: [samples[index % len(samples)] for index in indices]

    def compute_losses(self, batch: Batch) -> Losses:
        samples = [sample for sample in batch.samples if isinstance(sample, EmbeddedSample)]
        features = torch.stack([sample.features for sample in samples]).movedim(-1, 1)
        columns = zip(*(sample.targets for sample in samples), strict=True)
        targets = DenseTargets(*(torch.stack(column).to(features.device) for column in columns))
        output = self.detector.head(functional.dropout2d(features, _FEATURE_DROPOUT))
        return compute_dense_losses(output, targets)

    def after_step(self, step: int) -> None:
        update_ema(self.teacher, self.detector.head, _TEACHER_MOMENTUM)

    def get_refresh_steps(self) -> set[int]:
        return set(self.round_boundaries[1:-1])

    def refresh_data(self, step: int) -> None:
        self.round_index += 1
        self._mine()

    def _mine(self) -> None:
        """Search the windows, and segment the best detections that have no mask yet."""
        peaks = list(
            map(remove_labelled, self.search_windows(self.images, self.features), self.images, strict=True)
        )
        references = compute_reference_scores(peaks, self.detector.class_count)
        self.similarities = measure_similarity(peaks, self.images, self.features, references).weights
        peaks = [
            part._replace(scores=part.scores * weights)
            for part, weights in zip(peaks, self.similarities, strict=True)
        ]
        self.peaks = list(map(average_rounds, peaks, self.peaks, strict=True)) if self.peaks else peaks
        self.first_peaks = self.first_peaks or peaks
        if self.segmenter:
            references = compute_reference_scores(self.peaks, self.detector.class_count)
            fractions = [part.scores.numpy() / references[part.labels.numpy()] for part in self.peaks]
            priorities = [part * (part > _MIN_SEGMENTED_FRACTION) for part in fractions]
            self.masks = segment_best_peaks(
                self.segmenter,
                self.images,
                self.peaks,
                priorities,
                self.masks,
                self.box_ratios,
                _MASKS_PER_ROUND,
            )

    def finalize(self, area_px: float = 0) -> Floats:
        """Give the detector the teacher's weights, and calibrate it. Return `compute_agreement`.

        Args:
            area_px: Of all the scenes, in model pixels. If it is far more than the windows', others are read.
        """
        if self.earlier_head:
            pairs = zip(self.teacher.parameters(), self.earlier_head.parameters(), strict=True)
            for weight, earlier_weight in pairs:
                weight.lerp_(earlier_weight, _EARLIER_HEAD_WEIGHT)
        self.detector.head.load_state_dict(self.teacher.state_dict())
        peaks = self.search_windows(self.images, self.features)
        # The examples count here, as there may be few other objects.
        references = compute_reference_scores(peaks, self.detector.class_count)
        self._fit_clutter_filter(peaks, references, area_px)
        peaks = list(map(self.detector.clutter_filter, self.features, peaks, strict=True))
        unlabelled = list(map(remove_labelled, peaks, self.images, strict=True))
        thresholds = calibrate_thresholds(THRESHOLD_FRACTION * references, self.images, peaks)
        self.detector.thresholds.copy_(torch.from_numpy(thresholds))
        detections = Peaks.concatenate(unlabelled)
        is_confident = (
            detections.scores >= CONFIDENT_FRACTION * torch.from_numpy(references)[detections.labels]
        )
        self.detector.size_calibration.fit(_convert_to_peaks(self.shots), detections.select(is_confident))
        return compute_agreement(self.first_peaks or unlabelled, unlabelled, thresholds)

    def _fit_clutter_filter(self, peaks: list[Peaks], references: Floats, area_px: float) -> None:
        """Fit the filter to `peaks`, and in large scenes to new windows, whose clutter the head never saw."""
        images = []
        if area_px > _MIN_RESAMPLED_AREA_PX:
            rng = np.random.default_rng([self.settings.training_seed, len(self.round_boundaries)])
            windows = self.data.sample_windows(_RESAMPLED_AREA_PX, rng)
            images = [image for image in windows if not len(image.instances)]
        features = [
            self.detector.projection(self._extract_vectors(image))[0]
            for image in track(images, "Checking other parts for clutter")
        ]
        repeats = [1] * len(peaks) + [min(round(area_px / _RESAMPLED_AREA_PX), _MAX_REPEATS)] * len(images)
        peaks = [
            *map(remove_labelled, peaks, self.images, strict=True),
            *self.search_windows(images, features),
        ]
        similarity = measure_similarity(
            peaks, self.images + images, self.features + features, references, repeats
        )
        self.detector.clutter_filter.reset()
        for label, comparison in similarity.comparisons.items():
            self.detector.clutter_filter.set_class(label, comparison)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "round_index": self.round_index,
            "peaks": list(map(list, self.peaks)),
            "similarities": self.similarities,
            "first_peaks": list(map(list, self.first_peaks)),
            "masks": [list(map(torch.tensor, masks)) for masks in self.masks],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.round_index = state["round_index"]
        self.peaks = list(map(Peaks._make, state["peaks"]))
        self.similarities = state["similarities"]
        self.first_peaks = list(map(Peaks._make, state["first_peaks"]))
        self.masks = [WindowMasks(*(column.numpy() for column in columns)) for columns in state["masks"]]


def _convert_to_peaks(shots: list[Shot]) -> Peaks:
    instances = Instances.concatenate([shot.image.instances[[shot.row]] for shot in shots])
    columns = instances.boxes, compute_oriented_boxes(instances), instances.scores, instances.labels
    return Peaks(*map(torch.from_numpy, columns))


def plan_rounds(settings: FinetuneSettings, crop_size: int, class_count: int, is_trained: bool) -> list[int]:
    """Return the first step of each round, and then the step count. A new head's first round is doubled."""
    fraction = _CONTINUED_FRACTION if is_trained else 1
    factor = fraction * min(math.sqrt(class_count), _MAX_CLASS_FACTOR) * min(1, _CROP_PX / crop_size)
    step_count = settings.steps or math.ceil(_STEP_COUNT * factor)
    first_length = 1 if is_trained else 2
    total_length = first_length + math.ceil(fraction * settings.mining_rounds)
    return sorted(
        {0, *(step_count * index // total_length for index in range(first_length, total_length + 1))}
    )
