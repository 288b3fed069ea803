from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import torch
from torch import nn

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.detector.backbone import Backbone
from fsodkit.detector.runner import BatchRunner
from fsodkit.inference.planning import ScanPlan, compute_window, plan_scan, plan_windows
from fsodkit.inference.predictor import Predictor, merge_windows
from fsodkit.inference.screening import can_stop, plan_completing_windows
from fsodkit.inference.window_loader import ScanJob
from fsodkit.scenes.reader import Scene
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.predict import ScanSettings
from tests.stub_detector import NORTH_UP, UTM, StubDetector, create_prediction, write_scene
from tests.tiny_model import CPU

CARD = ModelCard(detector=DetectorSettings(), classes=("a", "b"), object_px=20, largest_px=40, min_score=0.5)
SIDE_PX = 2816
"""17 × 17 windows of 256 px that overlap by 96."""


class StubRunner(BatchRunner):
    """The stub detector, with a backbone for the screen."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(Backbone("test_resnet", False)), CPU)
        object.__setattr__(self, "stub", StubDetector())

    def __call__(self, images):
        return self.stub(images)


def search(path, runner, directory=None):
    plan = ScanPlan(str(path), plan_windows(SIDE_PX, SIDE_PX, 1, 1280, 96), 1, 96)
    plan = replace(plan, candidates_px=plan_windows(SIDE_PX, SIDE_PX, 1, 256, 96))
    with Scene(path) as scene:
        return Predictor(runner, CARD, ScanSettings()).search(
            ScanJob(lambda: nullcontext(scene), plan), directory
        )


def test_a_screened_search_finds_every_object_in_a_part_of_the_scene_and_resumes(tmp_path):
    corners = np.random.default_rng(0).permutation(np.mgrid[50:2700:400, 50:2700:400].reshape(2, -1).T)[:8]
    boxes = [(x + dx, y, x + dx + 20, y + 20) for x, y in corners.tolist() for dx in (0, 30, 60)]
    path = write_scene(tmp_path / "scene.tif", (SIDE_PX, SIDE_PX), [(*box, 0, 90) for box in boxes])
    result = search(path, StubRunner(), tmp_path)
    assert 0.2 <= result.searched_fraction < 0.5
    found = merge_windows(result.predictions, result.plan).detections
    assert sorted(map(tuple, found.boxes.tolist())) == sorted(boxes)

    runner = StubRunner()
    assert search(path, runner, tmp_path).plan.windows_px.tolist() == result.plan.windows_px.tolist()
    assert runner.stub.sizes == []


def test_a_scene_with_objects_everywhere_is_searched_in_its_own_windows(tmp_path):
    objects = [(x, y, x + 20, y + 20, 0, 90) for x in range(9, 2790, 190) for y in range(9, 2790, 190)]
    result = search(write_scene(tmp_path / "scene.tif", (SIDE_PX, SIDE_PX), objects), StubRunner())
    assert (result.searched_fraction, len(result.plan.windows_px)) == (1, 9)
    assert len(merge_windows(result.predictions, result.plan).detections) == 225


def test_a_scene_with_one_object_is_searched_whole(tmp_path):
    path = write_scene(tmp_path / "scene.tif", (SIDE_PX, SIDE_PX), [(2000, 900, 2020, 920, 1, 70)])
    result = search(path, StubRunner())
    assert (result.searched_fraction, len(result.plan.windows_px)) == (1, 289)
    assert merge_windows(result.predictions, result.plan).detections.boxes.tolist() == [
        [2000, 900, 2020, 920]
    ]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([100] + [0] * 19, True),
        ([100] + [0] * 18, False),  # under a fifth of the scene
        ([19] + [0] * 50, False),  # too few detections
        ([399] + [0] * 18 + [1], True),  # 1 in the latest 10 windows gives 8 in the other 80: 2% of 400
        ([398] + [0] * 18 + [1], False),
        ([1] * 100, True),
    ],
)
def test_the_search_stops_when_the_remainder_would_yield_little(counts, expected):
    assert can_stop([np.ones(count) for count in counts], 100, 0.5, 0.02) is expected


def test_a_window_is_added_across_an_edge_only_if_no_window_holds_the_object():
    windows = np.array([[0, 0, 600, 600], [500, 0, 1100, 600]])
    fragments = [[560, 100, 600, 140], [300, 200, 600, 300], [100, 570, 140, 600], [0, 50, 30, 90]]
    predictions = [
        create_prediction([*fragments, [400, 580, 420, 600]], [0.9] * 4 + [0.1]),
        create_prediction([], []),
    ]
    added = plan_completing_windows(windows, predictions, np.array([0, 0, 2000, 2000]), 1, 0.25)
    assert added.tolist() == [[300, 0, 900, 600], [0, 300, 600, 900]]


@pytest.mark.parametrize(
    ("side_px", "tiled", "settings", "expected"),
    [
        (13_000, True, {}, 24**2),
        (12_000, True, {}, None),
        (13_000, False, {}, None),
        (13_000, True, {"miss_tolerance": 0}, None),
        (13_000, True, {"window": 800}, None),
    ],
)
def test_only_a_large_tiled_scene_is_screened(tmp_path, side_px, tiled, settings, expected):
    path = tmp_path / "scene.tif"
    rasterio.open(
        path, "w", "GTiff", side_px, side_px, 3, UTM, NORTH_UP, "uint8", tiled=tiled, sparse_ok=True
    ).close()
    with Scene(path) as scene:
        candidates = plan_scan(scene, CARD, ScanSettings(**settings)).candidates_px
    assert (None if candidates is None else len(candidates)) == expected


@pytest.mark.parametrize(
    ("largest_px", "backbone", "expected"),
    [(40, {}, 1280), (184, {}, 1600), (500, {}, 2048), (500, {"backbone": "resnet50"}, 1280)],
)
def test_the_default_window_grows_with_the_overlap(largest_px, backbone, expected):
    card = CARD.model_copy(update={"largest_px": largest_px, "detector": DetectorSettings(**backbone)})
    assert compute_window(card, ScanSettings()) == expected
