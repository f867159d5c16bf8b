"""Budgets: how much each leaf gives up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.schedules import Number, as_float64
from sparsefn.base.validation import format_names, require_count, require_within

__all__ = [
    "Budget",
    "Pool",
    "erk",
    "flops",
    "global_threshold",
    "latency",
    "owl",
    "parameters",
    "uniform",
]


class Units(NamedTuple):
    """What a budget knows of a leaf: its number of units, the weights in each, and its shape."""

    number: int
    size: int
    shape: tuple[int, ...]

    @property
    def weights(self) -> int:
        return self.number * self.size


class Pool(NamedTuple):
    """Leaves whose units are ranked against each other.

    Attributes:
        limits: by leaf, the most units that it may lose.
        sparsity: the share that these leaves lose between them.

    >>> pool = sf.budgets.Pool({"a.weight": 63, "b.weight": 31}, 0.5)
    """

    limits: dict[str, int]
    sparsity: Number


Resource = Literal["parameters", "flops", "latency"]


class Overall(NamedTuple):
    """The settings of a budget in something that the whole model uses."""

    resource: Resource
    multiple: int | None
    cap: float
    alike: bool | None


@dataclass(frozen=True)
class Budget:
    """How one sparsity is shared out among the leaves. The functions of this module make one.

    Attributes:
        pools: `(units, sparsity) -> pools`, which between them must hold each leaf once. `units`
            gives each leaf's `number` of units, their `size` in weights, and the leaf's `shape`.
        name: tells one budget from another, so that a state knows when its budget has changed.
        overall: `parameters`, `flops` and `latency` set it, and it takes the place of `pools`.

    >>> Pool = sf.budgets.Pool
    >>> shared = sf.budgets.Budget(lambda units, s: [Pool({n: u.number for n, u in units.items()}, s)])
    """

    pools: Callable[[dict[str, Units], Number], list[Pool]]
    name: str = ""
    overall: Overall | None = field(default=None, repr=False)


def uniform() -> Budget:
    """Gives every leaf the same sparsity. This is the default.

    Returns:
        A budget for `sf.prune`.

    >>> params = {"a": torch.ones(10, 10), "b": 2 * torch.ones(10, 10)}
    >>> params, _ = sf.oneshot(sf.prune("*", 0.5, budget=sf.budgets.uniform()), params)
    >>> sf.sparsity(params, "a"), sf.sparsity(params, "b")
    (0.5, 0.5)
    """
    return Budget(lambda units, level: [Pool({n: u.number}, level) for n, u in units.items()])


def global_threshold(cap: float | None = None) -> Budget:
    """Ranks the units of all selected leaves together, and prunes the lowest.

    Args:
        cap: the largest share of its units that a leaf may lose. By default each keeps its best unit.

    Returns:
        A budget for `sf.prune`.

    >>> params = {"a": torch.ones(10, 10), "b": 2 * torch.ones(10, 10)}
    >>> params, _ = sf.oneshot(sf.prune("*", 0.5, budget=sf.budgets.global_threshold(0.8)), params)
    >>> sf.sparsity(params, "a"), sf.sparsity(params, "b")
    (0.8, 0.2)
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
    """Keeps small leaves denser, by the Erdos-Renyi-Kernel rule (Evci et al., 2020).

    A leaf's density is proportional to `(sum of its sizes / their product) ** power`, up to 1.

    Args:
        power: how strongly small leaves are favoured. With 0 all get the same sparsity.

    Returns:
        A budget for `sf.prune`.

    >>> params = {"a": torch.ones(2, 2), "b": 2 * torch.ones(10, 10)}
    >>> params, _ = sf.oneshot(sf.prune("*", 0.5, budget=sf.budgets.erk()), params)
    >>> sf.sparsity(params, "a"), sf.sparsity(params, "b")
    (0.0, 0.52)
    """
    require_within("power", power, 0)

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        ratios = {name: (sum(u.shape) / math.prod(u.shape)) ** power for name, u in units.items()}
        order = sorted(units, key=lambda name: -ratios[name])
        total, lost = _count_weights(units, sparsity)
        kept = total - lost

        # The densest leaves fill up first. Of the factors that suppose each number of them full,
        # the largest is the true one.
        factors, in_full_leaves, demand = [], total, 0.0
        for name in reversed(order):
            in_full_leaves -= units[name].weights
            demand += ratios[name] * units[name].weights
            factors.append((kept - in_full_leaves) / demand)
        factor = torch.stack(factors).amax(0)

        return _exactly(units, {name: 1 - (factor * ratios[name]).clamp(max=1) for name in order})

    return Budget(pools, f"erk {power}")


