"""Measuring a whole tree."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.sharding import is_sharded, sum_over_shards
from sparsefn.base.trees import Tree, tensors


def global_norm(tree: Tree) -> Tensor:
    """The L2 norm of all leaves as one vector, in at least single precision."""
    if any(map(is_sharded, leaves := tensors(tree).values())):
        return sum_over_shards(
            lambda part: torch.linalg.vector_norm(upcast(part)).square(), leaves
        ).sqrt()
    norms = [torch.linalg.vector_norm(upcast(leaf)) for leaf in tensors(tree).values()]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def all_finite(tree: Tree) -> Tensor:
    """Whether no leaf holds an infinity or NaN, as a bool tensor."""
    # Only a finite number less itself is zero, and a sum is much faster than `isfinite`.
    leaves = [leaf.detach() for leaf in tensors(tree).values()]
    return (
        sum_over_shards(lambda part: ((part - part).sum() != 0).int(), leaves) == 0
        if leaves
        else torch.tensor(True)
    )
