from copy import deepcopy
from functools import partial

import pytest
import torch

from fsodkit.detector.roi_heads import RoIs, get_candidate_classes, sample_rois
from fsodkit.methods import mining
from fsodkit.methods.registry import get_method_class
from fsodkit.methods.st_fsod import (
    StFsod,
    assign_novel_pseudo_labels,
    assign_pseudo_labels,
    find_ignored_proposals,
)
from fsodkit.methods.supervised import run_first_stage
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.training.loop import Trainer
from fsodkit.training.method import Batch
from tests.tiny_model import (
    CPU,
    StubData,
    build_tiny_detector,
    create_sample,
    create_shots,
    create_targets,
    draw_batch,
    draw_squares,
)


def create_method(source=None, images=None, **settings):
    defaults = {"shots": 1, "additions": False, "batch": 2, "dropout": 0, "steps": 2, "crop": 96}
    settings = FinetuneSettings(**defaults | settings)
    method_class = get_method_class(settings)
    detector = method_class.build_detector(settings, source or build_tiny_detector(novel=0), 1, 1, False)
    images = images or [draw_squares((8, 8, 0), (56, 56, 1), labelled=[0])]
    return method_class(detector, CPU, settings, StubData(create_shots(), images))


def compute_losses(method):
    torch.manual_seed(0)
    return {name: loss.item() for name, loss in method(draw_batch(method, 2)).items()}


def create_rois(class_indices, maybe_novel):
    unmatched = torch.tensor(class_indices) == 0
    return RoIs(None, None, torch.tensor(class_indices), None, None, unmatched, unmatched & maybe_novel, None)


def test_equation_4_ignores_proposals_above_the_overlap_with_a_teachers():
    student = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 6], [50, 50, 60, 60]])  # IoU 0.8, 0.6 and 0
    assert find_ignored_proposals(student, torch.tensor([[0.0, 0, 10, 10]]), 0.7).tolist() == [
        True,
        False,
        False,
    ]


