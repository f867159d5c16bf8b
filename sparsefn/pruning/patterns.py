"""Patterns: which weights are removed together."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sparsefn.core.formats import widened
from sparsefn.core.layout import WITHIN_BLOCK, Block, Layout
from sparsefn.core.schedules import require_count

__all__ = ["Pattern", "block", "filters", "n_of_m", "unstructured"]

Rank = Literal["mean", "l2", "max", "min"]


def _root_mean_square(tiles: Tensor) -> Tensor:
    # Signed squares, so that a negative score still ranks below zero.
    mean = (tiles * tiles.abs()).mean(WITHIN_BLOCK, True)
    return mean.abs().sqrt().copysign(mean)


# All are per weight, so that units of different sizes can share one ranking.
_RANKS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda tiles: tiles.mean(WITHIN_BLOCK, True),
    "l2": _root_mean_square,
    "max": lambda tiles: tiles.amax(WITHIN_BLOCK, True),
    "min": lambda tiles: tiles.amin(WITHIN_BLOCK, True),
}


@dataclass(frozen=True)
class Pattern:
    """The unit of pruning, and a limit on which units may go.

    Attributes:
        unit: the outputs, inputs and kernel positions in a unit, or None for single weights.
        rank: how a unit's scores become one.
        keep: `(n, m)`: the `n` best of each `m` consecutive inputs always stay.
    """

    unit: Block | None = None
    rank: Rank = "mean"
    keep: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.rank not in _RANKS:
            raise ValueError(f"rank must be one of {', '.join(_RANKS)}, not {self.rank!r}")

    def misfit(self, shape: torch.Size, layout: Layout) -> str | None:
        """Why a leaf cannot take this pattern, in words that follow its name, or None."""
        if self.unit is None and self.keep is None:
            return None
        if len(shape) < 2:
            return "has no output and input axes"
        sizes = self.unit[:2] if self.unit else (1, self.keep and self.keep[1])
        for axis, length, size in zip(
            ("outputs", "inputs"), layout.features(shape), sizes, strict=True
        ):
            if size and length % size:
                return f"has {length} {axis}, which {size} does not divide"
        return None

    def count(self, shape: torch.Size, layout: Layout) -> int:
        """The number of units in a leaf."""
        return math.prod(layout.block_grid(shape, self.unit) if self.unit else shape)

    def pool(self, scores: Tensor, layout: Layout) -> Tensor:
        """One score for each unit."""
        return _RANKS[self.rank](layout.tile(widened(scores), self.unit)) if self.unit else scores

    def spread(self, kept: Tensor, shape: torch.Size, layout: Layout) -> Tensor:
        """The mask of a leaf, from the mask of its units."""
        if self.unit is None:
            return kept
        return kept.expand(layout.tiled_shape(shape, self.unit)).reshape(shape).contiguous()


def unstructured() -> Pattern:
    """Single weights."""
    return Pattern()


def n_of_m(n: int, m: int) -> Pattern:
    """Keep `n` of each `m` consecutive inputs. The sparsity must be `1 - n / m`.

    Under a ramp the weights outside the pattern go one by one, lowest first.
    """
    require_count("n", n, least=1)
    require_count("m", m, least=n + 1)
    return Pattern(keep=(n, m))


def block(outputs: int, inputs: int, *, rank: Rank = "mean") -> Pattern:
    """Blocks of `outputs` by `inputs`, at each position of a convolution's kernel."""
    require_count("outputs", outputs, least=1)
    require_count("inputs", inputs, least=1)
    return Pattern((outputs, inputs, 1), rank)


def filters(*, rank: Rank = "l2") -> Pattern:
    """Whole outputs: the rows of a linear layer, the filters of a convolution."""
    return Pattern((1, None, None), rank)
