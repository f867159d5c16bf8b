"""Working in at least single precision, whatever a leaf is stored in."""

from __future__ import annotations

import torch
from torch import Tensor


def upcast(values: Tensor) -> Tensor:
    """`values` in at least single precision."""
    return values if values.dtype == torch.float32 else values.to(compute_dtype(values))


def compute_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def downcast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts `values` to `dtype`. For a half float, it saturates where a plain cast would overflow."""
    if dtype == values.dtype:
        return values
    if dtype.itemsize < 4:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def to_device(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values.to(device, dtype)`, without the synchronisation that a copy from the CPU would cause."""
    return values.to(device, dtype, non_blocking=values.is_cpu and device.type != "cpu")
