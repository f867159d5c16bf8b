"""Scores: how important each weight is. The lowest are pruned first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

__all__ = ["Score", "magnitude"]


@dataclass(frozen=True)
class Score:
    """A pure function of one leaf.

    Attributes:
        value: `(weight) -> scores`, shaped like the weight.
        absolute: rank by the absolute value of the result, which must be zero where the weight is.
            The sign is then dropped piece by piece, with no copy of the leaf.
    """

    value: Callable[[Tensor], Tensor]
    absolute: bool = False


def magnitude() -> Score:
    """`|w|` (Han et al., 2015)."""
    return Score(lambda weight: weight, absolute=True)