def owl(outliers: Mapping[str, float], spread: float = 0.05) -> Budget:
    """Keeps layers with more outliers denser (OWL; Yin et al., 2024).

    Args:
        outliers: by leaf, its share of outliers, as `sf.analysis.outliers` measures it.
        spread: half the gap between the sparsest leaf and the densest. It shrinks if it does not fit.

    Returns:
        A budget for `sf.prune`.

    >>> params = {"a": torch.ones(10, 10), "b": 2 * torch.ones(10, 10)}
    >>> params, _ = sf.oneshot(sf.prune("*", 0.5, budget=sf.budgets.owl({"a": 3, "b": 1})), params)
    >>> sf.sparsity(params, "a"), sf.sparsity(params, "b")
    (0.45, 0.55)
    """
    require_within("spread", spread, 0, 0.5)
    low, high = min(outliers.values()), max(outliers.values())

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        if missing := [name for name in units if name not in outliers]:
            raise ValueError(
                f"owl has no outliers for {format_names(missing)}. Give sf.analysis.outliers this selector."
            )
        ranks = {name: (outliers[name] - low) / (high - low or 1) for name in units}
        total, lost = _count_weights(units, sparsity)
        mean = sum(ranks[name] * leaf.weights for name, leaf in units.items()) / total
        level = lost / total
        width = level.minimum((1 - level) / 2).clamp(max=2 * spread)
        return _exactly(units, {name: level - width * (ranks[name] - mean) for name in units})

    return Budget(pools, f"owl {spread} {sorted(outliers.items())}")


def parameters(
    *, multiple: int | None = None, cap: float = 0.9, alike: bool | None = None
) -> Budget:
    """Removes that share of the whole model's parameters, from the groups where it costs least.

    With calibration data the solver measures those costs. Otherwise they come from the scores.

    Args:
        multiple: each group keeps a multiple of this many channels. By default that is 4 to 64, and
            grows with the group's size.
        cap: the largest share of its units that a group may lose.
        alike: keep a shape that a config of transformers can describe, so that layers of one kind
            have one size. By default this holds for a model of transformers.

    Returns:
        A budget for `sf.prune` on the groups of `sf.channels`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> groups = sf.channels(model, torch.randn(1, 4))
    >>> tx = sf.prune(groups, 0.5, budget=sf.budgets.parameters())
    >>> sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))), groups)[0].out_features
    3
    """
    return _overall(Overall("parameters", multiple, cap, alike))


def flops(*, multiple: int | None = None, cap: float = 0.9, alike: bool | None = None) -> Budget:
    """Removes that share of the whole model's FLOPs, from the groups where it costs least.

    It counts the products of layers and of attention, on the example that `sf.channels` was given.

    Args:
        multiple: as in `parameters`.
        cap: as in `parameters`.
        alike: as in `parameters`.

    Returns:
        A budget for `sf.prune` on the groups of `sf.channels`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> groups = sf.channels(model, torch.randn(1, 4))
    >>> tx = sf.prune(groups, 0.5, budget=sf.budgets.flops())
    >>> sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))), groups)[0].out_features
    4
    """
    return _overall(Overall("flops", multiple, cap, alike))


def latency(*, multiple: int | None = None, cap: float = 0.9, alike: bool | None = None) -> Budget:
    """Removes that share of the whole model's time, from the groups where it costs least.

    It times the model and a few narrower copies in eager PyTorch, on the model's device and on the
    example that `sf.channels` was given. Timings vary, and so may the sizes from run to run.

    Args:
        multiple: as in `parameters`.
        cap: as in `parameters`.
        alike: as in `parameters`.

    Returns:
        A budget for `sf.prune` on the groups of `sf.channels`.

    >>> budget = sf.budgets.latency(multiple=16)
    """
    return _overall(Overall("latency", multiple, cap, alike))


def _overall(settings: Overall) -> Budget:
    require_within("cap", settings.cap, 0, 1)
    if settings.multiple is not None:
        require_count("multiple", settings.multiple, least=1)

    def pools(units: dict[str, Units], sparsity: Number) -> list[Pool]:
        raise ValueError(
            f"a budget in {settings.resource} removes whole channels, so it needs their groups: "
            "sf.prune(sf.channels(model, example), ...). For single weights, use global_threshold()."
        )

    return Budget(pools, " ".join(map(str, settings)), settings)


def _count_weights(units: dict[str, Units], sparsity: Number) -> tuple[int, Tensor]:
    """The number of weights, and how many to remove, as a multiple of the smallest unit."""
    total = sum(leaf.weights for leaf in units.values())
    smallest = min(leaf.size for leaf in units.values())
    return total, (as_float64(sparsity) * (total // smallest)).round() * smallest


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
