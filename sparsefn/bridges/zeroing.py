"""Setting pruned weights back to zero, in place, in one pass over them."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.base.masks import BITS
from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves


class Holder:
    """Multiplies bit patterns by 0 or 1, which also clears NaN, with masks that it has made ready."""

    def __init__(self, masks: Leaves, params: Leaves) -> None:
        self.masks = {
            name: local_shard(mask) for name, mask in masks.items() if not local_shard(mask).all()
        }
        small = [n for n, mask in self.masks.items() if mask.numel() <= CHUNK or not mask.is_cpu]
        # Large masks stay a byte a weight. Each piece is widened where the cache holds it.
        self._whole = {
            n: self.masks[n].to(BITS[params[n].itemsize]) if params[n].is_cpu else self.masks[n]
            for n in small
        }

    def __call__(self, params: Leaves) -> None:
        bits = {
            name: local_shard(params[name].detach()).view(BITS[params[name].itemsize])
            for name in self.masks
        }
        if self._whole:
            torch._foreach_mul_([bits[name] for name in self._whole], list(self._whole.values()))
        for name in bits.keys() - self._whole.keys():
            _multiply(bits[name], self.masks[name].view(torch.int8))


def _multiply(bits: Tensor, flags: Tensor) -> None:
    if not bits.is_contiguous():
        bits.mul_(flags)
        return
    for piece, own in zip(bits.view(-1).split(CHUNK), flags.reshape(-1).split(CHUNK), strict=True):
        piece.mul_(own)
