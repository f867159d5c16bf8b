"""What a solver is given and what it returns. Its tensors are stacks of `[outputs, inputs]` matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.masks import apply_mask
from sparsefn.base.matmul import multiply
from sparsefn.base.schedules import as_float64
from sparsefn.formats.format import Format, Grid
from sparsefn.pruning import budgets
from sparsefn.pruning.masking import MaskRule, Ranking
from sparsefn.pruning.patterns import Pattern
from sparsefn.quantization.fitting import fit_grid
from sparsefn.quantization.scales import Scales


class Means(NamedTuple):
    """Sums over a layer's rows of 1, of `x` and of `wanted - x W^T`, each `[matrices, 1, size]`."""

    total: Tensor
    inputs: Tensor
    missed: Tensor


class Statistics(NamedTuple):
    """What calibration saw of one layer: sums over the rows `x` of its input in the compressed model.

    Attributes:
        gram: the sum of `x^T x`, `[matrices, inputs, inputs]`. It is the Hessian of the layer's
            squared error, up to a factor of 2.
        rows: the number of rows, for each matrix of the stack.
        drift: the sum of `(wanted - x W^T)^T x`, where `wanted` is the output that would bring the
            compressed model back to the dense one. None if the dense model was not run.
        sizes: the mean and the largest magnitude of each input, stacked. Only a `Rescaling` gets it.
        output_hessian: how errors of the outputs count in the model's own output, as the diagonal
            blocks `[blocks, size, size]` of their Hessian. None unless the solver `weighs_outputs`
            and this is a linear layer of a causal language model.
        means: the sums that give the rows' means. None unless the solver `removes_units`. Where a
            bias takes the constant part of the error, `gram` and `drift` are about those means.

    >>> x = torch.ones(5, 2)
    >>> statistics = sf.solvers.Statistics((x.T @ x)[None], torch.tensor([5]))
    """

    gram: Tensor
    rows: Tensor
    drift: Tensor | None = None
    sizes: Tensor | None = None
    output_hessian: Tensor | None = None
    means: Means | None = None


