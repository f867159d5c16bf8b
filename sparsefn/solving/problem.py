"""What a solver is given and what it returns. Its tensors are stacks of `[outputs, inputs]` matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.masks import apply_mask
from sparsefn.base.schedules import as_float64
from sparsefn.formats.format import Format, Grid
from sparsefn.pruning import budgets
from sparsefn.pruning.choice import Choice, Ranking
from sparsefn.pruning.patterns import Pattern
from sparsefn.quantization.fitting import fit_grid
from sparsefn.quantization.scales import Scales


class Statistics(NamedTuple):
    """Sums over the rows `x` of a layer's input in the compressed model.

    Attributes:
        gram: of `x^T x`.
        rows: their number, for each matrix of the stack.
        drift: of `(wanted - x W^T)^T x`, where `wanted` is the output that would bring the compressed
            model back to the dense one. None if the dense model was not run.
        sizes: the mean and the largest magnitude of each input, stacked. None unless asked for.
    """

    gram: Tensor
    rows: Tensor
    drift: Tensor | None = None
    sizes: Tensor | None = None


@dataclass(frozen=True)
class Goal:
    """What a chain asks of one leaf, and the way between that leaf and a stack of matrices.

    A convolution's inputs are its channels, each with its kernel positions.

    Attributes:
        pattern: with `sparsity`, the mask to choose. None if there is none.
        held: a mask that is already chosen, shaped like the leaf.
        pieces: the matrices in the stack: experts, groups of a convolution, or packed projections.
    """

    name: str
    shape: tuple[int, ...]
    layout: Layout
    pattern: Pattern | None = None
    sparsity: float = 0.0
    held: Tensor | None = None
    format: Format | None = None
    scales: Scales | None = None
    pieces: int = 1

    @property
    def kernel(self) -> int:
        return self.layout.axes(self.shape)[3]

    def matrices(self, leaf: Tensor) -> Tensor:
        stored = leaf.reshape(self.layout.axes(self.shape))
        upright = stored.transpose(1, 2) if self.layout.transposed else stored
        return upright.reshape(self.pieces, -1, math.prod(upright.shape[2:]))

    def leaf(self, matrices: Tensor) -> Tensor:
        stack, outputs, inputs = self.layout.axes(self.shape)[0], *self.layout.features(self.shape)
        upright = matrices.reshape(stack, outputs, inputs, self.kernel)
        stored = upright.transpose(1, 2) if self.layout.transposed else upright
        return stored.reshape(self.shape).contiguous()

    def holding(self, weight: Tensor) -> Tensor:
        """`weight` with the mask that is already chosen applied."""
        return weight if self.held is None else apply_mask(weight, self.matrices(self.held))

    def select(self, scores: Tensor, share: float = 1.0) -> Tensor:
        """The mask that drops the scores of least magnitude, at `share` of the sparsity."""
        assert self.pattern is not None
        leaves = {self.name: self.leaf(scores)}
        masks = Choice(self.sparsity, self.pattern, budgets.uniform(), ()).masks(
            leaves,
            {self.name: self.layout},
            Ranking(leaves.__getitem__, absolute=True),
            None if share == 1 else lambda target: as_float64(target) * share,
        )
        return self.matrices(masks[self.name])

    def fit(self, weight: Tensor, scales: Scales | None, importance: Tensor | None = None) -> Grid:
        """A grid by the chain's own `scales` if it has any, else by these."""
        assert self.format is not None
        counts = None if importance is None else self.leaf(importance.expand_as(weight))
        return fit_grid(self.leaf(weight), self.format, self.layout, self.scales or scales, counts)

    def spread(self, grid: Grid) -> Grid:
        """Each weight's own entry of `grid`."""
        assert self.format is not None
        tiled = self.layout.tiled_shape(self.shape, self.format.block)
        return {
            key: self.matrices(self.layout.untile(part.expand(tiled), self.shape))
            for key, part in grid.items()
        }


class Solution(NamedTuple):
    """
    Attributes:
        weight: zero where pruned, and on the grid.
        mask: the one chosen, if the goal has a pattern.
        grid: shaped as `Layout.block_grid`, if the goal has a format.
    """

    weight: Tensor
    mask: Tensor | None = None
    grid: Grid | None = None


def alive(weight: Tensor, scores: Tensor) -> Tensor:
    """The magnitudes of `scores`, but zero just where the weight is, so that zeros are pruned first."""
    return scores.abs().clamp_min_(torch.finfo(scores.dtype).tiny).mul_(weight.sign().abs_())
