"""The exponential moving average (EMA) teacher of both papers: ST-FSOD's Eq. 6 and PS-TTL's Eq. 4."""

import copy

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


def create_teacher[Module: nn.Module](student: Module) -> Module:
    """Return a frozen copy of `student`."""
    return copy.deepcopy(student).requires_grad_(False)


def update_ema(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Set teacher = `momentum` × teacher + (1 - `momentum`) × student, for the weights that train."""
    pairs = zip(teacher.parameters(), student.parameters(), strict=True)
    trainable = [(average, current) for average, current in pairs if current.requires_grad]
    if trainable:
        averages, currents = zip(*trainable, strict=True)
        get_ema_multi_avg_fn(momentum)(averages, currents, None)
