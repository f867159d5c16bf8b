"""The default solver: refit the weight to the dense model's output, then prune and round it.

With `T` the refitted weight, `H` the damped Hessian of the inputs, and `F` that of the outputs or else
the identity, all of it lowers the trace of `F (W - T) H (W - T)^T`.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.solving import admm, codes
from sparsefn.solving.problem import Goal, Solution, Statistics, zeros_lowest

# Inputs will differ from the calibration's, so each is taken to have this share of noise besides.
_DAMPING = 0.12  # to which the number of inputs over the number of rows is added
_LEAST_DAMPING = 0.01
_MOST_DAMPING = 1.0
_FLOOR = 0.01  # of a typical input's energy, added to each
_POWER_ITERATIONS = 4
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
    hessian, norms = unit_hessian(statistics)
    target = weight * norms
    if statistics.drift is not None:
        pull = _PULL if goal.pattern is None and goal.held is None else 1.0
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
        target.add_(multiply(statistics.drift / norms, inverse), alpha=pull)
    masked = goal.holding(weight)
    mask, kept, solved = _pruned(effort, target, hessian, statistics.output_hessian, masked, goal)
    if goal.format is None:
        return Solution(solved / norms, mask)
    unscaled = hessian * norms * norms.mT
    rounded, grid = codes.quantize(
        solved / norms, unscaled, statistics.output_hessian, kept, goal, effort.polishing
    )
    return Solution(rounded, mask, grid)


def _pruned(
    effort: Effort,
    target: Tensor,
    hessian: Tensor,
    output_hessian: Tensor | None,
    masked: Tensor,
    goal: Goal,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The mask if one is to be chosen, ones where weights survive unless all do, and their values."""
    mask, kept, sizes = None, masked != 0, target.new_ones(())
    has_no_zeros = bool(kept.all())
    if goal.pattern is None and has_no_zeros:
        return None, None, target
    if output_hessian is not None:
        sizes = output_hessian.diagonal(dim1=1, dim2=2).sqrt()[:, :, None]
        output_hessian, sizes = output_hessian / sizes / sizes.mT, sizes.reshape(1, -1, 1)
    solved = target = target * sizes
    if goal.pattern is not None:
        # An output that the batches hardly use may matter elsewhere, so its size counts only by half.
        tempered = sizes.sqrt()

        def select(values: Tensor, share: float) -> Tensor:
            values = values / tempered
            return goal.select(values if has_no_zeros else zeros_lowest(masked, values), share)

        mask, solved = admm.choose_mask(target, hessian, output_hessian, select, effort.choosing)
        kept = kept & mask
    if kept.all():
        return mask, None, solved / sizes
    survivors, iterations = kept.to(target.dtype), effort.fitting if goal.pattern else _FROM_SCRATCH
    solved = admm.fit_kept(target, hessian, output_hessian, survivors, solved, iterations)
    return mask, survivors, solved / sizes


def unit_hessian(statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The damped Hessian of inputs that are scaled to unit norm, and their norms."""
    hessian, rows = statistics.gram, statistics.rows
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    typical = diagonal.where(diagonal > 0, torch.nan).nanmedian(1, True).values.nan_to_num(1.0)
    norms = (diagonal + _FLOOR * typical).sqrt()[:, None]
    unit = hessian / norms / norms.mT
    scarce = (hessian.shape[1] / rows.clamp(min=1)).clamp(max=_MOST_DAMPING)[:, None]
    unit.diagonal(dim1=1, dim2=2).fill_(1)
    unit.diagonal(dim1=1, dim2=2).add_(_LEAST_DAMPING + scarce + _DAMPING * _varying_share(unit))
    return unit, norms


def _varying_share(unit: Tensor) -> Tensor:
    """What the leading eigenvector leaves of each input. That one is mostly the mean, which holds."""
    leading = unit.gather(1, unit.square().sum(2, True).argmax(1, True).expand(-1, 1, len(unit[0])))
    for _ in range(_POWER_ITERATIONS):
        direction = torch.nn.functional.normalize(leading, dim=2)
        leading = direction @ unit
    return (1 - leading.square() / (leading * direction).sum(2, True))[:, 0].clamp(min=0)
