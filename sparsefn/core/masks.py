"""Applying masks. A mask is bool, shaped like its leaf, and True where the weight is kept."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sparsefn.core.trees import Leaves

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def joined(masks: Leaves, more: Leaves) -> Leaves:
    """What both sets of masks keep."""
    return {**masks, **{n: masks[n] & mask if n in masks else mask for n, mask in more.items()}}


def held(updates: Leaves, params: Leaves, masks: Leaves) -> Leaves:
    """`updates` changed so that adding them leaves every pruned weight exactly zero."""
    pruned = {n: torch.where(_loaded(m), updates.get(n, 0.0), -params[n]) for n, m in masks.items()}
    return {**updates, **pruned}


def masked(weight: Tensor, mask: Tensor) -> Tensor:
    """`weight` with pruned entries at zero, and a gradient that reaches them all."""
    return weight - torch.where(mask, 0.0, weight.detach())


def zeroed(weight: Tensor, mask: Tensor) -> Tensor:
    """The values of `masked`, several times faster, for code that takes no gradient."""
    if not is_ordinary(weight) or not is_ordinary(mask):
        return torch.where(mask, weight.detach(), 0.0)
    # Multiplying the bit patterns by 0 or 1 has no branch to mispredict, and clears infinities.
    bits = weight.detach().view(_BITS[weight.itemsize])
    return _empty_like(bits).copy_(mask.view(torch.int8)).mul_(bits).view(weight.dtype)


def is_ordinary(leaf: Tensor) -> bool:
    """Whether `leaf` is real memory, and no stand-in of a compiler or a `torch.func` transform."""
    return (
        not torch.compiler.is_compiling()
        and type(leaf) in (Tensor, torch.nn.Parameter)
        and not torch._C._are_functorch_transforms_active()
    )


def _loaded(mask: Tensor) -> Tensor:
    """`mask`, read in a way that the compiler vectorises.

    Its CPU code loads bools one by one, 15 times slower than bytes. It sees through a view of the
    same width, so the view goes by way of a wider type.
    """
    if not torch.compiler.is_compiling() or not mask.is_cpu or mask.numel() % 2:
        return mask
    return mask.flatten().view(torch.int16).view(torch.uint8).view(mask.shape).float() > 0


def _empty_like(leaf: Tensor) -> Tensor:
    """numpy asks Linux for huge pages, which are three times cheaper to touch for the first time."""
    if not leaf.is_cpu or leaf.nbytes < 2**22 or not leaf.is_contiguous():
        return torch.empty_like(leaf)
    memory = np.empty(leaf.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64  # torch's own alignment: matrix products round by it
    return torch.from_numpy(memory[start : start + leaf.nbytes]).view(leaf.dtype).view(leaf.shape)