@dataclass(frozen=True)
class Goal:
    """What a chain asks of one weight, with the methods that a solver needs to meet it.

    A solver sees the weight as a stack of matrices, `[matrices, outputs, inputs]`. A convolution's
    inputs are its channels, each with its kernel positions.

    Attributes:
        name: the leaf's name.
        shape: the leaf's shape, as it is stored.
        layout: which of its axes are outputs and inputs.
        pattern: the pattern of the mask to choose. None if the solver chooses no mask here.
        sparsity: the share that this mask must remove.
        held: a mask that a link has already chosen, shaped like the leaf, or None.
        format: the format to round to, or None.
        scales: how the chain wants the grid fitted. None leaves that to the solver.
        pieces: the matrices in the stack: experts, groups of a convolution, or packed projections.
        fixed: the parts of the grid that are not the solver's to choose, such as a tensor scale
            that fused layers share. `fit` keeps them.

    >>> goal = sf.solvers.Goal("w", (1, 4), sf.Layout(), sf.patterns.unstructured(), 0.5)
    >>> goal.select(torch.tensor([[[3.0, 1.0, -4.0, 2.0]]]))
    tensor([[[ True, False,  True, False]]])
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
    fixed: Grid | None = field(default=None, repr=False)

    @property
    def kernel(self) -> int:
        """The number of kernel positions, which is 1 for a linear layer."""
        return self.layout.axes(self.shape)[3]

    @property
    def has_grid(self) -> bool:
        """Whether all of the grid is fixed, so that only the codes are left to choose."""
        return "scale" in (self.fixed or {})

    @property
    def has_movable_scales(self) -> bool:
        """Whether a solver may move the scales from where `fit` puts them."""
        if self.format is None or self.has_grid or self.scales:
            return False
        # Of any other format, only `cover` knows the scales.
        return self.format.has_free_scale or bool(self.format.overrides("round_scale"))

    @property
    def only_rounds_to_bytes(self) -> bool:
        """Whether nothing is pruned and the codes have eight bits or more, which loses little."""
        is_dense = self.pattern is None and self.held is None
        return is_dense and self.format is not None and self.format.bits >= 8

    def matrices(self, leaf: Tensor) -> Tensor:
        """Reshapes a tensor that is shaped like the leaf into the stack of matrices.

        Args:
            leaf: a weight, a mask or scores.

        Returns:
            A tensor of `[matrices, outputs, inputs]`.
        """
        stored = leaf.reshape(self.layout.axes(self.shape))
        upright = stored.transpose(1, 2) if self.layout.transposed else stored
        return upright.reshape(self.pieces, -1, math.prod(upright.shape[2:]))

    def leaf(self, matrices: Tensor) -> Tensor:
        """The inverse of `matrices`.

        Args:
            matrices: a tensor of `[matrices, outputs, inputs]`.

        Returns:
            A contiguous tensor, shaped like the leaf.
        """
        stack, outputs, inputs = self.layout.axes(self.shape)[0], *self.layout.features(self.shape)
        upright = matrices.reshape(stack, outputs, inputs, self.kernel)
        stored = upright.transpose(1, 2) if self.layout.transposed else upright
        return stored.reshape(self.shape).contiguous()

    def holding(self, weight: Tensor) -> Tensor:
        """Returns `weight` with zeros wherever the `held` mask prunes.

        Args:
            weight: the stack of matrices.
        """
        return weight if self.held is None else apply_mask(weight, self.matrices(self.held))

    def select(self, scores: Tensor, share: float = 1.0) -> Tensor:
        """Returns the mask that meets the pattern and the sparsity by dropping the smallest `|scores|`.

        Args:
            scores: one for each weight of the stack. What `held` prunes goes first, whatever its score.
            share: below 1, it prunes only so much of the sparsity.
        """
        if self.pattern is None:
            raise ValueError(
                f"the solver has no mask to choose for {self.name!r}. Make it with "
                "chooses_masks=True, and call goal.select only if goal.pattern is not None."
            )
        leaves = {self.name: self.leaf(self.holding(scores))}
        masks = MaskRule(self.sparsity, self.pattern, budgets.uniform(), ()).masks(
            leaves,
            {self.name: self.layout},
            Ranking(leaves.__getitem__, absolute=True),
            None if share == 1 else lambda target: as_float64(target.final) * share,
        )
        return self.matrices(masks[self.name])

    def fit(self, weight: Tensor, scales: Scales | None, importance: Tensor | None = None) -> Grid:
        """Fits a grid to `weight`.

        Args:
            weight: the stack of matrices.
            scales: one of `sf.scales`, or None for the format's default. The chain's own come first.
            importance: how much each weight's error counts in a search. It broadcasts against them.

        Returns:
            A grid for `spread` and for a `Solution`.
        """
        fixed = {key: part.to(weight.device) for key, part in (self.fixed or {}).items()}
        if self.has_grid:
            return fixed
        counts = None if importance is None else self.leaf(importance.expand_as(weight))
        return fit_grid(
            self.leaf(weight),
            self._format,
            self.layout,
            self.scales or scales,
            counts,
            tensor_scale=fixed.get("tensor_scale"),
        )

    def spread(self, grid: Grid) -> Grid:
        """Expands `grid` to one entry for each weight, for `format.round`.

        Args:
            grid: from `fit`.

        Returns:
            The parts of `format.expand_grid`, each shaped like the stack of matrices.
        """
        tiled = self.layout.tiled_shape(self.shape, self._format.block)
        return {
            key: self.matrices(self.layout.untile(part.expand(tiled), self.shape))
            for key, part in self._format.expand_grid(grid).items()
        }

    def nearest(self, weight: Tensor, mask: Tensor | None = None) -> Solution:
        """Applies `mask` and the `held` one, and rounds to the nearest level if there is a format.

        Args:
            weight: the stack of matrices.
            mask: from `select`, if the goal has a pattern.

        Returns:
            A `Solution` that a solver can return as it is.
        """
        weight = self.holding(weight if mask is None else weight * mask)
        if self.format is None:
            return Solution(weight, mask)
        grid = self.fit(weight, None)
        return Solution(self.format.round(weight, self.spread(grid)), mask, grid)

    @property
    def _format(self) -> Format:
        if self.format is None:
            raise ValueError(
                f"no link quantizes {self.name!r}, so it has no grid. Check goal.format first."
            )
        return self.format


class Solution(NamedTuple):
    """What a solver returns for one layer. It is checked against the goal.

    Attributes:
        weight: the new stack of matrices: zero where pruned, and on the grid if there is one.
        mask: the chosen mask, True where kept. It is required if the goal has a pattern.
        grid: the result of `goal.fit`. If the goal has a format and this is None, the weight is
            rounded to the nearest level for you.

    >>> mask = torch.tensor([[[True, False]]])
    >>> solution = sf.solvers.Solution(torch.ones(1, 1, 2) * mask, mask)
    """

    weight: Tensor
    mask: Tensor | None = None
    grid: Grid | None = None


def across_outputs(blocks: Tensor | None, matrix: Tensor) -> Tensor:
    """`F @ matrix` for a stack of one matrix, where `F` has these diagonal blocks or is the identity."""
    if blocks is None:
        return matrix
    return multiply(blocks, matrix.reshape(len(blocks), -1, matrix.shape[2])).view(matrix.shape)


def zeros_lowest(weight: Tensor, scores: Tensor) -> Tensor:
    """The magnitudes of `scores`, but zero just where the weight is, so that zeros are pruned first."""
    return scores.abs().clamp_min_(torch.finfo(scores.dtype).tiny).mul_(weight.sign().abs_())
