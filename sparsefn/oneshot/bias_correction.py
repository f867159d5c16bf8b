"""Rounding 8-bit weights so that the mean of each output stays as it was.

Most of what nearest rounding costs at 8 bits is a shift of each output's mean (Nagel et al., 2019).
That is usually taken out of the bias. Here a few weights are rounded the other way instead, so no other
leaf changes, and a layer with no bias gains too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves
from sparsefn.oneshot.observer import Observer
from sparsefn.quantization.weights import require_finite
from sparsefn.solving.problem import Goal, Solution

_SHARE = 1 / 6  # of the samples. A mean needs few


def corrected_layers(
    goals: Mapping[str, Goal], dense: Observer, factors: Leaves
) -> Iterator[tuple[str, Solution]]:
    """Yields the rounded weight of each layer that is a single matrix or convolution of integers.

    Args:
        factors: what a folded BatchNorm multiplies some leaves by, before they are rounded.
    """
    plain = {name: goal for name, goal in goals.items() if _is_plain(goal)}
    probes = {
        name: functools.partial(_moments, len(goal.shape) - 2) for name, goal in plain.items()
    }
    for name, sums in dense.observe(probes, _added, _SHARE).items() if plain else ():
        goal, leaf = plain[name], dense.data.dense(name)
        require_finite(name, leaf)
        factor = upcast(factors[name]) if name in factors else upcast(leaf.new_ones(()))
        weight = goal.matrices(upcast(leaf) * factor)
        if (moments := _by_weight(sums.to(weight), goal)) is not None:
            rounded, _, grid = _rounded(weight, *moments, goal)
            rounded = goal.leaf(rounded) / factor.where(factor != 0, 1.0)
            yield name, Solution(downcast(rounded, leaf.dtype) + 0.0, None, grid)


def _is_plain(goal: Goal) -> bool:
    is_matrix = len(goal.shape) == 2 and goal.layout == Layout(transposed=True)
    has_even_steps = goal.format is not None and goal.format.integer_bits is not None
    return has_even_steps and (is_matrix or goal.layout == Layout())


def _moments(spatial: int, values: Tensor) -> tuple[Tensor, Tensor | None]:
    """For each input feature: how many rows, their sum and the sum of their squares."""
    if values.ndim <= spatial or not values.numel():
        return values, None
    rows = upcast(values).reshape(
        -1, values.shape[-1 - spatial], values.shape[::-1][:spatial].numel()
    )
    sums, squares = rows.sum((0, 2)), torch.linalg.vector_norm(rows, dim=2).square().sum(0)
    return values, torch.stack([torch.full_like(sums, rows[:, 0].numel()), sums, squares])


def _added(first: Tensor, second: Tensor) -> Tensor:
    # A leaf that is multiplied from the left has its features on another axis, of any length.
    return first + second if first.shape == second.shape else first * torch.nan


def _by_weight(sums: Tensor, goal: Goal) -> tuple[Tensor, Tensor] | None:
    """The mean and the variance of what each weight multiplies, or None if they were not seen."""
    outputs, inputs = goal.layout.features(goal.shape)
    groups, astray = divmod(sums.shape[1], inputs)
    if astray or outputs % groups or not sums.isfinite().all():
        return None
    mean, energy = sums[1:] / sums[0]
    moments = torch.stack([mean, (energy - mean.square()).clamp(min=0)]).view(2, 1, groups, inputs)
    moments = moments.repeat_interleave(goal.kernel, 3).repeat_interleave(outputs // groups, 2)
    return moments[0], moments[1]


def _rounded(weight: Tensor, mean: Tensor, variance: Tensor, goal: Goal) -> Solution:
    """Rounds to the nearest level, then moves the codes that cancel each row's mean error cheapest."""
    format = goal.format
    assert format is not None
    grid = goal.fit(weight, None)
    spread = goal.spread(grid)
    levels, step = format.encode(weight, spread), spread["scale"]
    error = format.decode(levels, spread, weight.dtype) - weight
    shift = (error * mean).sum(2, True)
    move = -(shift * mean).sign()
    can_move = (
        (weight != 0) & (levels + move >= format.limits[0]) & (levels + move <= format.limits[1])
    )
    gain = (step * mean.abs()).where(can_move, 0)
    cost = variance * step * (step + 2 * move * error)
    order = (cost / gain).nan_to_num(torch.inf).argsort(dim=2, stable=True)
    gain, cost = gain.gather(2, order), cost.gather(2, order)
    # Each move must lower the row's squared error: `shift^2` plus the variance that rounding adds.
    left = shift.abs() - gain.cumsum(2) + gain
    pays = (gain * (2 * left - gain) > cost).cummin(2).values
    levels += move * torch.zeros_like(pays).scatter_(2, order, pays)
    rounded = format.decode(levels, spread, weight.dtype)
    if goal.scales or not format.has_free_scale or format.block != (1, None, None):
        return Solution(rounded, None, grid)

    # A depthwise filter has too few codes to cancel all of it. Its scale takes the rest.
    def product(first: Tensor, second: Tensor) -> Tensor:
        means = (first * mean).sum(2, True) * (second * mean).sum(2, True)
        return means + (first * second * variance).sum(2, True)

    ratio = (product(rounded, weight) / product(rounded, rounded)).nan_to_num(1.0).clamp(0.98, 1.02)
    grid = {**grid, "scale": grid["scale"] * ratio.view_as(grid["scale"])}
    return Solution(format.decode(levels, goal.spread(grid), weight.dtype), None, grid)
