import numpy as np
import pytest

from fsodkit.methods import mining
from fsodkit.methods.st_fsod import StFsod
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction
from tests.tiny_model import CPU, StubData, build_tiny_detector, create_shots, draw_squares


def test_mining_keeps_what_the_flipped_image_confirms():
    outputs = [
        Instances.from_boxes([[50, 10, 70, 40], [0, 60, 20, 80], [8, 8, 40, 40]], scores=0.9, labels=1),
        Instances.from_boxes(
            [[12, 50, 42, 70]], scores=0.4, labels=1
        ),  # the first box, transposed and 2 px off
    ]

    def runner(images):
        return [Prediction(outputs.pop(0), None)]

    runner.batch_size = 1
    detector = build_tiny_detector()
    image = draw_squares((8, 8, 0))
    (candidates,) = mining.mine_images([image], runner, detector, overhead=True)
    instances = mining.add_pseudo_labels(image, candidates, np.full(2, 0.5)).instances
    assert instances.boxes.tolist() == [[8, 8, 40, 40], [50, 11, 70, 41], [0, 60, 20, 80]]
    assert instances.scores == pytest.approx([1, 0.6, 0])
    assert instances.ignore.tolist() == [False, False, True]


def test_a_detection_that_straddles_two_objects_is_no_candidate():
    boxes = [[0, 0, 20, 20], [20, 0, 40, 20], [10, 0, 30, 20]]
    detections = Instances.from_boxes(boxes, scores=[0.9, 0.8, 0.7], labels=1)
    assert mining.select_novel_objects(Prediction(detections, None), 1).boxes.tolist() == boxes[:2]


def test_a_round_alternates_images_that_have_objects_with_new_ones(monkeypatch):
    monkeypatch.setattr(mining, "_ROUND_AREA_PX", 4 * 96**2)
    images = [draw_squares((8, 8, label)) for label in [1] * 10 + [0] * 10]
    indices = mining.select_images(images, range(18), 1, 1, np.random.default_rng(0))
    assert max(indices[::2]) < 10 and sorted(indices[1::2]) == [18, 19]


def test_the_miner_of_a_novel_branch_is_the_mean_of_its_students():
    settings = FinetuneSettings(shots=1, steps=100, crop=96, second_opinion=False)
    detector = StFsod.build_detector(settings, build_tiny_detector(1, 0), 1, 1, False)
    method = StFsod(detector, CPU, settings, StubData(create_shots(), [draw_squares((8, 8, 0))]))
    for step, value in enumerate([1.0, 3.0]):
        for parameter in detector.branch.parameters():
            parameter.data.fill_(value)
        method.after_step(step)
    miner = method.build_miner()
    assert {value for p in miner.branch.parameters() for value in p.unique().tolist()} == {2}
    assert {value for p in detector.branch.parameters() for value in p.unique().tolist()} == {3}


def test_the_threshold_follows_the_best_scores_of_each_class_down_to_a_floor():
    mined = [
        Instances.from_boxes([[0, 0, 9, 9]] * len(scores), scores=scores, labels=label)
        for label, scores in [(0, [1.1] * 5), (0, [0.9] * 5 + [0.4] * 20), (1, [0.9] * 10), (2, [0.5] * 10)]
    ]
    assert mining.compute_thresholds(mined, 4, 0.5) == pytest.approx([0.5, 0.45, 0.4, 0.4])
