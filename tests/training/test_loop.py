import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from fsodkit.detector.runner import BatchRunner
from fsodkit.errors import FsodkitError
from fsodkit.methods.supervised import BaseTraining
from fsodkit.runtime.device import Runtime
from fsodkit.settings.training import TrainingSettings
from fsodkit.training.ema import create_teacher, update_ema
from fsodkit.training.loop import Trainer
from fsodkit.training.method import Method
from fsodkit.training.schedule import compute_learning_rate, compute_step_count
from tests.tiny_model import CPU, build_tiny_detector, draw_batch, draw_squares


def test_the_teacher_follows_the_papers_average():
    student = torch.nn.Linear(1, 1, bias=False)
    student.weight.data.fill_(1)
    teacher = create_teacher(student)
    student.weight.data.fill_(3)
    update_ema(teacher, student, 0.9)
    assert teacher.weight.item() == pytest.approx(0.9 * 1 + 0.1 * 3)


@pytest.mark.parametrize(
    ("settings", "step", "rate"),
    [
        ({}, 0, 0.1),
        ({}, 5, 0.55),
        ({}, 49, 1),
        ({}, 50, 0.1),
        ({}, 80, 0.01),
        ({"batch": 4}, 20, 0.5),
        ({"batch": 4, "optimiser": "sgd"}, 20, 0.25),
        ({"decay_at": None}, 50, 0.5),
    ],
)
def test_the_rate_follows_the_schedule_and_the_batch(settings, step, rate):
    stepped = {"learning_rate": 1, "batch": 16, "warmup": 0.1, "decay_at": (0.5, 0.8)}
    assert compute_learning_rate(TrainingSettings(**stepped | settings), step, 100) == pytest.approx(rate)


def test_steps_follow_the_data_up_to_what_the_device_affords():
    settings, gpu = TrainingSettings(batch=4), Runtime(torch.device("cuda"), True)
    assert compute_step_count(settings, CPU, 384, sample_count=400, max_sample_count=4000) == 100
    assert compute_step_count(settings, CPU, 384, sample_count=40_000, max_sample_count=4000) == 500
    assert compute_step_count(settings, gpu, 384, sample_count=40_000, max_sample_count=4000) == 10_000


class QuadraticMethod(Method):
    """Fits one weight to each sample's index."""

    def __init__(self, detector, runtime, step_count):
        super().__init__(detector, runtime)
        self.step_count = step_count

    def build_sampler(self):
        return lambda indices, rng: list(indices)

    def compute_losses(self, batch):
        weight = self.detector.branch.box_head.regressor.bias[0]
        return {"quadratic": ((weight - torch.tensor(batch.samples)) ** 2).mean()}


@pytest.mark.parametrize("accumulate", [1, 4])
def test_accumulated_passes_make_the_step_of_the_whole_batch(accumulate, tmp_path):
    method = QuadraticMethod(build_tiny_detector(), CPU, 1)
    settings = TrainingSettings(
        optimiser="sgd", batch=16, learning_rate=0.1, warmup=0, clip=0, accumulate=accumulate
    )
    Trainer(method, settings, 0).train(tmp_path)
    assert method.detector.branch.box_head.regressor.bias[0].item() == pytest.approx(0.1 * 2 * 7.5)


def test_divergence_stops_the_run_with_a_remedy(tmp_path):
    settings = TrainingSettings(optimiser="sgd", learning_rate=1e30, clip=0)
    with pytest.raises(FsodkitError, match=r"diverged at step 2: quadratic.*learning_rate=1e\+29"):
        Trainer(QuadraticMethod(build_tiny_detector(), CPU, 5), settings, 0).train(tmp_path)


def train_on_squares(runtime, directory, **parts):
    detector = build_tiny_detector(base=2, novel=0, **parts)
    settings = TrainingSettings(learning_rate=4e-3, recolour=0, zoom=(0.9, 1.1), steps=150, crop=96)
    method = BaseTraining(detector, runtime, settings, [draw_squares((8, 8, 0), (56, 50, 1), side=128)], 2)
    Trainer(method, settings, 0).train(directory)
    return BatchRunner(detector, runtime)


def assert_detects_squares(runner, iou=0.5):
    detections = runner([draw_squares((60, 10, 0), (12, 56, 1)).read()])[0].detections
    best = [np.argmax(detections.scores * (detections.labels == label)) for label in (0, 1)]
    assert detections.labels[best].tolist() == [0, 1]
    expected = torch.tensor([[60, 10, 92, 42], [12, 56, 44, 88]])
    assert box_iou(torch.from_numpy(detections.boxes[best]), expected).diagonal().min() > iou
    if runner.detector.branch.settings.name == "light":
        assert detections.labels[:2].tolist() in ([0, 1], [1, 0])
        assert detections.boxes[best].ravel() == pytest.approx(expected.ravel().tolist(), abs=5)


@pytest.mark.parametrize(
    ("parts", "iou"),
    [
        ({}, 0.5),
        ({"name": "r50-fpn", "rois": 64, "train_proposals": 64, "proposals": 64}, 0.5),
        # From random weights, a head that averages its features learns classes long before it learns boxes.
        pytest.param(
            {
                "name": "r101-c4",
                "frozen_stride": 0,
                "proposer_gradient": 1,
                "rois": 32,
                "train_proposals": 32,
            },
            0.1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_architecture_learns(parts, iou, tmp_path):
    assert_detects_squares(train_on_squares(CPU, tmp_path, **parts), iou)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_detector_trained_on_a_gpu_detects_the_same_on_the_cpu(device, tmp_path):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs the device {device}")
    runner = train_on_squares(Runtime.select(device), tmp_path)
    assert_detects_squares(runner)
    assert_detects_squares(BatchRunner(runner.detector.cpu(), CPU))


def test_images_known_to_be_empty_are_sampled_as_background():
    settings = TrainingSettings(focus=1, crop=96)
    images = [draw_squares((32, 32, 0)), draw_squares()]
    method = BaseTraining(build_tiny_detector(), CPU, settings, images, 1)
    is_empty = [not len(sample.instances) for sample in draw_batch(method, 300).samples]
    assert np.mean(is_empty) == pytest.approx(0.1, abs=0.04)
