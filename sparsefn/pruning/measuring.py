"""Counting zeros."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.compressed import Compressed
from sparsefn.core.selectors import Selector, select_weights
from sparsefn.core.trees import Leaves, Tree


def sparsity(params: Tree, where: Selector = "*") -> float:
    """The share of zeros among the selected leaves, which may be compressed."""
    leaves = {
        name: leaf.dense() if isinstance(leaf, Compressed) else leaf
        for name, leaf in trees.named(params).items()
        if isinstance(leaf, Tensor | Compressed)
    }
    return pruned_share({name: leaves[name] for name in select_weights(where, leaves)})


def pruned_share(leaves: Leaves) -> float:
    total = sum(leaf.numel() for leaf in leaves.values())
    return (total - sum(int(leaf.count_nonzero()) for leaf in leaves.values())) / total


def changed_share(before: Leaves, after: Leaves) -> Tensor:
    """The share of mask entries that flipped."""
    flips = torch.stack([(before[name] ^ mask).count_nonzero() for name, mask in after.items()])
    return (flips.sum() / sum(mask.numel() for mask in after.values())).float()
