"""What a detector returns for an image, and the interface through which it is run."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Pixels


class Prediction(NamedTuple):
    """The output of both stages for one image, in its pixels."""

    detections: Instances
    proposals: NDArray[np.float32]
    """(P, 4) the RPN's boxes."""


class Runner(Protocol):
    """A detector as a function from (H, W, C) images to their predictions."""

    @property
    def batch_size(self) -> int:
        """How many images to give it at once."""

    def __call__(self, images: Sequence[Pixels]) -> list[Prediction]: ...
