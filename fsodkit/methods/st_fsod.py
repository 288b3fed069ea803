"""ST-FSOD (Zhang et al., 2024, section III): fine-tuning that expects unlabelled novel objects.

It adds a self-training RPN (ST-RPN) and a self-training box head (ST-BBH), each with an EMA teacher.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fsodkit.detector.boxes import ImageSize
from fsodkit.detector.matcher import match_boxes
from fsodkit.detector.model import Detector
from fsodkit.detector.roi_heads import RoIs, get_candidate_classes
from fsodkit.detector.rpn import Losses, RPNOutput, select_proposals
from fsodkit.methods.base import FinetuneData, FinetuneMethod
from fsodkit.methods.supervised import compute_box_head_losses, run_first_stage
from fsodkit.runtime.device import Runtime
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.training.ema import create_teacher, update_ema
from fsodkit.training.method import Batch


def find_ignored_proposals(student_boxes: Tensor, teacher_boxes: Tensor, iou_threshold: float) -> Tensor:
    """Eq. 4: return an (A,) mask, true where w = 0, of student boxes that overlap a confident teacher box."""
    return match_boxes(student_boxes, teacher_boxes)[0] > iou_threshold


def assign_pseudo_labels(candidates: Tensor, rois: RoIs, teacher: Tensor, threshold: float) -> Tensor:
    """Eq. 5: give an `unmatched` RoI the teacher's class where the teacher is confident of an object.

    Args:
        candidates: An (R, 1 + classes) mask of the classes that count as right. The changed mask is returned.
        teacher: The teacher's (R, 1 + classes) probabilities.
    """
    confidence, class_indices = teacher.max(1)
    relabelled = rois.unmatched & (confidence > threshold) & (class_indices > 0)
    return torch.where(
        relabelled[:, None], functional.one_hot(class_indices, candidates.shape[1]).bool(), candidates
    )


def assign_novel_pseudo_labels(
    candidates: Tensor, rois: RoIs, teacher: Tensor, threshold: float, base_class_count: int
) -> Tensor:
    """Apply Eq. 5 to novel classes alone. A RoI whose top class is novel but under `threshold` has
    no loss."""
    predicts_novel = rois.unmatched & (teacher.argmax(1) > base_class_count)
    assigned = assign_pseudo_labels(torch.ones_like(candidates), rois, teacher, threshold)
    return torch.where(predicts_novel[:, None], assigned, candidates)


class StFsod(FinetuneMethod):
    """Fine-tuning with the teachers that `st_rpn` and `st_bbh` switch on."""

    def __init__(
        self, detector: Detector, runtime: Runtime, settings: FinetuneSettings, data: FinetuneData
    ) -> None:
        super().__init__(detector, runtime, settings, data)
        self.teacher_rpn = create_teacher(detector.branch.get_novel_rpn()) if settings.st_rpn else None
        self.teacher_box_head = create_teacher(detector.branch.box_head) if settings.st_bbh else None
        teachers_mine = (
            settings.mining_rounds and settings.st_rpn and settings.st_bbh and detector.base_branch
        )
        self.teacher_neck = create_teacher(detector.branch.neck) if teachers_mine else None

    def build_miner(self) -> Detector:
        """Return the teachers as one detector, if the backbone is frozen.

        The student's scores and boxes vary so much between steps that a round could accept all or nothing.
        """
        miner = super().build_miner()
        if self.teacher_neck and self.teacher_rpn and self.teacher_box_head:
            miner.branch.neck = self.teacher_neck
            miner.branch.rpn = self.teacher_rpn
            miner.branch.box_head = self.teacher_box_head
        return miner

    def run_st_rpn(
        self, levels: list[Tensor], image_sizes: list[ImageSize]
    ) -> tuple[RPNOutput, list[Tensor]] | tuple[None, None]:
        """ST-RPN (section III-C): return the student's output, and each image's mask of ignored anchors."""
        if self.teacher_rpn is None:
            return None, None
        settings = self.settings
        branch = self.detector.branch
        student = branch.get_novel_rpn()([functional.dropout(level, settings.dropout) for level in levels])
        with torch.no_grad():
            teacher = self.teacher_rpn(levels)
        confident = select_proposals(
            teacher, image_sizes, branch.settings.train_proposals, settings.rpn_threshold
        )
        counts = confident.image_indices.bincount(minlength=len(image_sizes)).tolist()
        return student, [
            find_ignored_proposals(student.decode(index), boxes, settings.ignore_iou)
            for index, boxes in enumerate(confident.boxes.split(counts))
        ]

    def run_st_bbh(self, pooled: Tensor, rois: RoIs) -> tuple[Tensor, Tensor]:
        """ST-BBH (section III-D): return the student's input, and the RoIs' classes with the teacher's."""
        settings = self.settings
        base_class_count = self.detector.base_class_count
        candidates = get_candidate_classes(rois, self.detector.class_count, base_class_count)
        if self.teacher_box_head is None:
            return pooled, candidates
        with torch.no_grad():
            teacher = self.teacher_box_head.classify(self.teacher_box_head.embed(pooled)).softmax(1)
        if settings.pseudo_rule == "paper":
            candidates = assign_pseudo_labels(candidates, rois, teacher, settings.box_threshold)
        else:
            candidates = assign_novel_pseudo_labels(
                candidates, rois, teacher, settings.box_threshold, base_class_count
            )
        return functional.dropout(pooled, settings.dropout), candidates

    def compute_losses(self, batch: Batch) -> Losses:
        detector = self.detector
        features = detector.compute_features(batch.images)
        student, ignored_anchors = self.run_st_rpn(features.for_rpn, batch.image_sizes)
        losses, rois, pooled = run_first_stage(detector, batch, features, student, ignored_anchors)
        pooled, candidates = self.run_st_bbh(pooled, rois)
        embeddings = detector.branch.box_head.embed(pooled)
        return losses | compute_box_head_losses(
            detector, embeddings, rois, candidates, self.settings.classifier_dropout
        )

    def after_step(self, step: int) -> None:
        """Eq. 6. Until the momentum is reached the teachers are a plain mean,
        which forgets their random start."""
        momentum = 1 - 10 / max(self.step_count, 10) if self.settings.ema is None else self.settings.ema
        momentum = min(momentum, 1 - 1 / (step + 1))
        if self.teacher_neck is not None:
            update_ema(self.teacher_neck, self.detector.branch.neck, momentum)
        if self.teacher_rpn is not None:
            update_ema(self.teacher_rpn, self.detector.branch.get_novel_rpn(), momentum)
        if self.teacher_box_head is not None:
            update_ema(self.teacher_box_head, self.detector.branch.box_head, momentum)
