"""One augmented training image with its objects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fsodkit.structures.instances import Instances

type Pixels = NDArray[np.uint8]
"""An (H, W, C) image: the three display channels, then any extra bands."""

FILL_VALUE = 114
"""The value of every band where a batch, a sample or a crop extends beyond its image."""


@dataclass(frozen=True)
class Sample:
    """What a sampler yields."""

    image: Pixels
    instances: Instances
    """In the pixels of `image`."""
    partially_labelled: bool = False
    """Novel objects may be present unlabelled, so only what overlaps a label is certain background."""
