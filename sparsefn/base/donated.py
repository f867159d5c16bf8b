"""Refusing parameters and states that a step has written over."""

from __future__ import annotations

from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.trees import Tree
from sparsefn.torch_compat.tracing import is_traced

_MARK = "sparsefn_donated"


def mark_donated(leaf: Tensor) -> None:
    if not isinstance(leaf, nn.Parameter):  # a module goes on with whatever was written to it
        setattr(leaf, _MARK, True)


def require_not_donated(*given: Tree) -> None:
    if is_traced():
        return
    if any(hasattr(leaf, _MARK) for tree in given for leaf in trees.named(tree).values()):
        raise ValueError(
            "these parameters or this state were donated to a step, which has written over them. Use "
            "those that the step returned. To keep earlier ones, copy.deepcopy them before the step."
        )
