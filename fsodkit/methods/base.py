"""`FinetuneMethod`: the interface of `finetune --method NAME`, and plain two-stage fine-tuning.

With their settings it is TFA and DeFRCN. ST-FSOD and plug-in methods subclass it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, get_args

import numpy as np
from numpy.random import Generator

from fsodkit.detector.backbone import Weights
from fsodkit.detector.calibration import PrototypeCalibration
from fsodkit.detector.model import Detector, build_detector
from fsodkit.detector.quantization import quantize_for_runtime
from fsodkit.detector.rescoring import DiscriminantRescorer
from fsodkit.detector.rpn import Losses
from fsodkit.detector.runner import build_runner, copy_modules
from fsodkit.methods import mining
from fsodkit.methods.balanced_sampling import FinetuneSampler
from fsodkit.methods.defrcn import decouple_gradients, fit_prototypes
from fsodkit.methods.mask_refinement import MaskRefiner
from fsodkit.methods.partial_labels import mark_partial_images
from fsodkit.methods.rescorer_fitting import fit_rescorer
from fsodkit.methods.size_variation import adapt_to_size_ratio, measure_size_ratio
from fsodkit.methods.supervised import compute_box_head_losses, run_first_stage
from fsodkit.methods.tfa import inherit_weights
from fsodkit.progress import track
from fsodkit.runtime import distributed
from fsodkit.runtime.device import Runtime
from fsodkit.settings.detector import SAMPLED_PROPOSAL_COUNT, DetectorSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.predict import DEFAULT_WINDOW_PX
from fsodkit.settings.training import Part
from fsodkit.structures.instances import Instances
from fsodkit.training.crop_groups import CropGroups, list_crop_sizes
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.method import Batch, Method
from fsodkit.training.sample_loading import Sampler
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.schedule import (
    MIN_CROP_PX,
    REFERENCE_CROP_PX,
    compute_required_crop_sizes,
    compute_step_count,
    select_crop_size,
)

_SAMPLE_BUDGET = 1_600
"""For up to `_BUDGET_SHOT_COUNT` novel shots in all. It grows with the root of their number."""
_BUDGET_SHOT_COUNT = 30
_MAX_SAMPLE_BUDGET = 6_400
_FROZEN_BACKBONE_FACTOR = 1.3
"""Times as many samples when the base model is kept, and only a branch learns."""
_MIN_CROP_WITHOUT_BASE_PX = 192


class FinetuneData(Protocol):
    """The training set as a method may see it: no novel label is in it but those of the shots."""

    def crop_shots(self, margin_px: int) -> list[Shot]:
        """Return the shots of every class, each with `margin_px` model pixels of its surroundings."""

    def load_windows(self) -> list[LabelledImage]:
        """Return every training image, in windows whose pixels are decoded on demand."""

    def sample_windows(self, budget_px: float, rng: Generator) -> list[LabelledImage]:
        """Return small windows with about `budget_px` pixels in all, with the user's rejects as negatives."""


