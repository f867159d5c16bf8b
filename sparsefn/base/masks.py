"""Applying masks. A mask is bool, shaped like its leaf, and True where the weight is kept."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import empty_like
from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.tracing import is_traced

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPILES_BOOL_VIEWS = torch.__version__ >= "2.13"


def intersect_masks(masks: Leaves, more: Leaves) -> Leaves:
    """The masks of both dicts. A leaf that is in both keeps only the weights that both keep."""
    return {**masks, **{n: masks[n] & mask if n in masks else mask for n, mask in more.items()}}


def hold_at_zero(updates: Leaves, params: Leaves, masks: Leaves) -> Leaves:
    """`updates` changed so that adding them leaves every pruned weight exactly zero."""
    updates = dict(updates)
    for name, mask in masks.items():
        undo = -params[name]
        updates[name] = (
            fast_where(mask, updates[name], undo) if name in updates else apply_mask(undo, ~mask)
        )
    return updates


def has_nonzero_pruned(weight: Tensor, mask: Tensor) -> bool:
    """Whether any weight that `mask` prunes is not zero."""
    return bool(apply_mask(weight.detach(), ~mask.to(weight.device)).any())


def mask_straight_through(weight: Tensor, mask: Tensor) -> Tensor:
    """`weight` with pruned entries at zero, and a gradient that reaches them all."""
    return weight - apply_mask(weight.detach(), ~mask)


# In eager mode on a CPU, `torch.where` is slowed by branch mispredictions. Multiplying the bit
# patterns by 0 or 1 gives the same values, infinities and NaN too, several times faster.


def apply_mask(weight: Tensor, mask: Tensor) -> Tensor:
    """`torch.where(mask, weight, 0)`."""
    if is_traced() or weight.requires_grad or is_sharded(weight):
        return torch.where(mask, weight, 0.0)
    bits, flags = weight.view(BITS[weight.itemsize]), mask.view(torch.int8)
    large = bits.nbytes >= 2**22 and bits.is_cpu and bits.is_contiguous()
    return (empty_like(bits, bits.dtype).copy_(flags).mul_(bits) if large else bits * flags).view(
        weight.dtype
    )


def fast_where(mask: Tensor, kept: Tensor, other: Tensor) -> Tensor:
    """`torch.where(mask, kept, other)`."""
    if torch.compiler.is_compiling():
        return torch.where(_vectorizable(mask), kept, other)
    if (
        kept.requires_grad
        or other.requires_grad
        or kept.is_complex()
        or is_traced()
        or is_sharded(mask)
    ):
        return torch.where(mask, kept, other)
    dtype = torch.promote_types(kept.dtype, other.dtype)
    kept, other, _ = torch.broadcast_tensors(kept, other, mask)
    first, second = (side.to(dtype).view(BITS[dtype.itemsize]) for side in (kept, other))
    return (first ^ second).mul_(mask.view(torch.int8)).bitwise_xor_(second).view(dtype)


def _vectorizable(mask: Tensor) -> Tensor:
    """`mask`, computed in a way that inductor vectorises.

    Inductor's CPU code loads bools one by one, 15 times slower than bytes. It optimises away a direct
    view as uint8, so the view goes through int16.
    """
    if not _COMPILES_BOOL_VIEWS or not mask.is_cpu or mask.numel() % 2:
        return mask
    return mask.flatten().view(torch.int16).view(torch.uint8).view(mask.shape).float() > 0
