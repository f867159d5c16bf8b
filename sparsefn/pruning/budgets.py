"""Budgets: how much each leaf gives up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.schedules import Number, as_float64
from sparsefn.base.validation import format_names, require_within

__all__ = ["Budget", "Pool", "erk", "global_threshold", "owl", "uniform"]


class Units(NamedTuple):
    """What a budget knows of a leaf."""

    number: int
    size: int
    shape: tuple[int, ...]


class Pool(NamedTuple):
    """Leaves that are ranked together: the share they lose, and the most units each may lose."""

    limits: dict[str, int]
    sparsity: Number


@dataclass(frozen=True)
class Budget:
    """`pools(units by leaf, sparsity) -> pools`, which between them hold each leaf once."""

    pools: Callable[[dict[str, Units], Number], list[Pool]]
    name: str = ""  # so that a state knows when its budget has changed


def uniform() -> Budget:
    """The same sparsity in every leaf."""
    return Budget(lambda units, level: [Pool({n: u.number}, level) for n, u in units.items()])


def global_threshold(cap: float | None = None) -> Budget:
    """One ranking over all selected leaves.

    No leaf loses more than the share `cap` of its units. By default each keeps its best unit.
    """
    if cap is not None:
        require_within("cap", cap, 0, 1)

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        limits = {
            name: leaf.number - 1 if cap is None else math.floor(cap * leaf.number + 1e-9)
            for name, leaf in units.items()
        }
        if isinstance(sparsity, (int, float)):
            _require_room(units, limits, sparsity)
        return [Pool(limits, sparsity)]

    return Budget(pools, f"global {cap}")


def erk(power: float = 1.0) -> Budget:
    """Erdos-Renyi-Kernel (Evci et al., 2020): small leaves stay denser.

    A leaf's density is proportional to `(sum of its sizes / their product) ** power`, up to 1.
    """
    require_within("power", power, 0)

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        weights = {name: leaf.number * leaf.size for name, leaf in units.items()}
        ratios = {name: (sum(u.shape) / math.prod(u.shape)) ** power for name, u in units.items()}
        order = sorted(units, key=lambda name: -ratios[name])
        total, grain = sum(weights.values()), min(leaf.size for leaf in units.values())
        kept = total - (as_float64(sparsity) * (total // grain)).round() * grain

        # The densest leaves fill up first. Of the factors that suppose each number of them full,
        # the largest is the true one.
        factors, full, open_ = [], 0, 0.0
        for name in reversed(order):
            full, open_ = full + weights[name], open_ + ratios[name] * weights[name]
            factors.append((kept - (total - full)) / open_)
        factor = torch.stack(factors).amax(0)

        return _exactly(units, {name: 1 - (factor * ratios[name]).clamp(max=1) for name in order})

    return Budget(pools, f"erk {power}")


def owl(outliers: Mapping[str, float], spread: float = 0.05) -> Budget:
    """Layers with more outliers stay denser (Yin et al., 2024). `sf.analysis.outliers` counts them.

    The sparsities of the two extremes are `2 * spread` apart, or less where that would not fit.
    """
    require_within("spread", spread, 0, 0.5)
    low, high = min(outliers.values()), max(outliers.values())

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        if missing := [name for name in units if name not in outliers]:
            raise ValueError(
                f"owl has no outliers for {format_names(missing)}. Give sf.analysis.outliers this selector."
            )
        ranks = {name: (outliers[name] - low) / (high - low or 1) for name in units}
        weights = {name: leaf.number * leaf.size for name, leaf in units.items()}
        total, grain = sum(weights.values()), min(leaf.size for leaf in units.values())
        mean = sum(ranks[name] * weights[name] for name in units) / total
        level = (as_float64(sparsity) * (total // grain)).round() * grain / total
        width = level.minimum((1 - level) / 2).clamp(max=2 * spread)
        return _exactly(units, {name: level - width * (ranks[name] - mean) for name in units})

    return Budget(pools, f"owl {spread} {sorted(outliers.items())}")


def _exactly(units: dict[str, Units], shares: dict[str, Tensor]) -> list[Pool]:
    """What rounding leaves over passes to the next leaf, so that the total is exact."""
    result, owed = [], as_float64(0.0)
    for name, share in shares.items():
        number, size, _ = units[name]
        owed = owed + share * (number * size)
        lost = (owed / size).round().clamp(0, number)
        owed = owed - lost * size
        result.append(Pool({name: number}, lost / number))
    return result


def _require_room(units: dict[str, Units], limits: dict[str, int], sparsity: float) -> None:
    total = sum(leaf.number * leaf.size for leaf in units.values())
    room = sum(limits[name] * leaf.size for name, leaf in units.items())
    size = min(leaf.size for leaf in units.values())
    if round(sparsity * (total // size)) * size > room:
        raise ValueError(
            f"a sparsity of {sparsity} is out of reach: within the cap, {format_names(units)} can lose "
            f"at most {room / total:.4g}. Lower it, or raise global_threshold(cap=...); "
            "cap=1.0 lets a layer be emptied."
        )
