import pytest
import torch

from fsodkit.errors import InputError
from fsodkit.runtime.device import Runtime


@pytest.fixture
def unusable_gpu(monkeypatch):
    """NVML lists a GPU, on which no kernel runs."""

    def raise_driver_error(*args, **kwargs):
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update it")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_driver_error)


def test_auto_falls_back_to_the_cpu_with_a_warning(unusable_gpu, caplog):
    assert Runtime.select().device == torch.device("cpu")
    assert "(The NVIDIA driver on your system is too old)" in caplog.text


def test_an_unusable_gpu_is_refused_by_name(unusable_gpu):
    with pytest.raises(InputError, match=r"no device 'cuda' here. Choose from: auto, cpu\."):
        Runtime.select("cuda")


def test_mps_is_used_in_fp32_and_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Runtime.select("mps") == Runtime(torch.device("mps"), bf16=False)
    assert Runtime.select("auto").device.type == "cpu"