def test_equation_5_and_its_variant():
    #                        background, base, novel    label
    teacher = torch.tensor([[0.05, 0.05, 0.90],       # base: the label stands
                            [0.05, 0.05, 0.90],       # none: confidently novel
                            [0.20, 0.10, 0.70],       # none: leans to novel
                            [0.05, 0.90, 0.05],       # none: confidently base
                            [0.90, 0.05, 0.05]])  # none: background  # fmt: skip
    rois = create_rois([1, 0, 0, 0, 0], maybe_novel=False)
    candidates = get_candidate_classes(rois, 2, 1)
    paper = assign_pseudo_labels(candidates, rois, teacher, 0.8)
    assert paper.int().tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0], [1, 0, 0]]
    novel = assign_novel_pseudo_labels(candidates, rois, teacher, 0.8, base_class_count=1)
    assert novel.int().tolist() == [[0, 1, 0], [0, 0, 1], [1, 1, 1], [1, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "rule", [assign_pseudo_labels, partial(assign_novel_pseudo_labels, base_class_count=1)]
)
def test_equation_5_relabels_only_rois_under_an_iou_of_a_fifth(rule):
    expected = {
        (0, 0, 100, 100): 1,  # the label itself
        (0, 0, 100, 45): 0,
        (0, 0, 100, 21): 0,
        (0, 0, 100, 19): 2,
        (0, 0, 250, 250): 0,  # IoU 0.16, but a loose box around the label
        (200, 200, 300, 300): 2,
    }
    rois = sample_rois([torch.tensor(list(expected)[1:]).float()], create_targets([[0, 0, 100, 100]]), 8)
    teacher = torch.tensor([0.05, 0.05, 0.9]).expand(6, 3)
    class_indices = rule(get_candidate_classes(rois, 2, 1), rois, teacher, 0.8).nonzero()[:, 1]
    assert dict(zip(map(tuple, rois.boxes.tolist()), class_indices.tolist(), strict=True)) == expected


def test_a_teacher_confident_of_background_does_not_overrule_partial_labels():
    rois = create_rois([0], maybe_novel=True)
    candidates = assign_pseudo_labels(
        get_candidate_classes(rois, 2, 1), rois, torch.tensor([[0.9, 0.05, 0.05]]), 0.8
    )
    assert candidates.int().tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(("label", "expected"), [(0, (True, False)), (1, (False, True))])
def test_equations_2_and_3_give_each_rpn_its_own_classes(label, expected):
    batch = Batch([create_sample([[8, 8, 40, 40]], [label])], None, CPU, 1)
    losses = run_first_stage(build_tiny_detector(novel_proposer=True), batch).losses
    assert (losses["proposal_box"] > 0, losses["novel_proposal_box"] > 0) == expected


def test_the_teacher_rpn_acts_on_the_novel_branch_alone():
    method = create_method()
    method.detector.branch.novel_rpn.objectness.bias.data.fill_(2)
    unconfident = compute_losses(method)
    method.teacher_rpn.objectness.bias.data.fill_(2)
    confident = compute_losses(method)
    assert confident["novel_proposal_score"] < 0.8 * unconfident["novel_proposal_score"]
    assert confident["proposal_score"] == unconfident["proposal_score"]


def test_the_teacher_box_head_and_not_the_student_labels_the_background():
    method = create_method()
    method.teacher_box_head.classify = lambda features: torch.tensor([0.0, 0, 9]).expand(len(features), 3)
    method.detector.branch.box_head.classify = lambda features, _: torch.tensor([0.0, 0, 9]).expand(
        len(features), 3
    )
    agreeing = compute_losses(method)["class"]
    method.teacher_box_head.classify = lambda features: torch.tensor([9.0, 0, 0]).expand(len(features), 3)
    assert agreeing < 3 < 7 < compute_losses(method)["class"]


def test_equation_6_moves_both_teachers():
    method = create_method(ema=0.75)
    pairs = [
        (method.teacher_rpn, method.detector.branch.novel_rpn),
        (method.teacher_box_head, method.detector.branch.box_head),
    ]
    for teacher, student in pairs:
        teacher.regressor.bias.fill_(1)
        student.regressor.bias.data.fill_(5)
    method.after_step(100)
    assert [teacher.regressor.bias[0].item() for teacher, _ in pairs] == [2, 2]


def test_balanced_sampling_alternates_shots_and_base_data():
    samples = draw_batch(create_method(focus=1), 4).samples
    assert [sample.instances.labels.tolist() for sample in samples] == [[1], [0], [1], [0]]


def test_adding_novel_classes_keeps_every_base_logit():
    source = build_tiny_detector(novel=0, classifier="linear", class_boxes=True)
    settings = FinetuneSettings(shots=1, classifier=None, keep_base=False)
    old = source.branch
    new = StFsod.build_detector(settings, source, 1, 2, False).branch
    features = torch.randn(3, 64)
    assert torch.allclose(new.box_head.classify(features)[:, :2], old.box_head.classify(features), atol=1e-6)
    assert torch.equal(new.box_head.regressor.weight[:8], old.box_head.regressor.weight)
    assert torch.equal(new.novel_rpn.regressor.weight, old.rpn.regressor.weight)
    assert not torch.equal(new.novel_rpn.objectness.weight, old.rpn.objectness.weight)


@pytest.mark.parametrize(
    ("name", "other_parts"),
    [
        ("tfa", set()),
        ("defrcn", {"box_head.embed", "rpn", "rpn_input", "box_input", "neck", "backbone"}),
        ("st-fsod", {"box_head.embed", "rpn", "novel_rpn", "neck"}),
    ],
)
def test_each_method_trains_only_its_parts(name, other_parts, tmp_path):
    method = create_method(method=name)
    initial = deepcopy(method.detector.state_dict())
    Trainer(method, method.settings, 0).train(tmp_path)
    changed = [
        key for key, value in method.detector.state_dict().items() if not torch.equal(value, initial[key])
    ]
    paths = [key.removeprefix("branches.0.").split(".") for key in changed]
    parts = {".".join(path[: 1 + (path[0] == "box_head")]) for path in paths}
    assert parts == {"box_head.classifier", "box_head.regressor", *other_parts}


def test_the_seed_chooses_the_images_that_are_mined(monkeypatch):
    monkeypatch.setattr(mining, "_ROUND_AREA_PX", 5 * 96**2)

    def list_mined_images(**seeds):
        method = create_method(images=[draw_squares((8, 8, 0))] * 30, **seeds)
        method.refresh_data(1)
        return sorted(method.mined)

    assert list_mined_images(seed=0) != list_mined_images(seed=1) == list_mined_images(seed=0, train_seed=1)


@pytest.mark.parametrize("name", ["light", "r50-fpn", "r101-c4"])
def test_a_kept_base_model_detects_exactly_what_it_did(name, tmp_path):
    source = build_tiny_detector(novel=0, name=name, rois=8, train_proposals=8, proposals=8)
    source.branch.rpn.objectness.bias.data.fill_(0)
    images = CPU.stack_images([draw_squares((8, 8, 0), (56, 56, 1)).read()])
    expected, _ = source(images, [(96, 96)])
    method = create_method(source, additions=True, second_opinion=False)
    Trainer(method, method.settings, 0).train(tmp_path)
    branch = method.detector.branch
    branch.rpn.objectness.bias.data.fill_(0)
    branch.box_head.classifier.weight.data.zero_()  # every class is as likely
    actual, _ = method.detector(images, [(96, 96)])
    assert set(actual.labels.tolist()) == {0, 1}
    assert torch.equal(actual.boxes[actual.labels == 0], expected.boxes)
    assert torch.equal(actual.scores[actual.labels == 0], expected.scores)
    assert not torch.equal(branch.rpn.objectness.weight, source.branch.rpn.objectness.weight)


def test_defaults_suit_the_whole_detector_where_no_base_model_can_be_kept():
    settings = FinetuneSettings(shots=1, collage=0.1)
    assert settings.adapt_to_inputs(has_base_model=True, has_base_classes=True) == settings
    bare = settings.adapt_to_inputs(has_base_model=False, has_base_classes=True)
    assert (bare.keep_base, bare.second_opinion, bare.optimiser, bare.collage) == (False, True, "adamw", 0.1)
    assert not settings.adapt_to_inputs(has_base_model=True, has_base_classes=False).second_opinion
