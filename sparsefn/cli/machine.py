"""Choosing the device to work on, and whether a model fits there."""

from __future__ import annotations

import torch

from sparsefn.base.memory import free_bytes

_SHARE = 0.75  # of the free memory


def chosen_device(name: str) -> torch.device:
    """The device that `--device` names. "auto" is the GPU with most free memory, or else the CPU."""
    if name == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        gpus = [torch.device("cuda", at) for at in range(torch.cuda.device_count())]
        return gpus[0] if len(gpus) == 1 else max(gpus, key=free_bytes)
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used: {error}") from None


def fits(size: int, device: torch.device) -> bool:
    """Whether so many bytes of weights leave room for activations, on the CPU and on `device`."""
    return all(size <= _SHARE * free_bytes(one) for one in {device, torch.device("cpu")})
