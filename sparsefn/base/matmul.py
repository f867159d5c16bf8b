"""Matrix products by whichever of MKL and oneDNN is faster, and what the hardware supports."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.torch_compat import onednn

LARGE = 2**17
"""The number of elements below which oneDNN's overhead for each call outweighs its speed."""
_FEW_ROWS = 8


def onednn_is_faster() -> bool:
    """True on AMD CPUs with AVX-512, where MKL, which torch uses, has half the speed of oneDNN."""
    fast = "AMD" in str(_cpu().get("cpu_name")) and _cpu().get("avx512_f")
    return bool(fast and onednn.HAS_LINEAR and torch.backends.mkldnn.enabled)


def by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for two float32 matrices, by oneDNN unless one side is very short."""
    if min(*left.shape, right.shape[1]) < _FEW_ROWS:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if not (right.is_contiguous() or right.t().is_contiguous()):
        right = right.contiguous()  # for other strides, oneDNN uses its slow reference kernel
    return onednn.linear(left, right.t(), bias)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two stacks of matrices, with no gradient."""
    if len(left) == len(right) == 1 and suits_onednn(left, right):
        return by_onednn(left[0], right[0])[None]
    return left @ right


def multiply_roughly(left: Tensor, right: Tensor) -> Tensor:
    """`multiply` in bfloat16 where that is faster, so accurate to only two or three digits."""
    if min(left.numel(), right.numel()) >= LARGE and len(left) == 1 and has_bfloat16(left.device):
        return (left[0].bfloat16() @ right[0].bfloat16()).to(left.dtype)[None]
    return multiply(left, right)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has native bfloat16 arithmetic."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and any(_cpu().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


def fastest_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """That in which to run a model of `dtype`, where its results need not be exact."""
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else dtype


def has_int8(device: torch.device) -> bool:
    """Whether int8 products are fast and exact. Older x86 kernels saturate at 16 bits."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    exact = any(_cpu().get(flag) for flag in ("avx512_vnni", "amx_int8"))
    return device.type == "cpu" and exact and torch.backends.mkldnn.is_available()


def has_narrow_int8() -> bool:
    """Whether the CPU's int8 products are fast, and exact at least for weights of 7 bits."""
    return bool(_cpu().get("avx2") and torch.backends.mkldnn.is_available())


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN would multiply these faster than torch does."""
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and min(left.numel(), right.numel()) >= LARGE
        and onednn_is_faster()
    )


@functools.cache
def _cpu() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()
