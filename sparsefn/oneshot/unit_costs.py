"""One pass of the dense model, in which each group's units are ranked by what their removal costs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.base.progress import progress
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.sensitivities import sensitivities
from sparsefn.pruning.channels import Coupled, Cut
from sparsefn.pruning.removal import Elimination
from sparsefn.quantization.weights import require_finite
from sparsefn.solving.constants import centered
from sparsefn.solving.elimination import Reader, eliminate, inverse_hessian
from sparsefn.solving.problem import Goal, Statistics, across_outputs
from sparsefn.solving.solvers import Solver


def eliminations(
    groups: Mapping[str, Coupled],
    most: Mapping[str, int],
    layers: Mapping[str, Goal],
    biased: Collection[str],
    data: Calibration,
    solver: Solver,
) -> dict[str, Elimination]:
    """For each group that one of `layers` can tell about.

    A group is judged at the layers that read it. One that has no readers is judged at its writers,
    by how much the outputs vary that it would lose.

    Args:
        most: how many units of each group to rank.
        biased: the layers whose bias will take the constant part of an error.
    """
    cuts = {name: _judged_at(group, layers) for name, group in groups.items()}
    goals = {cut.leaf: layers[cut.leaf] for own in cuts.values() for cut in own}
    if not goals:
        return {}
    of_outputs = sensitivities(data, goals)
    means = [float(blocks.diagonal(dim1=1, dim2=2).mean()) for blocks in of_outputs.values()]
    faint = torch.full((1, 1, 1), min(means)) if means else None
    runner = replace(data.runner(), rough=solver.evens_rows)
    seen = layer_statistics(data, goals, runner, evens_rows=solver.evens_rows, means=bool(biased))
    readers: dict[str, list[Reader]] = {name: [] for name in groups}
    found = {}
    for goal, weight, statistics in progress(seen, "Ranking channels", len(goals)):
        require_finite(goal.name, weight)
        statistics = centered(statistics) if goal.name in biased else statistics
        blocks = of_outputs.pop(goal.name, faint)
        for name, own in cuts.items():
            if cut := next((cut for cut in own if cut.leaf == goal.name), None):
                own.remove(cut)
                readers[name] += _readers(
                    cut, groups[name].number, goal, weight, statistics, blocks
                )
                if not own:  # so its Hessians need not wait for the others
                    found[name] = eliminate(readers.pop(name), most[name])
    return found | {name: eliminate(some, most[name]) for name, some in readers.items() if some}


def _judged_at(group: Coupled, layers: Collection[str]) -> list[Cut]:
    role = "reads" if any(cut.role == "reads" for cut in group.cuts) else "writes"
    return [cut for cut in group.cuts if cut.role == role and cut.leaf in layers]


def _readers(
    cut: Cut, number: int, goal: Goal, weight: Tensor, statistics: Statistics, blocks: Tensor | None
) -> Iterator[Reader]:
    along = cut.units.int().view(-1, *[1] * (len(cut.shape) - cut.axis - 1))
    units = goal.matrices(along.expand(cut.shape))
    if cut.role == "writes":
        weight = _weighted(weight, statistics, blocks, alone=True)
        costs = _energies(weight, statistics).flatten()
        own = units[:, :, 0].flatten().to(costs.device)
        yield Reader.of_costs(costs.new_zeros(number).index_add_(0, own, costs))
        return
    inverse, norms = inverse_hessian(statistics)
    weight = _weighted(weight, statistics, blocks, alone=len(weight) > 1) * norms
    units = units[:, 0].long()
    step = len(units) if (units == units[0]).all() else 1
    for part, own, first in zip(
        weight.split(step), inverse.split(step), units[::step], strict=True
    ):
        if (first >= 0).any():
            yield Reader.of(part, own, first, number)


def _weighted(weight: Tensor, statistics: Statistics, blocks: Tensor | None, alone: bool) -> Tensor:
    """`weight`, so that its squared errors estimate the model's. With no blocks they are relative.

    If `alone`, outputs are not mixed.
    """
    if blocks is None:
        return weight / _energies(weight, statistics).sum().sqrt().clamp(min=1e-30)
    blocks, (stack, outputs, _) = blocks.to(weight), weight.shape
    energy, rows = blocks.diagonal(dim1=1, dim2=2).flatten(), statistics.rows.sum().clamp(min=1)
    if len(energy) == outputs and not alone:
        return across_outputs(torch.linalg.cholesky(blocks / rows).mT, weight)
    if len(energy) == stack * outputs:  # the groups of a convolution
        return weight * (energy * stack / rows).sqrt().view(stack, outputs, 1)
    return weight * ((energy if len(energy) == outputs else energy.mean()) / rows).sqrt().view(
        -1, 1
    )


def _energies(weight: Tensor, statistics: Statistics) -> Tensor:
    """The sum of each output's squares."""
    return torch.linalg.vecdot(multiply(weight, statistics.gram), weight)  # type: ignore[no-any-return]
