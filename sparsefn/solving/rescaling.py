"""The factors of rescalings: one for each input, which its weights are multiplied by."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.solving.problem import Goal, Statistics

_POWERS = 20
_FLOOR = 0.01  # of a typical input's energy, so that one which was idle is not blown up


def equalize(
    strength: float, weights: list[Tensor], statistics: Statistics, goals: list[Goal]
) -> Tensor:
    """`(rms(x) / rms(w))^(strength / 2)` for each input, relative to the median.

    Values that share a scale get noise in proportion to their energy. So rounding either side costs
    `sum(x^2 / f^2) * sum(w^2 * f^2)`, which by Cauchy-Schwarz is least at strength 1.
    """

    def floored(energy: Tensor) -> Tensor:
        typical = energy.where(energy > 0, torch.nan).nanmedian().nan_to_num(1.0)
        return energy / typical + _FLOOR

    inputs = statistics.gram[0].diagonal()
    columns = torch.stack([weight.square().sum((0, 1)) for weight in weights]).sum(0)
    return (floored(inputs) / floored(columns)) ** (strength / 4)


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
