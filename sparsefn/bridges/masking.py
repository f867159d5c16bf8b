"""Setting pruned weights back to zero, in place, in one pass over them."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.base.masks import BITS
from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.memory import multiply_each_


class InPlaceMasks:
    """Masks that multiply bit patterns by 0 or 1, which also clears NaN.

    Attributes:
        by_leaf: the masks as they were given.
    """

    def __init__(self, masks: Leaves, params: Leaves) -> None:
        self.by_leaf = masks
        self._bits = {name: BITS[params[name].itemsize] for name in masks}

    def apply(self, leaves: Leaves) -> None:
        """Masks the parameters, or the gradients of some of them."""
        small, large = self._factors
        bits = {
            name: local_shard(leaves[name].detach()).view(self._bits[name])
            for name in (*small, *large)
            if name in leaves
        }
        if together := [name for name in small if name in bits]:
            multiply_each_([bits[name] for name in together], [small[name] for name in together])
        for name in large.keys() & bits.keys():
            _multiply_by_chunks(bits[name], large[name])

    @functools.cached_property
    def _factors(self) -> tuple[Leaves, Leaves]:
        """Small masks in the width of their leaves, and large ones at a byte a weight."""
        small, large = {}, {}
        for name, mask in self.by_leaf.items():
            if (mask := local_shard(mask)).all():
                continue
            if mask.is_cpu and mask.numel() > CHUNK:
                large[name] = mask.view(torch.int8)
            else:
                small[name] = mask.to(self._bits[name]) if mask.is_cpu else mask
        return small, large


def _multiply_by_chunks(bits: Tensor, flags: Tensor) -> None:
    """Each chunk of `flags` is widened where the cache holds it."""
    if not bits.is_contiguous():
        bits.mul_(flags)
        return
    for chunk, own in zip(bits.view(-1).split(CHUNK), flags.reshape(-1).split(CHUNK), strict=True):
        chunk.mul_(own)
