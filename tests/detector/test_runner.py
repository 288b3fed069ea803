from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fsodkit.detector.runner import BatchRunner, ParallelRunner, build_runner
from tests.tiny_model import CPU, build_tiny_detector, draw_squares

IMAGES = [draw_squares((8 * i, 16, i % 2), side=96 + 32 * (i % 3)).read() for i in range(7)]


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.0)
    thread_count = torch.get_num_threads()
    yield BatchRunner(build_tiny_detector(), CPU)
    torch.set_num_threads(thread_count)


def test_a_batch_gives_what_its_images_give_alone():
    detector = build_tiny_detector(proposals=30)
    detector.branch.rpn.objectness.bias.data.fill_(0)
    detector.branch.rpn.objectness.weight.data.normal_(std=10)
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 255, (*size, 3), np.uint8) for size in [(64, 64), (40, 64), (64, 33)]]
    runner = BatchRunner(detector, CPU)
    for image, batched in zip(images, runner(images), strict=True):
        (alone,) = runner([image])
        assert len(alone.detections) > 3 and len(batched.proposals) == len(alone.proposals) <= 30
        np.testing.assert_allclose(batched.detections.boxes, alone.detections.boxes, atol=0.01)
        assert batched.detections.boxes[:, 2:].max(0) == pytest.approx(image.shape[1::-1], abs=0.5)


def test_parallel_workers_give_each_image_the_result_of_one_thread(runner):
    torch.set_num_threads(1)
    expected = [runner([image])[0].detections for image in IMAGES]
    torch.set_num_threads(2)
    assert len({detections.scores.sum() for detections in expected}) == 7
    actual = [vars(prediction.detections) for prediction in ParallelRunner(runner)(IMAGES)]
    np.testing.assert_equal(actual, list(map(vars, expected)))


def test_parallel_workers_share_weights_but_no_module(runner):
    first, second = (worker.detector for worker in ParallelRunner(runner).runners)
    assert all(a is b for a, b in zip(first.parameters(), second.parameters(), strict=True))
    assert not set(first.modules()) & set(second.modules())


def test_an_error_reaches_the_caller_and_later_threads_get_every_core(runner):
    torch.set_num_threads(2)
    with pytest.raises(RuntimeError, match="size of tensor"):
        ParallelRunner(runner)([IMAGES[0], IMAGES[1][..., :2]])
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("thread_count", "window_px", "expected"),
    [(2, 1280, ParallelRunner), (1, 1280, BatchRunner), (2, 4096, BatchRunner)],
)
def test_parallel_workers_need_an_even_thread_count_and_small_windows(
    runner, thread_count, window_px, expected
):
    torch.set_num_threads(thread_count)
    assert type(build_runner(runner.detector, CPU, window_px)) is expected
