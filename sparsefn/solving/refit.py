"""The default solver: refit the weight to the dense model's output, then prune and round it.

With `H` the damped Hessian and `T` the refitted weight, all of it lowers `(W - T) H (W - T)^T`.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.solving import admm, codes
from sparsefn.solving.problem import Goal, Solution, Statistics, zeros_lowest

_DAMPING = 0.01  # to which the number of inputs over the number of rows is added
_MOST_DAMPING = 1.0
_FLOOR = 0.01  # of a typical input's energy, added to each
_FROM_SCRATCH = 12  # iterations to fit the survivors of a mask that was given
_PULL = 0.8  # of the way to the refitted weight, where it is only rounded


@dataclass(frozen=True)
class Effort:
    """Iterations of choosing a mask and of fitting its survivors, and sweeps over the codes."""

    choosing: int
    fitting: int
    polishing: int


def refit(effort: Effort, weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    """Refits by least squares, chooses the mask by ADMM, and rounds with error feedback."""
    hessian, norms = _unit_hessian(statistics)
    target, masked = weight * norms, goal.holding(weight)
    if statistics.drift is not None:
        pull = _PULL if goal.pattern is None and goal.held is None else 1.0
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
        target.add_(multiply(statistics.drift / norms, inverse), alpha=pull)

    mask, solved, kept = None, target, masked != 0
    if goal.pattern is not None:
        has_no_zeros = bool(kept.all())

        def select(values: Tensor, share: float) -> Tensor:
            return goal.select(values if has_no_zeros else zeros_lowest(masked, values), share)

        mask, solved = admm.choose_mask(target, hessian, select, effort.choosing)
        kept = kept & mask
    survivors = None if kept.all() else kept.to(target.dtype)
    if survivors is not None:
        iterations = effort.fitting if goal.pattern else _FROM_SCRATCH
        solved = admm.fit_kept(target, hessian, survivors, solved, iterations)
    if goal.format is None:
        return Solution(solved / norms, mask)
    unscaled = hessian * norms * norms.mT
    rounded, grid = codes.quantize(solved / norms, unscaled, survivors, goal, effort.polishing)
    return Solution(rounded, mask, grid)


def _unit_hessian(statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The damped Hessian of inputs that are scaled to unit norm, and their norms."""
    hessian, rows = statistics.gram, statistics.rows
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    typical = diagonal.where(diagonal > 0, torch.nan).nanmedian(1, True).values.nan_to_num(1.0)
    norms = (diagonal + _FLOOR * typical).sqrt()[:, None]
    unit = hessian / norms / norms.mT
    scarce = (hessian.shape[1] / rows.clamp(min=1)).clamp(max=_MOST_DAMPING)[:, None]
    unit.diagonal(dim1=1, dim2=2).fill_(1).add_(_DAMPING + scarce)
    return unit, norms
