"""Ramps: the sparsity on the way to the target, as `(progress from 0 to 1, target) -> sparsity`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from sparsefn.core.schedules import Number

__all__ = ["Ramp", "cubic", "linear"]

Ramp: TypeAlias = Callable[[Tensor, Number], Tensor]


def linear() -> Ramp:
    """`s * t`."""
    return lambda progress, target: target * progress


def cubic() -> Ramp:
    """`s * (1 - (1 - t)^3)`: fast while there is much to spare (Zhu and Gupta, 2017)."""
    return lambda progress, target: target * (1 - (1 - progress) ** 3)
