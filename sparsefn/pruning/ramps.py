"""Ramps: the sparsity on the way, as `(progress from 0 to 1, initial, target) -> sparsity`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from sparsefn.base.validation import require_within

__all__ = ["Ramp", "cosine", "cubic", "exponential", "inverse_cubic", "linear", "power"]

Ramp: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def linear() -> Ramp:
    """`t` of the way."""
    return _share(lambda t: t)


def cubic() -> Ramp:
    """`1 - (1 - t)^3` of the way: fast while there is much to spare (Zhu and Gupta, 2017)."""
    return _share(lambda t: 1 - (1 - t) ** 3)


def inverse_cubic() -> Ramp:
    """`1 - (1 - t)^(1/3)` of the way: slow, then steep."""
    return _share(lambda t: 1 - (1 - t) ** (1 / 3))


def power(exponent: float = 3.0) -> Ramp:
    """`t^exponent` of the way."""
    require_within("exponent", exponent, 1e-3)
    return _share(lambda t: t**exponent)


def cosine() -> Ramp:
    """`1 - cos(pi * t / 2)` of the way."""
    return _share(lambda t: 1 - (math.pi * t / 2).cos())


def exponential() -> Ramp:
    """Each refresh removes the same share of what is left: from 0, `1 - (1 - target)^t`."""
    return lambda t, initial, target: 1 - (1 - initial) ** (1 - t) * (1 - target) ** t


def _share(of_the_way: Callable[[Tensor], Tensor]) -> Ramp:
    return lambda t, initial, target: initial + (target - initial) * of_the_way(t)
