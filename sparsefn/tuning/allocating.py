"""Choosing one option for each layer, as an integer program (a multiple-choice knapsack)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional


def allocate(errors: Tensor, costs: Tensor, budget: float) -> list[int]:
    """Returns the option of each layer that gives the least total error at a total cost within `budget`.

    `errors` and `costs` are `[layer, option]`. If nothing fits, each layer gets its cheapest option.
    """
    solver = import_optional("scipy.optimize", "analysis")
    sparse = import_optional("scipy.sparse", "analysis")
    cheapest = (costs + 1e-9 * costs.abs().max() * errors / errors.max().clamp(min=1e-300)).argmin(
        1
    )
    extra = costs - costs.amin(1, keepdim=True)
    spare = budget - float(costs.amin(1).sum())
    if spare <= 0:
        return cheapest.tolist()
    layers, options = errors.shape
    # Both are scaled to about one, where the solver's tolerances make sense.
    excess = errors - errors.amin(1, keepdim=True)
    even = extra.where(
        extra <= spare * extra.amax(1, keepdim=True) / extra.amax(1).sum(), -1
    ).argmax(1, True)
    unit = float(excess.gather(1, even).mean()) or 1.0
    result = solver.milp(
        (excess / unit).clamp(max=1e7).flatten().numpy(),
        constraints=[
            solver.LinearConstraint(sparse.kron(sparse.eye(layers), np.ones((1, options))), 1, 1),
            solver.LinearConstraint(
                (extra / spare * layers).flatten().numpy()[None], ub=layers * (1 - 1e-6)
            ),
        ],
        integrality=1,
        bounds=solver.Bounds(0, 1),
        options={"mip_rel_gap": 1e-3, "node_limit": 200},  # no time limit: the result must repeat
    )
    if result.x is None:
        return cheapest.tolist()
    choice = torch.from_numpy(result.x).view(layers, options).argmax(1)
    if (over := float(extra.gather(1, choice[:, None]).sum()) - spare) > 0:  # by its tolerances
        return allocate(errors, costs, budget - 2 * over - 1e-4 * spare)
    return choice.tolist()
