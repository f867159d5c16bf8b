"""Ranking whole inputs by what their removal costs once the layers that read them are refitted.

This is the Optimal Brain Surgeon on groups of columns (Kurtic et al., 2023, arXiv:2302.04089). With
`H` the Hessian of a layer's inputs, removing the columns `S` costs the trace of
`W_S inverse(inverse(H)_SS) W_S^T`. Units go one at a time, and each removal updates `W` and the inverse
exactly, so of two units that say the same only one is cheap.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.pruning.removal import Elimination
from sparsefn.solving.problem import Statistics
from sparsefn.solving.refit import unit_hessian

# Units go in rounds, each chosen among the cheapest few. So the whole inverse is rarely updated.
_ROUNDS, _LARGEST_ROUND, _CANDIDATES = 12, 64, 2
_LEAST_DAMPING = 0.003


class Reader(NamedTuple):
    """A stack of matrices, of which each unit feeds `size` columns.

    Attributes:
        weight: `[matrices, units * size, outputs]`, scaled so that squared errors are costs.
        inverse: those columns' part of the inverse Hessian.
    """

    weight: Tensor
    inverse: Tensor
    size: int

    @staticmethod
    def of(weight: Tensor, inverse: Tensor, units: Tensor, number: int) -> Reader:
        """From `[matrices, outputs, inputs]`, and each input's unit or else -1.

        Units with fewer columns than the others get idle ones, which cost nothing.
        """
        own = (units >= 0).nonzero()[:, 0]
        own = own[units[own].argsort(stable=True)]
        counts = units[own].bincount(minlength=number)
        is_real = (torch.arange(int(counts.max()), device=own.device) < counts[:, None]).flatten()
        columns = torch.full_like(is_real, len(units), dtype=own.dtype).masked_scatter(is_real, own)
        if not is_real.all():
            weight, inverse = F.pad(weight, (0, 1)), F.pad(inverse, (0, 1, 0, 1))
        columns = columns.to(weight.device)
        inverse = inverse.index_select(1, columns).index_select(2, columns)
        inverse.diagonal(dim1=1, dim2=2).add_(~is_real.to(weight.device))
        return Reader(weight.mT.index_select(1, columns), inverse, len(columns) // number)

    @staticmethod
    def of_costs(costs: Tensor) -> Reader:
        """One whose units cost so much each, whatever else has gone."""
        identity = torch.eye(len(costs), dtype=costs.dtype, device=costs.device)
        return Reader(costs.clamp(min=0).sqrt()[None, :, None], identity[None], 1)

    def costs(self) -> Tensor:
        """Of removing each unit alone."""
        weight, inverse, size = self
        if size == 1:
            return torch.sum(torch.linalg.vecdot(weight, weight) / inverse.diagonal(0, 1, 2), 0)
        by_unit = weight.unflatten(1, (-1, size))
        blocks = inverse.unflatten(1, (-1, size)).unflatten(3, (-1, size)).diagonal(dim1=1, dim2=3)
        solved = torch.linalg.solve(blocks.movedim(3, 1), by_unit @ by_unit.mT)
        return torch.sum(solved.diagonal(0, 2, 3), (0, 2))

    def among(self, units: Tensor) -> Reader:
        """The same, where only these units may go."""
        columns = self._columns(units)
        inverse = self.inverse.index_select(1, columns).index_select(2, columns)
        return Reader(self.weight.index_select(1, columns), inverse, self.size)

    def without(self, gone: Tensor, staying: Tensor) -> Reader:
        """The refitted reader of the `staying` units."""
        columns, rest = self._columns(gone), self.among(staying)
        rows = self.inverse.index_select(1, columns)
        root = torch.linalg.cholesky(rows.index_select(2, columns))
        coupling, lost = (
            torch.linalg.solve_triangular(root, part, upper=False)
            for part in (rows.index_select(2, self._columns(staying)), self.weight[:, columns])
        )
        rest.inverse.sub_(multiply(coupling.mT, coupling))
        rest.weight.sub_(multiply(coupling.mT, lost))
        return rest

    def _columns(self, units: Tensor) -> Tensor:
        if self.size == 1:
            return units
        return (units[:, None] * self.size + torch.arange(self.size, device=units.device)).flatten()


def inverse_hessian(statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The damped inverse for inputs that are scaled to unit norm, and their norms.

    Each input is damped only for the part of it that the others do not explain. So a copy of another
    can go at no cost, and one that is hard to predict is not fitted to the calibration's noise.
    """
    hessian, norms = unit_hessian(statistics)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    damping, inverse = diagonal - 1, torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    unexplained = (1 / inverse.diagonal(dim1=1, dim2=2) - damping).clamp(0, 1)
    diagonal.copy_(1 + _LEAST_DAMPING + damping * unexplained)
    return torch.cholesky_inverse(torch.linalg.cholesky(hessian)), norms


def eliminate(readers: Sequence[Reader], count: int) -> Elimination:
    """Removes `count` units greedily, each time the one that costs all its readers least."""
    number = readers[0].weight.shape[1] // readers[0].size
    order, costs = _greedy(readers, count, min(_LARGEST_ROUND, max(1, number // _ROUNDS)))
    costs = F.pad(costs.cpu().double().cummax(0).values, (0, number - len(costs)), value=torch.inf)
    return Elimination(order.cpu(), costs)


def _greedy(readers: Sequence[Reader], count: int, at_once: int) -> tuple[Tensor, Tensor]:
    """All units, with the `count` that go first, and the costs of those."""
    alone = _costs(readers)
    left, order, costs = torch.arange(len(alone), device=alone.device), [], [alone[:0]]
    while count:
        ranked, step = alone.argsort(stable=True), min(at_once, count)
        paid = alone[ranked[:1]]
        if step > 1:
            few = ranked[: _CANDIDATES * step]
            within, paid = _greedy([reader.among(few) for reader in readers], step, 1)
            ranked = torch.cat([few[within], ranked[len(few) :]])
        gone, staying, count = ranked[:step], ranked[step:], count - step
        order.append(left[gone])
        costs.append(paid)
        left, alone = left[staying], alone[staying]
        if count:
            readers = [reader.without(gone, staying) for reader in readers]
            alone = _costs(readers)
    return torch.cat([*order, left]), torch.cat(costs)


def _costs(readers: Sequence[Reader]) -> Tensor:
    return torch.stack([reader.costs() for reader in readers]).sum(0)
