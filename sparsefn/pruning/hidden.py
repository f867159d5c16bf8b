"""What is kept behind the mask, and so what a pruned weight comes back as.

Parameters are really zero where pruned. Any value that they may return to waits in the state.
"""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from sparsefn.core.masks import either
from sparsefn.core.precision import widened
from sparsefn.core.schedules import Number

Behind = Literal["zero", "initial", "last", "trained"]


def first(behind: Behind, weight: Tensor) -> Tensor:
    return widened(weight).clone() if behind == "initial" else widened(weight * 0)


def step(
    behind: Behind,
    hidden: Tensor,
    weight: Tensor,
    update: Tensor,
    was: Tensor,
    mask: Tensor,
    decay: Number,
) -> tuple[Tensor, Tensor]:
    """The leaf's update with returning weights added, and what is hidden afterwards."""
    zero = hidden.new_zeros(())
    if behind == "initial":
        return update + either(was, zero, hidden), hidden
    if behind == "last":
        return update + hidden, either(mask, zero, hidden + weight)
    whole = trained(hidden, weight, update, decay).to(hidden.dtype)
    return update + hidden * (1 - decay), either(mask, zero, whole)


def trained(hidden: Tensor, weight: Tensor, update: Number, decay: Number) -> Tensor:
    """The dense weights after this update."""
    return hidden * (1 - decay) + weight + update
