"""The factors of SmoothQuant and AWQ: one for each input, which its weights are multiplied by."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.solving.problem import Goal, Statistics

_POWERS = 20


def smoothquant(
    strength: float, weights: list[Tensor], statistics: Statistics, goals: list[Goal]
) -> Tensor:
    """`max|x|^strength / max|w|^(1 - strength)`, for each input."""
    assert statistics.sizes is not None
    inputs, largest = statistics.sizes[1, 0], torch.cat(weights, 1).abs().amax((0, 1))
    return (inputs**strength / largest ** (1 - strength)).where((inputs > 0) & (largest > 0), 1.0)


def awq(weights: list[Tensor], statistics: Statistics, goals: list[Goal]) -> Tensor:
    """The power of the inputs' mean magnitudes under which rounding changes the outputs least."""
    assert statistics.sizes is not None
    means = statistics.sizes[0, 0]
    means = means.clamp(min=1e-4 * float(means.mean()) or 1.0)

    def error(factors: Tensor) -> Tensor:
        pairs = zip(weights, goals, strict=True)
        lost = torch.cat([goal.nearest(w * factors).weight / factors - w for w, goal in pairs], 1)
        return multiply(lost, statistics.gram).mul_(lost).sum()

    candidates = [means ** (power / _POWERS) for power in range(_POWERS)]
    return min((c / (c.max() * c.min()).sqrt() for c in candidates), key=lambda c: float(error(c)))
