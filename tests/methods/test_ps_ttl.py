import math

import numpy as np
import pytest
import torch

from fsodkit.methods.ps_ttl import (
    PsTtl,
    compute_class_means,
    compute_kl_loss,
    compute_soft_labels,
    draw_crop_boxes,
    select_pseudo_labels,
    update_prototypes,
)
from fsodkit.settings.ttl import TtlSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction
from tests.tiny_model import CPU, build_tiny_detector, create_shots, draw_batch, draw_squares


def test_thresholds_and_class_agnostic_nms_sort_the_teachers_boxes():
    rows = [
        ([0, 0, 10, 10], 0.95, 0),  # hard
        ([0, 0, 10, 9], 0.80, 1),  # on the hard box, in another class
        ([20, 0, 30, 10], 0.85, 1),  # soft
        ([20, 0, 30, 9], 0.75, 0),  # on the soft box
        ([40, 0, 50, 10], 0.50, 0),  # below both thresholds
    ]
    boxes, scores, labels = zip(*rows, strict=True)
    detections = Instances.from_boxes(boxes, scores=scores, labels=labels)
    assert select_pseudo_labels(detections, 0.9, 0.7, None).scores == pytest.approx([0.95, 0.85])
    assert select_pseudo_labels(detections, 0.9, 0.7, 0.3).ignore.tolist() == [False, False, True]


def test_equation_5_is_a_softmax_of_cosines_with_no_background():
    soft = compute_soft_labels(torch.tensor([[3.0, 4]]), torch.tensor([[2.0, 0], [0, 5]]), temperature=1)
    total = math.exp(0.6) + math.exp(0.8)
    assert soft[0].tolist() == pytest.approx([0, math.exp(0.6) / total, math.exp(0.8) / total])


def test_equation_6():
    loss = compute_kl_loss(torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([[0, 0.75, 0.25]]))
    assert loss.item() == pytest.approx(0.75 * math.log(3))


def test_equation_7():
    features = torch.tensor([[1.0, 0], [3, 2], [0, 7]])
    assert compute_class_means(features, torch.tensor([0, 0, 1]), 2).tolist() == [[2, 1], [0, 7]]


def test_equations_8_and_9_move_only_the_classes_seen():
    # The mean is (3, 4): cosine 0.6, so sim is 0.8, and 0.2 × (5, 0) + 0.8 × (3, 4) = (3.4, 3.2).
    old, features = torch.tensor([[5.0, 0], [1, 1]]), torch.tensor([[2.0, 4], [4, 4]])
    assert update_prototypes(old, features, torch.tensor([0, 0])).ravel().tolist() == pytest.approx(
        [3.4, 3.2, 1, 1]
    )


def run_step(score, absent=(), **settings):
    """Return the method, its first prototypes and one run_step's losses,
    where the teacher gives the novel square `score`."""
    settings = TtlSettings(additions=False, crop=96, **settings)
    method = PsTtl(
        build_tiny_detector(), CPU, settings, create_shots(), [draw_squares((32, 32, 1), labelled=[])], 10
    )
    detections = Instances.from_boxes([32, 32, 64, 64], scores=score, labels=1)
    method.pseudo_label_runner = lambda images: [Prediction(detections, detections.boxes)]
    method.absent_classes = list(absent)
    initial_prototypes = method.prototypes.clone()
    torch.manual_seed(0)
    return method, initial_prototypes, method(draw_batch(method, 1))


@pytest.mark.parametrize(("score", "expected"), [("probability", 0.95), ("detection", None)])
def test_the_papers_thresholds_apply_to_the_class_probability(score, expected):
    detector = build_tiny_detector(classifier="linear")
    settings = TtlSettings(additions=False, crop=96, **{} if score == "probability" else {"score": score})
    method = PsTtl(detector, CPU, settings, create_shots(), [draw_squares()], 10)
    branch = method.teacher.branch
    branch.rpn.objectness.weight.zero_()
    branch.rpn.objectness.bias.fill_(-math.log(9))  # an objectness of 0.1
    branch.box_head.classifier.weight.zero_()
    branch.box_head.classifier.bias.copy_(torch.tensor([0.045, 0.005, 0.95]).log())
    pixels = draw_squares().read()
    (sample,) = method.create_student_samples(pixels, np.random.default_rng(0))
    assert max(sample.instances.scores, default=None) == pytest.approx(expected)
    assert method.teacher_runner([pixels])[0].detections.scores == pytest.approx(math.sqrt(0.1 * 0.95))


