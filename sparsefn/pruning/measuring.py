"""Counting zeros."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.sharding import sum_over_shards
from sparsefn.base.trees import Leaves, Tree
from sparsefn.formats.compressed import Compressed
from sparsefn.torch_compat.tracing import is_traced


def sparsity(params: Tree, where: Selector = "*") -> float:
    """Measures the share of zeros among the selected leaves.

    Args:
        params: any tree of parameters. Its leaves may be `sf.Compressed`.
        where: the leaves to count. By default, all floating leaves of two or more dimensions.

    Returns:
        The number of zeros over the number of weights.

    >>> sf.sparsity({"w": torch.eye(4)})
    0.75
    """
    leaves = {
        name: leaf.dense() if isinstance(leaf, Compressed) else leaf
        for name, leaf in trees.named(params).items()
        if isinstance(leaf, Tensor | Compressed)
    }
    return pruned_share({name: leaves[name] for name in select_weights(where, leaves)})


def pruned_share(leaves: Leaves) -> float:
    size = sum(leaf.numel() for leaf in leaves.values())
    return (size - int(sum_over_shards(Tensor.count_nonzero, leaves.values()))) / size


def changed_share(before: Leaves, after: Leaves) -> Tensor:
    """The share of mask entries that flipped."""
    count = torch.sum if is_traced() else torch.count_nonzero  # which is faster, but has no vmap
    flips = sum_over_shards(count, (before[name] ^ mask for name, mask in after.items()))
    return (flips / sum(mask.numel() for mask in after.values())).float()
