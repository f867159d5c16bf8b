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

    def __init__(self, masks: Leaves) -> None:
        self.by_leaf = masks
        self._small: Leaves = {}  # widened to their leaves' bits, which is quicker

    def apply(self, leaves: Leaves) -> None:
        """Masks the parameters, or the gradients of some of them."""
        small, large = {}, {}
        bits = {
            name: local_shard(leaves[name].detach()).view(BITS[leaves[name].itemsize])
            for name in self._pruning
            if name in leaves
        }
        for name, own in bits.items():
            mask = self._pruning[name]
            if mask.is_cpu and mask.numel() > CHUNK:
                large[name] = mask.view(torch.int8)
                continue
            if mask.is_cpu and self._small.get(name, mask).dtype != own.dtype:
                self._small[name] = mask.to(own.dtype)
            small[name] = self._small.get(name, mask)
        if small:
            multiply_each_([bits[name] for name in small], list(small.values()))
        for name, flags in large.items():
            _multiply_by_chunks(bits[name], flags)

    @functools.cached_property
    def _pruning(self) -> Leaves:
        """This rank's part of each mask that prunes anything there."""
        shards = {name: local_shard(mask) for name, mask in self.by_leaf.items()}
        return {name: mask for name, mask in shards.items() if not mask.all()}


def _multiply_by_chunks(bits: Tensor, flags: Tensor) -> None:
    """Each chunk of `flags` is widened where the cache holds it."""
    if not bits.is_contiguous():
        bits.mul_(flags)
        return
    for chunk, own in zip(bits.view(-1).split(CHUNK), flags.reshape(-1).split(CHUNK), strict=True):
        chunk.mul_(own)
