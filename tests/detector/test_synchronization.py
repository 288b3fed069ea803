"""Some operations synchronize a GPU with the host. Their number must not grow with the batch."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fsodkit.methods.st_fsod import StFsod
from fsodkit.settings.finetune import FinetuneSettings
from tests.tiny_model import CPU, StubData, build_tiny_detector, create_shots, draw_batch, draw_squares

SYNCHRONIZING = ("nonzero", "item", "tolist", "__bool__", "__int__", "nms", "bincount")


class SyncCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else [index]
        is_masked = any(getattr(part, "dtype", None) == torch.bool for part in parts)
        self.count += is_masked or name in SYNCHRONIZING
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["light", "r50-fpn"])
def test_device_sync_count_is_independent_of_batch_size(name):
    settings = FinetuneSettings(shots=1, crop=96)
    source = build_tiny_detector(novel=0, name=name, train_proposals=8, proposals=4)
    detector = StFsod.build_detector(settings, source, 1, 1, False)
    method = StFsod(detector, CPU, settings, StubData(create_shots(), [draw_squares((8, 8, 0))]))
    detector.branch.rpn.objectness.bias.data.fill_(0)

    def count_syncs(batch_size):
        batch = draw_batch(method, batch_size)
        with SyncCounter() as training:
            method(batch)
        with SyncCounter() as prediction:
            detector(batch.images, batch.image_sizes)
        return training.count, prediction.count

    assert count_syncs(2) == count_syncs(6) > (0, 0)