def test_equation_10_weighs_the_three_losses():
    unit = run_step(0.8, pseudo_weight=1, kl_weight=1)[2]
    paper = run_step(0.8)[2]
    assert [(paper[name] / unit[name]).item() for name in ("supervised", "pseudo", "kl")] == pytest.approx(
        [1, 0.5, 0.1]
    )


def test_only_boxes_between_the_thresholds_have_a_kl_loss():
    assert [run_step(score)[2]["kl"].item() > 0 for score in (0.95, 0.8, 0.6)] == [False, True, False]


@pytest.mark.parametrize("kl_weight", [0, 0.1])
def test_the_detections_of_an_absent_class_are_ignored(kl_weight):
    window = draw_squares((32, 32, 1)).read()
    for absent, ignored in (([1], True), ([], False)):
        method = run_step(0.95, absent, kl_weight=kl_weight, ignore_above=0.45)[0]
        (sample,) = method.create_student_samples(window, np.random.default_rng(0))
        assert sample.instances.ignore.tolist() == [ignored]


def test_equation_2_trains_the_classifiers_and_no_regressor():
    method, _, losses = run_step(0.95)
    losses["pseudo"].backward()
    branch = method.detector.branch
    assert branch.box_head.classifier.weight.grad.any() and branch.rpn.objectness.weight.grad.any()
    assert branch.box_head.regressor.weight.grad is None and branch.rpn.regressor.weight.grad is None


@pytest.mark.parametrize(("mode", "moved"), [("static", False), ("dynamic", True)])
def test_prototypes_start_from_the_shots_and_move_if_dynamic(mode, moved):
    method, before, _ = run_step(0.95, prototypes=mode)
    assert torch.equal(before[1], method._embed_shot(create_shots()[1])[0])
    assert torch.equal(before, method.prototypes) != moved


def test_equation_4_suits_the_number_of_steps():
    method = run_step(0.95)[0]
    method.detector.branch.box_head.regressor.bias.data.fill_(1)
    method.after_step(0)
    assert method.teacher.branch.box_head.regressor.bias[0].item() == pytest.approx(2 / 10)


def test_crops_favour_the_better_detections():
    detections = Instances.from_boxes([[1, 0, 2, 1], [2, 0, 3, 1]], scores=[0.75, 0.375])
    boxes = draw_crop_boxes(detections, 1800, np.random.default_rng(0))
    lefts = [None if box is None else box[0] for box in boxes]
    assert [lefts.count(x) for x in (1, 2, None)] == pytest.approx([1600, 100, 100], rel=0.2)


@pytest.mark.parametrize(("class_balance", "novel_fraction"), [(0, 0.25), (1, 0.5)])
def test_class_balance_weighs_the_shots(class_balance, novel_fraction):
    base_shot, novel_shot = create_shots()
    settings = TtlSettings(additions=False, crop=96, focus=1, class_balance=class_balance, shot_views=400)
    method = PsTtl(build_tiny_detector(), CPU, settings, [base_shot] * 3 + [novel_shot], [draw_squares()], 1)
    labels = [sample.instances.labels[0] for sample in draw_batch(method, 1).samples[1:]]
    assert np.mean(labels) == pytest.approx(novel_fraction, abs=0.07)


def test_defaults_follow_the_model_and_explicit_settings_are_kept():
    settings = TtlSettings(learning_rate=0.1)
    assert settings.adapt_to_model(has_base_branch=True, has_rescorer=True) == settings
    plain = settings.adapt_to_model(has_base_branch=False, has_rescorer=False)
    assert (plain.learning_rate, plain.optimiser, plain.ignore_above) == (0.1, "adamw", 0.25)
