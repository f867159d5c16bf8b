"""Reductions over all the tensors of a tree."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.sharding import is_sharded, sum_over_shards
from sparsefn.base.trees import Tree, tensors


def global_norm(tree: Tree) -> Tensor:
    """Computes the L2 norm of all the tensors of a tree, taken as one vector.

    Args:
        tree: any pytree, such as gradients. Its tensors may be complex or sharded.

    Returns:
        A scalar tensor in at least float32, so that half-precision leaves do not overflow.

    >>> sf.analysis.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    if any(map(is_sharded, leaves := tensors(tree).values())):
        return sum_over_shards(
            lambda part: torch.linalg.vector_norm(upcast(part)).square(), leaves
        ).sqrt()
    norms = [torch.linalg.vector_norm(upcast(leaf)) for leaf in tensors(tree).values()]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def all_finite(tree: Tree) -> Tensor:
    """Checks that no tensor of a tree holds an infinity or NaN.

    Args:
        tree: any pytree, such as gradients. Its tensors may be complex or sharded.

    Returns:
        A scalar bool tensor, so that the check also works under `vmap` and `torch.compile`.

    >>> sf.analysis.all_finite({"a": torch.ones(2), "b": torch.tensor(torch.nan)})
    tensor(False)
    """
    # x - x is zero only for finite x, and summing it is much faster than `isfinite`.
    leaves = [leaf.detach() for leaf in tensors(tree).values()]
    return (
        sum_over_shards(lambda part: ((part - part).sum() != 0).int(), leaves) == 0
        if leaves
        else torch.tensor(True)
    )
