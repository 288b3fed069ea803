from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from fsodkit.detector.backbone import Backbone
from fsodkit.detector.dense.head import DenseOutput
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.dense.peaks import Peaks
from fsodkit.detector.dense.similarity import ClutterFilter
from fsodkit.detector.runner import BatchRunner
from fsodkit.detector.segmenter import Masks
from fsodkit.methods.from_examples.heatmaps import DenseTargets, compute_dense_losses, render_targets
from fsodkit.methods.from_examples.method import FromExamples, plan_rounds
from fsodkit.methods.from_examples.pseudo_labels import average_rounds, label_image
from fsodkit.methods.from_examples.scale import select_dense_scale
from fsodkit.methods.from_examples.similarity import measure_similarity
from fsodkit.methods.from_examples.snapping import WindowMasks, segment_best_peaks
from fsodkit.methods.from_examples.thresholds import (
    calibrate_thresholds,
    compute_agreement,
)
from fsodkit.methods.outlines import (
    UNIT_CIRCLE,
    ShotMasks,
    segment_shots,
    stretch_to_boxes,
)
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.polygons import Polygons
from fsodkit.training import loop
from fsodkit.training.images import Shot
from tests.tiny_model import CPU, StubData, draw_squares

SQUARES = [(x, y, 0) for x in (12, 77, 141) for y in (16, 83, 146)]


def create_peaks(xmins, scores):
    """Return 32 px squares in a row."""
    boxes = torch.tensor([[x, 0, x + 32, 32] for x in xmins], dtype=torch.float32)
    oriented_boxes = torch.tensor([[x + 16, 16, 32, 32, 0] for x in xmins], dtype=torch.float32)
    return Peaks(boxes, oriented_boxes, torch.tensor(scores), torch.zeros(len(xmins), dtype=torch.long))


def add_complete_area(image, xmax):
    return replace(
        image, complete_area=Polygons.from_rings(np.array([[[0.0, 0], [xmax, 0], [xmax, 40], [0, 40]]]))
    )


class ShrinkingSegmenter:
    """Its masks are the central `fraction` of each side of their prompts."""

    def __init__(self, fraction):
        self.logits = np.pad(np.ones((round(40 * fraction),) * 2), round(20 - 20 * fraction))

    def segment_boxes(self, images, boxes, image_indices):
        logits = np.tile(self.logits, (len(boxes), 1, 1, 1))
        yield Masks(np.arange(len(boxes)), logits, boxes, np.ones((len(boxes), 1)))


def test_targets_peak_at_objects_and_ignore_only_the_centre_of_a_candidate():
    boxes = [[2, 2, 34, 34], [62, 2, 94, 34], [62, 62, 94, 94]]
    origins = [Origin.ANNOTATION, Origin.CANDIDATE, Origin.NEGATIVE]
    targets = render_targets(Instances.from_boxes(boxes, ignore=[False, True, False], origin=origins), 96, 1)
    assert (targets.heat == 1).nonzero().tolist() == [[4, 4, 0]]
    assert targets.heat[4, 5, 0] == pytest.approx(np.exp(-((4 / 4.8) ** 2) / 2))
    assert targets.is_ignored[4, 16:20].tolist() == [False, True, True, True]
    assert targets.is_known.diagonal()[[4, 12, 19]].tolist() == [True, False, True]
    assert targets.boxes[4, 4].tolist() == boxes[0] and targets.box_weights[19, 19] < 1e-6


def test_an_unlabelled_peak_is_a_weaker_negative_than_a_reject():
    logits = torch.full((1, 8, 8, 1), -30.0)
    logits[0, 4, 4] = 0
    output = DenseOutput(logits, torch.zeros(1, 8, 8, 4), torch.zeros(1, 8, 8, 7))

    def compute_loss(instances):
        targets = DenseTargets(*(column[None] for column in render_targets(instances, 32, 1)))
        return compute_dense_losses(output, targets)["heatmap"].item()

    full_loss = 2 * np.log(2) * 0.5**2
    assert compute_loss(Instances.from_boxes([0, 0, 32, 32], origin=Origin.NEGATIVE)) == pytest.approx(
        full_loss
    )
    assert compute_loss(Instances.from_boxes()) == pytest.approx(0.2 * full_loss)


def test_peaks_are_labelled_by_their_fraction_of_the_reference_and_are_negatives_in_a_complete_area():
    peaks = create_peaks([0, 50, 100, 150], [0.5, 0.4, 0.2, 0.1])
    image = add_complete_area(draw_squares(side=200), 40)
    instances = label_image(
        image, peaks, torch.ones(4), WindowMasks.create_empty(), np.array([0.5]), 0.65
    ).instances
    assert instances.origin.tolist() == [Origin.NEGATIVE, Origin.PSEUDO_LABEL, Origin.CANDIDATE]
    assert instances.ignore.tolist() == [False, False, True]


