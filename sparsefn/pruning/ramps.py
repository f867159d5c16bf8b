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
    """Prunes at a steady rate, and so has gone `t` of the way to the target.

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.linear()(torch.tensor(0.5), 0.0, 0.8)
    tensor(0.4000)
    """
    return _share(lambda t: t)


def cubic() -> Ramp:
    """Prunes fast at first, and has gone `1 - (1 - t)^3` of the way (Zhu and Gupta, 2017).

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.cubic()(torch.tensor(0.5), 0.0, 0.8)
    tensor(0.7000)
    """
    return _share(lambda t: 1 - (1 - t) ** 3)


def inverse_cubic() -> Ramp:
    """Prunes slowly and then steeply, and has gone `1 - (1 - t)^(1/3)` of the way.

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.inverse_cubic()(torch.tensor(0.5), 0.0, 0.8)
    tensor(0.1650)
    """
    return _share(lambda t: 1 - (1 - t) ** (1 / 3))


def power(exponent: float = 3.0) -> Ramp:
    """Has gone `t^exponent` of the way to the target.

    Args:
        exponent: above 1 the ramp starts slowly, and below 1 fast.

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.power(2)(torch.tensor(0.5), 0.0, 0.8)
    tensor(0.2000)
    """
    require_within("exponent", exponent, 1e-3)
    return _share(lambda t: t**exponent)


def cosine() -> Ramp:
    """Starts slowly, and has gone `1 - cos(pi * t / 2)` of the way to the target.

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.cosine()(torch.tensor(0.5), 0.0, 0.8)
    tensor(0.2343)
    """
    return _share(lambda t: 1 - (math.pi * t / 2).cos())


def exponential() -> Ramp:
    """Removes the same share of what is left at each refresh. From 0, that is `1 - (1 - target)^t`.

    Returns:
        A ramp for `sf.prune`: `(t, initial, target) -> sparsity`, for a progress `t` from 0 to 1.

    >>> sf.ramps.exponential()(torch.tensor(0.5), 0.0, 0.75)
    tensor(0.5000)
    """
    return lambda t, initial, target: 1 - (1 - initial) ** (1 - t) * (1 - target) ** t


def _share(of_the_way: Callable[[Tensor], Tensor]) -> Ramp:
    return lambda t, initial, target: initial + (target - initial) * of_the_way(t)
