import logging

import numpy as np
import pytest

from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances

PROTOCOLS = ["voc07", "voc12", "coco", "isaid", "coco-uncapped"]


def make_squares(x, **columns):
    """Return 10 px square boxes at the offsets `x` along the top edge of an image."""
    x = np.array(x, float)
    return Instances.from_boxes(np.c_[x, x * 0, x + 10, x * 0 + 10], **columns)


def run_evaluation(detections, ground_truth, protocol="voc12", classes=("ship",), novel=(), **options):
    images = tuple(Image(str(i), str(i), 0, 0) for i in range(3))
    return evaluate_detections(
        detections, Dataset(images, classes, ground_truth, novel), protocol, min_score=0.5, **options
    )


# Four objects; by descending score: TP, FP, TP, duplicate of the first, TP.
GROUND_TRUTH = make_squares([0, 20, 40, 60])
DETECTIONS = make_squares([0, 100, 20, 1, 40], scores=[0.9, 0.8, 0.7, 0.6, 0.4])


@pytest.mark.parametrize(
    ("protocol", "ap50"),
    [
        ("voc07", (3 * 1 + 3 * 2 / 3 + 2 * 3 / 5) / 11),
        ("voc12", (1 + 2 / 3 + 3 / 5) / 4),
        ("coco", (26 * 1 + 25 * 2 / 3 + 25 * 3 / 5) / 101),
    ],
)
def test_ap_matches_hand_computed_value(protocol, ap50):
    group_metrics = run_evaluation(DETECTIONS, GROUND_TRUTH, protocol).metrics["all"]
    del group_metrics["errors"]
    assert group_metrics == pytest.approx(
        {"ap": ap50, "ap50": ap50, "ap75": ap50, "ap50_auc": (1 + 2 / 3 + 3 / 5) / 4, "objects": 4}
        | {
            "precision": 0.5,
            "recall": 0.5,
            "f1": 0.5,
            "best_f1": 2 / 3,
            "best_f1_score": 0.4,
            "proposal_recall": None,
        }
    )


def test_curves_sample_precision_and_score_by_recall():
    curve = run_evaluation(DETECTIONS, GROUND_TRUTH).curves["classes"]["ship"]
    assert curve["precision"][::25] == [1, 1, 0.6667, 0.6, 0]
    assert curve["score"][::25] == [0.9, 0.9, 0.7, 0.4, 0]


def test_iou_threshold_is_exclusive_in_voc_and_inclusive_in_coco():
    half_box = Instances.from_boxes([0, 0, 10, 5])
    assert run_evaluation(half_box, make_squares([0]), "voc12").metrics["all"]["ap50"] == 0
    assert run_evaluation(half_box, make_squares([0]), "coco").metrics["all"]["ap50"] == 1


def test_difficult_objects_are_ignored_in_voc():
    ground_truth = make_squares([0, 20, 40], difficult=[True, False, True])
    detections = make_squares([0, 1, 20], scores=[0.9, 0.8, 0.7])
    group_metrics = run_evaluation(detections, ground_truth).metrics["all"]
    assert (group_metrics["ap50"], group_metrics["precision"], group_metrics["objects"]) == (1, 1, 1)
    assert run_evaluation(detections, ground_truth, "coco").metrics["all"]["objects"] == 3


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_detections_inside_ignore_region_are_not_scored(protocol):
    ground_truth = Instances.from_boxes([(0, 0, 100, 50), (200, 0, 210, 10)], ignore=[True, False])
    group_metrics = run_evaluation(
        make_squares([5, 30, 200], scores=[0.9, 0.8, 0.7]), ground_truth, protocol
    ).metrics["all"]
    assert (group_metrics["ap"], group_metrics["precision"]) == pytest.approx((1, 1))


@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_detection_in_other_image_or_class_is_false_positive(protocol):
    detections = make_squares([0, 0], image_indices=[1, 0], labels=[0, 1])
    assert run_evaluation(detections, make_squares([0]), protocol, ("a", "b")).metrics["all"]["ap50"] == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_detections_give_zero(protocol):
    group_metrics = run_evaluation(Instances.from_boxes(), GROUND_TRUTH, protocol).metrics["all"]
    assert [group_metrics[key] for key in ("ap", "ap50", "ap75", "precision", "recall", "f1")] == [0] * 6


def test_group_metrics_average_only_classes_with_objects():
    ground_truth = make_squares([0, 20, 40, 60], labels=[0, 1, 1, 3])
    detections = make_squares([0, 20, 80], labels=[0, 1, 2])
    proposals = [np.float32([(21, 0, 31, 10), (45, 0, 55, 10)]), *np.empty((2, 0, 4), np.float32)]
    metrics = run_evaluation(
        detections, ground_truth, "voc12", tuple("abcd"), ("b", "c"), proposals_px=proposals
    ).metrics
    assert [metrics["classes"][name]["ap50"] for name in "abcd"] == [1, 0.5, None, 0]
    assert [metrics[group]["ap50"] for group in ("base", "novel", "all")] == [0.5, 0.5, 0.5]
    assert (metrics["novel"]["proposal_recall"], metrics["novel"]["precision"]) == (0.5, 0.5)


