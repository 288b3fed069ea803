"""Copying tensors from the host to a device."""

lazy import torch


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. Only a CUDA copy is asynchronous: MPS may read freed host memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")
