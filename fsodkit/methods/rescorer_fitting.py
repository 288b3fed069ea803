"""An addition to both papers: fitting a detector's `DiscriminantRescorer`. It takes no training steps."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fsodkit.detector.feature_extractor import extract_crops
from fsodkit.detector.rescoring import BACKGROUND_CROP_COUNT, DiscriminantRescorer
from fsodkit.runtime.device import Runtime
from fsodkit.structures.boxes import Floats, compute_sizes
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Pixels
from fsodkit.training.images import LabelledImage, Shot

_BACKGROUND_IMAGE_COUNT = 32
_MEMORY_SIZE = 1000
_MAX_EXAMPLES_PER_WINDOW = 16


def move_to_device(image: Pixels, boxes: Floats, runtime: Runtime) -> tuple[Tensor, Tensor, Tensor]:
    """Return one (H, W, C) `image` as a batch,
    its (N, 4) `boxes` and their (N,) image indices, as tensors."""
    box_tensor = torch.as_tensor(boxes, dtype=torch.float32, device=runtime.device)
    return runtime.stack_images([image]), box_tensor, box_tensor.new_zeros(len(boxes), dtype=torch.long)


def embed_shots(
    rescorer: DiscriminantRescorer, shots: Sequence[Shot], runtime: Runtime, overhead: bool
) -> tuple[Tensor, Tensor]:
    """Return the (N, D) features and (N,) labels of the novel `shots`, averaged over flips that can occur."""
    shots = [shot for shot in shots if shot.label in rescorer.classes]
    crops = torch.cat(
        [extract_crops(*move_to_device(shot.image.read(), shot.box[None], runtime)) for shot in shots]
    )
    flips = ((), (2,), (3,), (2, 3)) if overhead else ((), (3,))
    with runtime.autocast():
        features = torch.stack([rescorer.extractor.embed_crops(crops.flip(axes)) for axes in flips]).mean(0)
    return features, torch.tensor([shot.label for shot in shots], device=runtime.device)


def fit_rescorer(
    rescorer: DiscriminantRescorer,
    shots: Sequence[Shot],
    images: Sequence[LabelledImage],
    runtime: Runtime,
    overhead: bool,
    rng: Generator,
) -> None:
    """Fit `rescorer` to `shots`, against boxes of their sizes at random positions in `images`."""
    shot_sizes = np.array([compute_sizes(shot.box) for shot in shots if shot.label in rescorer.classes])
    crops = []
    for index in np.sort(rng.integers(len(images), size=_BACKGROUND_IMAGE_COUNT)).tolist():
        image = images[index]
        sizes = rng.choice(shot_sizes, BACKGROUND_CROP_COUNT // _BACKGROUND_IMAGE_COUNT)
        corners = rng.random(sizes.shape) * ((image.width, image.height) - sizes)
        crops.append(
            extract_crops(*move_to_device(image.read(), np.hstack([corners, corners + sizes]), runtime))
        )
    with runtime.autocast():
        rescorer.background.copy_(rescorer.extractor.embed_crops(torch.cat(crops)))
    rescorer.fit(*embed_shots(rescorer, shots, runtime, overhead))


class ExampleMemory(nn.Module):
    """Refits `rescorer` to the shots and the latest pseudo-labels, as PS-TTL's prototypes follow the data."""

    def __init__(
        self, rescorer: DiscriminantRescorer, shots: Sequence[Shot], runtime: Runtime, overhead: bool
    ) -> None:
        super().__init__()
        self.rescorer = rescorer
        self.runtime = runtime
        self.shot_features, self.shot_labels = embed_shots(rescorer, shots, runtime, overhead)
        self.features = self.shot_features[:0]
        self.labels = self.shot_labels[:0]

    def get_extra_state(self) -> list[Tensor]:
        return [self.features, self.labels]

    def set_extra_state(self, state: list[Tensor]) -> None:
        self.features, self.labels = (tensor.to(self.runtime.device) for tensor in state)

    def add_examples(self, image: Pixels, pseudo_labels: Instances) -> None:
        """Add the first novel `pseudo_labels` of the (H, W, C) `image` to the memory, and refit."""
        examples = pseudo_labels[np.isin(pseudo_labels.labels, self.rescorer.classes)][
            :_MAX_EXAMPLES_PER_WINDOW
        ]
        if not len(examples):
            return
        features = self.rescorer.extractor.embed_boxes(*move_to_device(image, examples.boxes, self.runtime))
        labels = torch.from_numpy(examples.labels).to(features.device)
        self.features = torch.cat([self.features, features])[-_MEMORY_SIZE:]
        self.labels = torch.cat([self.labels, labels])[-_MEMORY_SIZE:]
        self.rescorer.fit(
            torch.cat([self.shot_features, self.features]), torch.cat([self.shot_labels, self.labels])
        )