def test_the_best_threshold_does_not_split_equal_scores():
    group_metrics = run_evaluation(make_squares([0, 100, 120], scores=0.7), make_squares([0])).metrics["all"]
    assert (group_metrics["best_f1"], group_metrics["best_f1_score"]) == (0.5, 0.7)


def test_exceeding_max_detections_warns(caplog):
    crowded = make_squares(np.arange(200) * 12)
    with caplog.at_level(logging.WARNING):
        assert run_evaluation(crowded, crowded, "coco").metrics["all"]["ap50"] == pytest.approx(51 / 101)
    assert "200 objects of one class" in caplog.text
    assert run_evaluation(crowded, crowded, "isaid").metrics["all"]["ap50"] == pytest.approx(1)


@pytest.mark.parametrize("protocol", ["coco", "coco-uncapped"])
def test_both_engines_agree(protocol):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 200, (400, 2))
    boxes = np.c_[corners, corners + rng.uniform(10, 40, (400, 2))]
    indices = {"image_indices": (rng.random(400) < 0.2) * 2, "labels": rng.integers(0, 2, 400)}
    ground_truth = Instances.from_boxes(boxes, ignore=rng.random(400) < 0.05, **indices)
    detections = Instances.from_boxes(
        boxes + rng.uniform(-4, 4, boxes.shape), scores=rng.random(400).round(1), **indices
    )
    fast = run_evaluation(detections, ground_truth, protocol, ("a", "b"), engine="hotcoco").metrics
    reference = run_evaluation(detections, ground_truth, protocol, ("a", "b"), engine="pycocotools").metrics
    assert 0.1 < reference["all"]["ap"] < 0.9
    for name in "ab":
        assert fast["classes"][name].pop("errors") == reference["classes"][name].pop("errors")
        assert fast["classes"][name] == pytest.approx(reference["classes"][name], abs=1e-12)


def get_nonzero_errors(group_metrics, field):
    return {error_type: error[field] for error_type, error in group_metrics["errors"].items() if error[field]}


def test_each_false_positive_has_one_error_type():
    ground_truth = make_squares([0, 20, 40, 60, 80], labels=[0, 0, 1, 0, 0])
    # A true positive, its duplicate, a localization error, a classification error, a background box that
    # barely overlaps an object, and a true positive below the threshold.
    detections = make_squares([0, 1, 26, 40, 69, 80], scores=[0.9, 0.8, 0.8, 0.7, 0.6, 0.2])
    false_positive_types = ("loose_box", "wrong_class", "duplicate", "background")
    a, b = run_evaluation(detections, ground_truth, classes=("a", "b")).metrics["classes"].values()
    assert get_nonzero_errors(a, "count") == {"missed": 3} | dict.fromkeys(false_positive_types, 1)
    # Each `a` contributes 1/4. The last true positive ranks sixth: each false positive costs 1/6 of it.
    assert get_nonzero_errors(a, "lost_ap50") == pytest.approx(
        dict.fromkeys(false_positive_types, 1 / 24) | {"missed": 1 / 4, "loose_box": 1 / 4 + 1 / 24}
    )
    assert (get_nonzero_errors(b, "count"), get_nonzero_errors(b, "lost_ap50")) == (
        {"missed": 1},
        {"wrong_class": 1},
    )


def test_error_analysis_is_consistent_with_metrics():
    rng = np.random.default_rng(0)
    flags = {"ignore": rng.random(300) < 0.05, "difficult": rng.random(300) < 0.1}
    ground_truth = make_squares(rng.uniform(0, 6000, 300), labels=rng.integers(0, 3, 300), **flags)
    rows = rng.integers(0, 300, 600)
    labels = np.where(rng.random(600) < 0.2, 0, ground_truth.labels[rows])
    detections = make_squares(
        ground_truth.boxes[rows, 0] + rng.normal(0, 5, 600), labels=labels, scores=rng.random(600)
    )
    metrics = run_evaluation(detections, ground_truth, classes=tuple("abc"), novel=("c",)).metrics
    for group_metrics in (metrics["all"], metrics["base"], *metrics["classes"].values()):
        counts = get_nonzero_errors(group_metrics, "count")
        lost_ap = get_nonzero_errors(group_metrics, "lost_ap50")
        true_positives = group_metrics["objects"] - counts.pop("missed")
        assert sum(lost_ap.values()) == pytest.approx(1 - group_metrics["ap50_auc"])
        assert true_positives / group_metrics["objects"] == pytest.approx(group_metrics["recall"])
        assert true_positives / (true_positives + sum(counts.values())) == pytest.approx(
            group_metrics["precision"]
        )
    assert len(get_nonzero_errors(metrics["all"], "lost_ap50")) == 5
