"""What the training loop asks of a method, and the batch that it hands over."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from numpy.random import Generator
from torch import Tensor, nn

from fsodkit.detector.boxes import ImageSize
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.detector.rpn import Losses
from fsodkit.detector.targets import Targets
from fsodkit.runtime.device import Runtime
from fsodkit.structures.sample import Sample
from fsodkit.training.sample_loading import Sampler


@dataclass(frozen=True)
class Batch:
    """The samples of one forward pass. They move to the device when their tensors are first used."""

    samples: list[Sample]
    rng: Generator
    runtime: Runtime
    base_class_count: int

    @cached_property
    def images(self) -> Tensor:
        """(B, C, H, W) uint8."""
        return self.runtime.stack_images([sample.image for sample in self.samples])

    @cached_property
    def targets(self) -> Targets:
        return Targets.from_samples(self.samples, self.base_class_count, self.runtime.device)

    @property
    def image_sizes(self) -> list[ImageSize]:
        """Each sample's height and width before padding."""
        return [sample.image.shape[:2] for sample in self.samples]


class Method[Model: Detector | DenseDetector = Detector](nn.Module, ABC):
    """A way to train `detector`. All that it learns must be in its `state_dict`, so that a run can resume."""

    step_count: int
    """The length of the schedule, which a subclass sets when it is constructed."""

    def __init__(self, detector: Model, runtime: Runtime) -> None:
        super().__init__()
        detector.to(runtime.device)
        self.detector: Model = detector
        self.runtime = runtime

    @abstractmethod
    def build_sampler(self) -> Sampler:
        """Return the source of samples. It is called when a run starts or resumes,
        and after `refresh_data`."""

    @abstractmethod
    def compute_losses(self, batch: Batch) -> Losses:
        """Return the weighted losses of `batch`, with the same names at every step. The loop sums them."""

    def after_step(self, step: int) -> None:
        """Run after each optimizer step, for instance to update a teacher."""

    def get_refresh_steps(self) -> set[int]:
        """Return the steps ahead of which `refresh_data` is called."""
        return set()

    def refresh_data(self, step: int) -> None:
        """Change what the sampler draws from. No sample is being drawn meanwhile."""

    def forward(self, batch: Batch) -> Losses:
        """Return `compute_losses`, as DistributedDataParallel requires."""
        return self.compute_losses(batch)
