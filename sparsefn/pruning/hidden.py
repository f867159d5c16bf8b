"""What is kept behind the mask, and so what a pruned weight comes back as.

Parameters are really zero where pruned. Any value that they may return to waits in the state.
"""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.masks import fast_where
from sparsefn.base.schedules import Number

Behind = Literal["zero", "initial", "last", "trained"]


def init(behind: Behind, weight: Tensor) -> Tensor:
    """The hidden values before anything is pruned."""
    return upcast(weight).clone() if behind == "initial" else upcast(weight * 0)


def step(
    behind: Behind,
    hidden: Tensor,
    weight: Tensor,
    update: Tensor,
    old_mask: Tensor,
    mask: Tensor,
    decay: Number,
) -> tuple[Tensor, Tensor]:
    """The leaf's update with returning weights added, and what is hidden afterwards."""
    zero = hidden.new_zeros(())
    if behind == "initial":
        return update + fast_where(old_mask, zero, hidden), hidden
    if behind == "last":
        return update + hidden, fast_where(mask, zero, hidden + weight)
    whole = trained(hidden, weight, update, decay).to(hidden.dtype)
    return update + hidden * (1 - decay), fast_where(mask, zero, whole)


def trained(hidden: Tensor, weight: Tensor, update: Number, decay: Number) -> Tensor:
    """The dense weights after this update."""
    return hidden * (1 - decay) + weight + update