def test_a_peak_that_its_dissimilarity_puts_below_the_candidates_is_a_negative():
    peaks = create_peaks([0, 50, 100], [0.4, 0.2, 0.2])
    similarities = torch.tensor([0.4, 0.4, 1])
    labelled = label_image(draw_squares(), peaks, similarities, WindowMasks.create_empty(), np.ones(1), 0.6)
    assert labelled.instances.origin.tolist() == [Origin.CANDIDATE, Origin.NEGATIVE]
    assert labelled.instances.boxes[:, 0].tolist() == [0, 50]


def create_similarity_case(example_window_count):
    """Return six windows, each with two detections on the examples' material and two on another."""
    generator = torch.Generator().manual_seed(0)
    features = [0.1 * torch.randn(8, 8, 64, generator=generator) for _ in range(6)]
    for cells in features:
        cells[0, :, :32] += 1
        cells[1, :, 32:] += 1
    images = [draw_squares((8, 0, 0)) if i < example_window_count else draw_squares() for i in range(6)]
    images = [
        replace(image, instances=replace(image.instances, ids=image.instances.ids + index))
        for index, image in enumerate(images)
    ]
    return [create_peaks([64, 128, 320, 400], [1.0] * 4)] * 6, images, features, np.ones(1)


def test_detections_unlike_the_examples_are_weighted_as_clutter():
    similarity = measure_similarity(*create_similarity_case(3))
    weights = torch.stack(similarity.weights)
    # The two kinds are at ±0.98 standard deviations, and the examples 0.48 beyond the tolerance.
    expected = [1, 1, *[np.exp(-0.4 * (0.98 + 0.48))] * 2]
    assert weights.numpy() == pytest.approx(np.tile(expected, (6, 1)), abs=0.01)
    assert similarity.comparisons[0].clutter_sigmas.item() == pytest.approx(0.48, abs=0.01)


def test_the_clutter_filter_weights_only_a_class_with_evidence_of_clutter():
    peaks, images, features, references = create_similarity_case(3)
    comparison = measure_similarity(peaks, images, features, references).comparisons[0]
    clutter_filter = ClutterFilter(2, 8)
    clutter_filter.set_class(0, comparison)
    found = peaks[0]._replace(labels=torch.tensor([0, 0, 0, 1]))
    # The evidence is 0.48 of the 0.5 at which the weights apply in full.
    expected = [1, 1, np.exp(-0.4 * (0.98 + 0.48)) ** 0.96, 1]
    assert clutter_filter(features[0], found).scores.tolist() == pytest.approx(expected, abs=0.01)
    clutter_filter.set_class(0, comparison._replace(clutter_sigmas=torch.tensor(0.0)))
    assert clutter_filter(features[0], found).scores.tolist() == [1] * 4


def test_a_window_that_stands_for_many_adds_to_the_evidence_of_clutter():
    peaks, *others = create_similarity_case(3)
    peaks = [*peaks[:5], peaks[5].select(torch.tensor([2, 3]))]
    comparison = measure_similarity(peaks, *others, [1] * 5 + [15]).comparisons[0]
    # 10 of the 50 detections resemble the examples, which puts those at 2 standard deviations.
    assert comparison.clutter_sigmas.item() == pytest.approx(1.5, abs=0.05)


def test_examples_from_two_windows_are_no_evidence_of_clutter():
    assert torch.cat(measure_similarity(*create_similarity_case(2)).weights).tolist() == [1] * 24


def test_a_pseudo_label_moves_to_a_mask_that_agrees_and_is_demoted_by_one_that_does_not():
    peaks = create_peaks([0, 50], [0.7, 0.7])
    hulls = stretch_to_boxes(np.stack([UNIT_CIRCLE] * 2), np.array([[0.0, 0, 42, 32], [60, 10, 70, 20]]))
    masks = WindowMasks(peaks.boxes.double().numpy(), hulls)
    instances = label_image(draw_squares(), peaks, torch.ones(2), masks, np.array([1.0]), 0.65).instances
    assert instances.boxes.tolist() == [[0, 0, 40, 32], [50, 0, 82, 32]]
    assert instances.origin.tolist() == [Origin.PSEUDO_LABEL, Origin.CANDIDATE]


def test_examples_show_how_loose_boxes_are_and_whether_masks_can_be_trusted():
    shots = [Shot(draw_squares((32, 32, 0)), 1)]
    assert segment_shots(shots, ShrinkingSegmenter(0.8)).box_ratios == pytest.approx({0: 1.25})
    assert segment_shots(shots, ShrinkingSegmenter(0.5)) == ({}, {})


def test_each_detection_is_segmented_once_in_order_of_priority():
    peaks = [create_peaks([0, 50, 100], [0.9, 0.8, 0.7])]
    masks = [WindowMasks.create_empty()]
    for expected_xmins in ([50], [50, 0], [50, 0]):
        masks = segment_best_peaks(
            ShrinkingSegmenter(0.8), [draw_squares()], peaks, [np.array([1, 2, 0])], masks, {0: 1.25}, 1
        )
        assert masks[0].hulls[..., 0].min(1) == pytest.approx(expected_xmins)