class FinetuneMethod(Method):
    """Fine-tunes `detector`, which `build_detector` made, on `data`.

    A subclass overrides any of `build_detector`, `build_sampler`, `compute_losses`, `after_step` and
    `finalize`, and names its settings in `settings_class`.
    """

    settings_class: ClassVar[type[FinetuneSettings]] = FinetuneSettings

    def __init__(
        self, detector: Detector, runtime: Runtime, settings: FinetuneSettings, data: FinetuneData
    ) -> None:
        super().__init__(detector, runtime)
        self.settings = settings
        self.small_crop_size, self.crop_size = self._select_crop_sizes(data.crop_shots(0))
        self.shots = self._crop_shots(data)
        rng = np.random.default_rng(settings.training_seed)
        self.images = self.load_images(data, rng)
        size_ratio = measure_size_ratio(self.images, detector.base_class_count)
        self.settings = adapt_to_size_ratio(settings, size_ratio)
        self.step_count = self.compute_step_count()
        self.mined: dict[int, Instances] = {}
        """The candidate pseudo-labels of each image that has been searched, by its index."""
        novel_shots = [shot for shot in self.shots if shot.label in detector.novel_classes]
        self.refiner = MaskRefiner(settings.segmenter, novel_shots, runtime)
        if calibration := detector.get_rescorer(PrototypeCalibration):
            fit_prototypes(calibration, novel_shots, runtime)
        if rescorer := detector.get_rescorer(DiscriminantRescorer):
            fit_rescorer(rescorer, self.shots, self.images, runtime, settings.is_overhead, rng)
        if settings.partial_labels:
            count = detector.base_class_count
            self.images = mark_partial_images(self.images, count)
            self.shots = [
                replace(shot, image=shot.image.mark_partially_labelled(count)) for shot in self.shots
            ]

    @classmethod
    def build_detector(
        cls,
        settings: FinetuneSettings,
        source: Detector | None,
        base_class_count: int,
        novel_class_count: int,
        pretrained: Weights,
    ) -> Detector:
        """Return the detector to fine-tune, with all but its trainable parts frozen.

        Args:
            source: The model whose weights it inherits; None to start from the pretrained backbone.
            pretrained: The backbone's ImageNet weights.
        """
        architecture = source.branch.settings if source else settings.detector or DetectorSettings()
        kept_branch = source.branch if source and settings.keep_base and base_class_count else None
        changes: dict[str, Any] = {
            "novel_proposer": settings.st_rpn and base_class_count > 0 and not kept_branch,
            "calibration": settings.calibration,
            "odds_factor": 1,
            "similarity_weight": settings.similarity_weight,
            "classifier": settings.classifier or architecture.classifier,
            "objectness": settings.objectness or architecture.objectness,
        }
        is_dense = architecture.proposer == "points" and architecture.objectness == "dense"
        if is_dense and settings.objectness == "sampled":
            changes["proposals"] = min(architecture.proposals, SAMPLED_PROPOSAL_COUNT)
        architecture = architecture.model_copy(update=changes)
        if settings.decouple is not None:
            architecture = decouple_gradients(architecture, settings.decouple)
        detector = build_detector(
            architecture,
            base_class_count,
            novel_class_count,
            channel_count=source.backbone.channel_count if source else 3,
            base_branch=kept_branch.settings if kept_branch else None,
            discriminant=settings.second_opinion,
            backbone_weights=False if source else pretrained,
            rescorer_weights=pretrained,
        )
        if source:
            detector.backbone.load_state_dict(source.backbone.state_dict())
            inherit_weights(detector.branch, source.branch, base_class_count)
        if kept_branch and detector.base_branch:
            detector.base_branch.load_state_dict(kept_branch.state_dict())
        detector.set_trainable(settings.trains if source and base_class_count else get_args(Part))
        return detector

    def load_images(self, data: FinetuneData, rng: Generator) -> list[LabelledImage]:
        """Return the images that are sampled and mined beside the shots; none if no setting uses them."""
        settings = self.settings
        is_used = (
            settings.balanced_sampling
            or settings.collage
            or settings.mining_rounds
            or settings.second_opinion
        )
        return data.load_windows() if is_used else []

    def compute_step_count(self) -> int:
        """Return the schedule's length, which grows with the novel classes and the root of K."""
        detector = self.detector
        novel_shot_count = sum(shot.label in detector.novel_classes for shot in self.shots)
        sample_count = 1000 + 100 * math.sqrt(len(detector.novel_classes) * novel_shot_count)
        budget = _SAMPLE_BUDGET * math.sqrt(max(novel_shot_count / _BUDGET_SHOT_COUNT, 1))
        trained = BalancedSampler.from_shots([s for s in self.shots if s.label in detector.branch.classes])
        crop_size = CropGroups([trained], list_crop_sizes(self.small_crop_size, self.crop_size)).mean_size
        factor = _FROZEN_BACKBONE_FACTOR if self.settings.keep_base else 1
        return compute_step_count(
            self.settings,
            self.runtime,
            crop_size,
            factor * sample_count,
            factor * min(budget, _MAX_SAMPLE_BUDGET),
        )

    def label_images(self) -> list[LabelledImage]:
        """Return `images` with the pseudo-labels that have been mined."""
        thresholds = mining.compute_thresholds(
            self.mined.values(), self.detector.class_count, self.settings.mining_threshold
        )
        return [
            mining.add_pseudo_labels(image, self.mined[index], thresholds) if index in self.mined else image
            for index, image in enumerate(self.images)
        ]

    def build_sampler(self) -> Sampler:
        images = self.label_images()
        searched = [images[index] for index in sorted(self.mined)]
        crop_sizes = list_crop_sizes(self.small_crop_size, self.crop_size)
        return FinetuneSampler(self.detector, self.settings, crop_sizes, self.shots, images, searched)

    def compute_losses(self, batch: Batch) -> Losses:
        losses, rois, pooled = run_first_stage(self.detector, batch)
        embeddings = self.detector.branch.box_head.embed(pooled)
        dropout = self.settings.classifier_dropout
        return losses | compute_box_head_losses(self.detector, embeddings, rois, dropout=dropout)

    def get_refresh_steps(self) -> set[int]:
        round_count = self.settings.mining_rounds
        return {self.step_count * (index + 1) // (round_count + 1) for index in range(round_count)} - {0}

    def build_miner(self) -> Detector:
        """Return the detector that mines pseudo-labels. It shares the weights of `detector`.

        Where base objects are labelled it has no base branch, which takes some novel objects for its classes.
        """
        miner = copy_modules(self.detector)
        if any((image.instances.labels < miner.base_class_count).any() for image in self.images):
            del miner.branches[:-1]
        return miner

    def refresh_data(self, step: int) -> None:
        """Mine pseudo-labels with `build_miner`, and refine them with the masks of the `segmenter`."""
        detector = self.build_miner()
        predictor = quantize_for_runtime(detector, self.runtime, self.settings.precision)
        runner = build_runner(predictor, self.runtime, DEFAULT_WINDOW_PX)
        rng = np.random.default_rng([step, self.settings.training_seed])
        indices = distributed.get_shard(
            mining.select_images(
                self.label_images(), self.mined, detector.base_class_count, self.runtime.work_budget, rng
            )
        )
        images = (self.images[index] for index in track(indices, "Mining pseudo-labels"))
        candidates = mining.mine_images(images, runner, detector, self.settings.is_overhead)
        shards = distributed.all_gather(dict(zip(indices, candidates, strict=True)))
        mined = dict(sorted(item for shard in shards for item in shard.items()))
        refined = self.refiner.refine([self.images[index] for index in mined], list(mined.values()))
        self.mined |= zip(mined, refined, strict=True)

    def finalize(self) -> dict[str, Any]:
        """Run after the last step. Return any changes to the model card, such as its `min_score`."""
        return {}

    def get_extra_state(self) -> dict[int, dict[str, Any]]:
        return {index: mining.encode_candidates(candidates) for index, candidates in self.mined.items()}

    def set_extra_state(self, state: dict[int, dict[str, Any]]) -> None:
        self.mined = {index: mining.decode_candidates(**columns) for index, columns in state.items()}

    def _select_crop_sizes(self, shots: Sequence[Shot]) -> tuple[int, int]:
        """Return the small and the large side of a sample, in pixels."""
        detector = self.detector
        min_size = REFERENCE_CROP_PX if detector.base_class_count else _MIN_CROP_WITHOUT_BASE_PX
        if detector.base_branch:
            min_size = MIN_CROP_PX
        instances = Instances.concatenate([shot.image.instances for shot in shots])
        trained = instances[instances.labels >= detector.branch.classes.start]
        return self.settings.crop or min_size, select_crop_size(self.settings, trained, min_size)

    def _crop_shots(self, data: FinetuneData) -> list[Shot]:
        """Return each shot with the surroundings that its size of sample shows."""
        shots = data.crop_shots(self.crop_size * 3 // 4)
        if self.small_crop_size == self.crop_size:
            return shots
        return [
            large if compute_required_crop_sizes(large.box) > self.small_crop_size else small
            for small, large in zip(data.crop_shots(self.small_crop_size * 3 // 4), shots, strict=True)
        ]
