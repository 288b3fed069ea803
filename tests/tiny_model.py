"""A tiny detector and images of coloured squares, for tests of the detector and the methods."""

from dataclasses import dataclass

import numpy as np
import torch

from fsodkit.detector.model import build_detector
from fsodkit.detector.targets import Targets
from fsodkit.runtime.device import Runtime
from fsodkit.settings.detector import DetectorSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from fsodkit.training.images import LabelledImage, Shot
from fsodkit.training.method import Batch

CPU = Runtime(torch.device("cpu"), bf16=False)
COLOURS = [(230, 30, 30), (30, 30, 230)]
"""Of the base class and of the novel class."""


def build_tiny_detector(base=1, novel=1, discriminant=False, **settings):
    torch.manual_seed(0)
    tiny = {"backbone": "test_resnet", "channels": 32, "hidden": 64}
    return build_detector(DetectorSettings(**tiny | settings), base, novel, discriminant=discriminant)


def draw_squares(*objects, labelled=None, side=96):
    """Return an image with a 32 px square for each (x,
    y, label). `labelled` indexes those that are annotated."""
    pixels = np.full((side, side, 3), 100, np.uint8)
    for x, y, label in objects:
        pixels[y : y + 32, x : x + 32] = COLOURS[label]
    annotated = objects if labelled is None else [objects[index] for index in labelled]
    boxes = [[x, y, x + 32, y + 32] for x, y, _ in annotated]
    return LabelledImage.from_array(
        pixels, Instances.from_boxes(boxes, labels=[label for *_, label in annotated])
    )


def create_shots():
    return [Shot(draw_squares((32, 32, label)), 1) for label in (0, 1)]


@dataclass
class StubData:
    """A `FinetuneData` of fixed shots and images."""

    shots: list
    images: list

    def crop_shots(self, margin_px):
        return self.shots

    def load_windows(self):
        return self.images

    def sample_windows(self, budget_px, rng):
        return self.images


def create_sample(boxes=(), labels=0, ignore_boxes=(), partially_labelled=False):
    parts = [Instances.from_boxes(boxes, labels=labels), Instances.from_boxes(ignore_boxes, ignore=True)]
    return Sample(np.zeros((96, 96, 3), np.uint8), Instances.concatenate(parts), partially_labelled)


def create_targets(*args, **kwargs):
    return Targets.from_samples([create_sample(*args, **kwargs)], 1, CPU.device)


def draw_batch(method, size):
    rng = np.random.default_rng(0)
    return Batch(
        method.build_sampler()(range(size), rng), rng, method.runtime, method.detector.base_class_count
    )
