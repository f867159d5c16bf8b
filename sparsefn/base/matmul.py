"""Matrix products by the faster of the CPU's two libraries."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE = 2**17
"""Weights. Below this, oneDNN's time to start outweighs its speed."""
_FEW_ROWS = 8


def onednn_is_faster() -> bool:
    """torch multiplies with MKL, which on AMD gets half the speed that oneDNN gets from AVX-512."""
    fast = "AMD" in str(_cpu().get("cpu_name")) and _cpu().get("avx512_f")
    return bool(fast and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if min(*left.shape, right.shape[1]) < _FEW_ROWS:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if not (right.is_contiguous() or right.t().is_contiguous()):
        right = right.contiguous()  # oneDNN's kernel for other strides is its slow reference
    out: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    return out


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two stacks of matrices, with no gradient."""
    if len(left) == len(right) == 1 and suits_onednn(left, right):
        return by_onednn(left[0], right[0])[None]
    return left @ right


def multiply_roughly(left: Tensor, right: Tensor) -> Tensor:
    """`multiply` to two or three digits, where bfloat16 makes that faster."""
    if min(left.numel(), right.numel()) >= LARGE and len(left) == 1 and has_bfloat16(left.device):
        return (left[0].bfloat16() @ right[0].bfloat16()).to(left.dtype)[None]
    return multiply(left, right)


def product(func: Any, args: list[Any], kwargs: dict[str, Any], rough: bool = False) -> Any:
    """`func(*args, **kwargs)`, with no gradient, by `multiply` if it is a large linear layer."""
    if kwargs or torch.is_autocast_enabled("cpu"):
        return func(*args, **kwargs)
    if func is F.linear and args[1].ndim == 2:
        x, weight, bias = args[0], args[1].T, (*args, None)[2]
    elif func is torch.addmm and args[0].shape == args[2].shape[1:]:
        bias, x, weight = args
    else:
        return func(*args)
    if x.dtype != torch.float32 or min(x.numel(), weight.numel()) < LARGE:
        return func(*args)
    by = multiply_roughly if rough else multiply
    out = by(x.reshape(1, -1, x.shape[-1]), weight[None]).view(*x.shape[:-1], -1)
    return out if bias is None else out.add_(bias)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and any(_cpu().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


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
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and min(left.numel(), right.numel()) >= LARGE
        and onednn_is_faster()
    )


@functools.cache
def _cpu() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()
