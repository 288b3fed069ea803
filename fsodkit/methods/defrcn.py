"""DeFRCN (Qiao et al., 2021): decoupled gradients while fine-tuning, and calibration by prototypes."""

from collections.abc import Sequence

import torch

from fsodkit.detector.calibration import PrototypeCalibration
from fsodkit.methods.rescorer_fitting import move_to_device
from fsodkit.runtime.device import Runtime
from fsodkit.settings.detector import DetectorSettings
from fsodkit.training.images import Shot


def decouple_gradients(settings: DetectorSettings, box_gradient: float) -> DetectorSettings:
    """Return `settings` where the features get none of the RPN's gradient,
    and `box_gradient` of the box head's."""
    return settings.model_copy(
        update={"affine": True, "proposer_gradient": 0.0, "box_gradient": box_gradient}
    )


@torch.no_grad()
def fit_prototypes(calibration: PrototypeCalibration, shots: Sequence[Shot], runtime: Runtime) -> None:
    """Point the prototype of each class of `shots` along the mean of their ImageNet outputs."""
    for shot in shots:
        inputs = move_to_device(shot.image.read(), shot.box[None], runtime)
        calibration.prototypes[shot.label] += calibration.embed_boxes(*inputs)[0]