@pytest.mark.parametrize(
    ("width_px", "area_px", "expected"),
    [(32, 1e9, 1), (32, 1e6, 1.3), (32, 16e6 / 1.2**2, 1.2), (10, 1e9, 1.4), (2, 1e6, 2)],
)
def test_scale_grows_for_narrow_objects_and_for_small_imagery(width_px, area_px, expected):
    shots = [Shot(draw_squares((32, 32, 0)), 1)]
    assert select_dense_scale(shots, np.array([width_px]), 32, area_px) == expected


def test_a_detection_that_the_previous_round_missed_scores_less():
    averaged = average_rounds(create_peaks([0, 50], [1.0, 1.0]), create_peaks([0], [0.5]))
    assert averaged.scores.tolist() == pytest.approx([0.85, 0.7])


@pytest.mark.parametrize(("default", "expected"), [(0.8, 0.5), (0.45, 0.45), (0.1, 0.4001)])
def test_a_complete_area_moves_the_threshold_to_its_true_count(default, expected):
    image = add_complete_area(draw_squares(*[(40 * i, 0, 0) for i in range(5)], side=400), 300)
    peaks = create_peaks([0, 40, 80, 120, 160, 200, 350], [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.95])
    assert calibrate_thresholds(np.array([default]), [image], [peaks]) == pytest.approx([expected])


def test_an_object_that_no_peak_finds_does_not_lower_the_threshold_to_the_clutter():
    image = add_complete_area(draw_squares(*[(40 * i, 0, 0) for i in range(6)], side=400), 350)
    peaks = create_peaks([0, 40, 80, 120, 160, 280], [0.9, 0.8, 0.7, 0.6, 0.5, 0.05])
    assert calibrate_thresholds(np.array([0.45]), [image], [peaks]) == pytest.approx([0.27])


def test_agreement_is_the_fraction_of_detections_among_the_first_rounds_best():
    first = create_peaks([0, 50, 100], [0.3, 0.2, 0.1])
    last = create_peaks([0, 100, 50], [0.9, 0.8, 0.1])
    assert compute_agreement([first], [last], np.array([0.5, 0.5])).tolist() == [0.5, 0]


def test_a_continued_head_trains_for_fewer_rounds():
    settings = FinetuneSettings(shots=1, mining_rounds=7)
    assert plan_rounds(settings, 128, 1, False) == [0, *range(200, 901, 100)]
    assert plan_rounds(settings, 128, 1, True) == [0, 90, 180, 270, 360]


def create_trainer(is_trained=False, **settings):
    torch.manual_seed(0)
    detector = DenseDetector(DetectorSettings(), Backbone("test_resnet", False), 1, 3)
    settings = FinetuneSettings(shots=1, crop=96, mining_rounds=2, **settings).adapt_to_inputs(False, False)
    image = draw_squares(*SQUARES, labelled=[4], side=192)
    data = StubData([Shot(image, 1)], [image])
    masks = ShotMasks({}, {0: 1.25})
    method = FromExamples(detector, CPU, settings, data, ShrinkingSegmenter(0.8), masks, is_trained)
    return loop.Trainer(method, settings, 0)


def test_one_example_finds_the_other_objects_once_each(tmp_path):
    trainer = create_trainer(steps=80)
    trainer.train(tmp_path)
    trainer.method.finalize(192**2)
    image = draw_squares(*SQUARES, side=192)
    detections = BatchRunner(trainer.method.detector, CPU)([image.read()])[0].detections
    boxes = detections.boxes[detections.scores >= 0.5]
    assert len(boxes) == len(SQUARES)
    assert box_iou(torch.tensor(image.instances.boxes), torch.tensor(boxes)).amax(1).min() > 0.6


@pytest.mark.parametrize(("is_trained", "expected"), [(False, 1), (True, 0.6)])
def test_a_continued_head_is_averaged_with_the_earlier_one(is_trained, expected):
    method = create_trainer(is_trained).method
    initial_bias = method.teacher.input.bias.clone()
    method.teacher.input.bias += 1
    method.finalize()
    assert (method.detector.head.input.bias - initial_bias).tolist() == pytest.approx(
        [expected] * 48, abs=1e-5
    )


@pytest.mark.parametrize(("area_px", "expected"), [(30e6, [1]), (150e6, [1, 10]), (1e10, [1, 20])])
def test_a_large_scene_is_checked_for_clutter_in_new_windows(area_px, expected, monkeypatch):
    method = create_trainer().method
    method.data.images = [*method.data.images, draw_squares()]
    repeats = []

    def record_repeats(*args):
        repeats.extend(args[4])
        return measure_similarity(*args)

    monkeypatch.setattr("fsodkit.methods.from_examples.method.measure_similarity", record_repeats)
    method.finalize(area_px)
    assert repeats == expected


def test_a_resumed_run_gives_the_same_weights(tmp_path, monkeypatch):
    uninterrupted = create_trainer(steps=12)
    uninterrupted.train(tmp_path)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    create_trainer(steps=12).train(tmp_path, stop_step=8)
    resumed = create_trainer(steps=12)
    resumed.train(tmp_path)
    assert resumed.history == uninterrupted.history
    assert torch.equal(resumed.method.teacher.output.weight, uninterrupted.method.teacher.output.weight)
