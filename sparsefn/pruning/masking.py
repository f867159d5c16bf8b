"""From scores to masks: patterns pool them, budgets share out the sparsity, and selection is exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.masks import fast_where
from sparsefn.base.schedules import Number, as_float64
from sparsefn.base.selectors import Selector, partition
from sparsefn.base.sharding import is_sharded, require_unsharded
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import format_names
from sparsefn.pruning.allocation import Allocation, relative_costs
from sparsefn.pruning.budgets import Budget, Pool, Units
from sparsefn.pruning.channels import Coupled
from sparsefn.pruning.groups import Group, Together, grouped
from sparsefn.pruning.patterns import Pattern, Tiling, block
from sparsefn.pruning.removal import Elimination
from sparsefn.pruning.selection import keep_highest, keep_n_of_m
from sparsefn.pruning.sharded import Sharded, keep_highest_across_ranks
from sparsefn.pruning.timeline import Sparsity
from sparsefn.torch_compat.tracing import is_traced


class Ranking(NamedTuple):
    """Scores by leaf name, worked out only when asked for, so that few are in memory at once."""

    of: Callable[[str], Tensor]
    absolute: bool


class Turnover(NamedTuple):
    """Drop a further `share` of what stays, and bring as many units back by `ranking`."""

    share: Tensor
    ranking: Ranking


class Quota(NamedTuple):
    """Groups that share a target and a budget."""

    groups: dict[str, Group]
    target: Sparsity
    keep: tuple[int, int] | None

    @property
    def units(self) -> dict[str, Units]:
        return {name: group.units for name, group in self.groups.items()}


@dataclass(frozen=True)
class MaskRule:
    """Turns scores into masks, by a sparsity, a pattern and a budget."""

    sparsity: Number | Sparsity | Mapping[Selector, Number | Sparsity]
    pattern: Pattern | Mapping[Selector, Pattern]
    budget: Budget
    together: Together
    coupled: Mapping[str, Coupled] | None = None  # in place of patterns and `together`
    allocation: Allocation | None = None  # in place of the budget's pools

    def coupled_within(self, leaves: Container[str]) -> dict[str, Coupled]:
        """The groups of channels that lie wholly in these leaves."""
        groups = (self.coupled or {}).items()
        return {name: group for name, group in groups if all(n in leaves for n in group.members)}

    def tilings(self, weights: Leaves, layouts: dict[str, Layout]) -> dict[str, Tiling]:
        if self.coupled:  # these cut across leaves, so each leaf alone is single weights
            return {n: Pattern().on(n, weight.shape, layouts[n]) for n, weight in weights.items()}
        patterns = {n: pattern for part, pattern in partition(self.pattern, weights) for n in part}
        return {n: patterns[n].on(n, weight.shape, layouts[n]) for n, weight in weights.items()}

    def quotas(self, weights: Leaves, layouts: dict[str, Layout]) -> list[Quota]:
        """Splits the leaves by their sparsity and N:M pattern. Raises if any setting does not fit."""
        coupled: Mapping[str, Any] = self.coupled_within(weights)
        groups = coupled or grouped(self.tilings(weights, layouts), weights, self.together)
        named = {name: weights[name] for name in coupled or weights}
        quotas = []
        for leaves, target in partition(self.sparsity, named):
            by_keep: dict[tuple[int, int] | None, dict[str, Group]] = {}
            for name, group in groups.items():
                if not self.coupled and len({member in leaves for member in group.members}) > 1:
                    raise ValueError(
                        f"{format_names(group.members)} share a mask, so give them one sparsity"
                    )
                if group.first.pattern.function:
                    require_unsharded({name: weights[name]}, "a pattern from a mask function")
                if name in leaves:
                    by_keep.setdefault(group.first.pattern.keep, {})[name] = group
            quotas += [
                Quota(some, _target(some, Sparsity.of(target), keep), keep)
                for keep, some in by_keep.items()
            ]
        if self.allocation:
            require_unsharded(weights, f"the budget {self.budget.name}")
        for quota in () if self.allocation else quotas:
            self.budget.pools(quota.units, quota.target.final)  # it raises if that is out of reach
        return quotas

    def most_lost(self, quota: Quota) -> dict[str, int]:
        """The most units that each group can have lost at the end, whatever their scores."""
        if self.allocation:
            return self.allocation.most_lost
        most = {}
        for limits, share in self.budget.pools(quota.units, quota.target.final):
            for name, limit in limits.items():
                group = quota.groups[name]
                own = math.ceil(float(share) * group.units.number) if len(limits) == 1 else limit
                most[name] = min(own, limit) * group.first.pattern.multiple
        return most

    def masks(
        self,
        weights: Leaves,
        layouts: dict[str, Layout],
        ranking: Ranking,
        level_of: Callable[[Sparsity], Tensor] | None = None,
        turnover: Turnover | None = None,
        eliminations: Mapping[str, Elimination] | None = None,
    ) -> Leaves:
        """Masks at their final sparsities, or at the current ones that `level_of(target)` gives.

        A group that has an elimination loses its units in that order.
        """
        masks: Leaves = {}
        eliminations = eliminations or {}
        sharded = any(map(is_sharded, weights.values()))
        for quota in self.quotas(weights, layouts):
            groups: dict[str, Any] = quota.groups
            if sharded:
                groups = {name: Sharded(group, weights) for name, group in groups.items()}
            final = as_float64(quota.target.final)
            level = final if level_of is None else level_of(quota.target)
            for limits, share in self._pools(quota, level, weights, ranking, eliminations):
                pool = {name: groups[name] for name in limits}
                sparsity, absolute = as_float64(share), ranking.absolute
                if quota.keep:  # every leaf ends at the pattern's own sparsity, whatever the budget
                    sparsity = torch.where(level < final, sparsity.minimum(final), final)
                scores = {n: _unit_scores(group, ranking, weights) for n, group in pool.items()}
                if self.coupled and all(name in eliminations for name in pool):
                    scores = {n: _for_each_weight(eliminations[n], g) for n, g in pool.items()}
                if turnover:
                    scores = _turned_over(pool, scores, absolute, sparsity, turnover)
                    absolute = turnover.ranking.absolute
                if quota.keep and level_of is None:
                    kept = {n: _n_of_m(n, group, scores[n], absolute) for n, group in pool.items()}
                else:
                    kept = _selected(pool, scores, absolute, sparsity, limits)
                for name, group in pool.items():
                    if group.first.pattern.function:
                        # In a shared budget, the ranking has only settled how much this leaf loses.
                        own = sparsity if len(pool) == 1 else 1 - kept[name].double().mean()
                        ranked = scores[name].abs() if absolute else scores[name]
                        kept[name] = _by_function(name, group.first, ranked, own)
                    if name in eliminations:
                        lost = (~kept[name]).sum().to(weights[next(iter(group.members))].device)
                        kept[name] = eliminations[name].kept(lost)
                    spread = group.spread(kept[name])
                    masks |= {n: masks[n] & m if n in masks else m for n, m in spread.items()}
        return {
            n: masks[n] if sharded else masks[n].expand(w.shape).contiguous()
            for n, w in weights.items()
        }

    def _pools(
        self,
        quota: Quota,
        level: Tensor,
        weights: Leaves,
        ranking: Ranking,
        eliminations: Mapping[str, Elimination],
    ) -> Iterator[Pool]:
        if self.allocation is None:
            yield from self.budget.pools(quota.units, level)
            return
        if all(name in eliminations for name in quota.groups):
            costs = {name: eliminations[name].costs for name in quota.groups}
        else:
            groups = quota.groups.items()
            costs = {n: relative_costs(_unit_scores(g, ranking, weights)) for n, g in groups}
        for name, lost in self.allocation.lost(costs, level).items():
            group = quota.groups[name]
            yield Pool({name: group.units.number}, lost / group.number)


def _for_each_weight(elimination: Elimination, group: Group) -> Tensor:
    """Scores that rank in one pool with those of larger or smaller units."""
    return (elimination.costs * (group.number / group.weights)).float()


def _target(groups: dict[str, Group], target: Sparsity, keep: tuple[int, int] | None) -> Sparsity:
    """`target`, which under N:M must be the pattern's own sparsity, and is made exactly that."""
    if keep is None:
        return target
    (n, m), final = keep, target.final
    swept = isinstance(final, Tensor) and is_traced()
    if not swept and not math.isclose(final, 1 - n / m, abs_tol=1e-3):
        raise ValueError(
            f"keeping {n} of {m} makes {format_names(groups)} {1 - n / m:.4g} sparse, not {final}. "
            "Pass that sparsity, or choose another pattern."
        )
    return Sparsity(1 - n / m, target.schedule)


def _by_function(name: str, tiling: Tiling, scores: Tensor, sparsity: Tensor) -> Tensor:
    """The flat mask that the pattern's function gives, called on each matrix of the leaf."""
    assert tiling.pattern.function is not None
    layout, masks = tiling.layout, []
    stored = upcast(scores).reshape(layout.axes(tiling.shape))
    # `quantile` takes neither half precision, nor a share of another dtype or device.
    share = to_device(sparsity.to(stored.dtype), stored.device)
    upright = stored.transpose(1, 2) if layout.transposed else stored
    for matrix in upright.flatten(2).contiguous().unbind():
        mask = tiling.pattern.function(matrix, share)
        if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, matrix.shape):
            raise ValueError(
                f"the pattern's {tiling.pattern.name} must return a bool tensor of shape "
                f"{tuple(matrix.shape)} for {name!r}, which is True where a weight is kept."
            )
        masks.append(mask)
    kept = torch.stack(masks).reshape(upright.shape)
    return (kept.transpose(1, 2) if layout.transposed else kept).flatten() | (sparsity <= 0)


def _unit_scores(group: Group, ranking: Ranking, weights: Leaves | None = None) -> Tensor:
    """Given `weights`, units that are already zero go first, whatever a score makes of them."""
    scores = {name: ranking.of(name) for name in group.members}
    # Selection drops the signs of single weights, with no copy.
    pooled = group.pool(scores, absolute=ranking.absolute and not group.is_elementwise)
    by_least = any(tiling.pattern.rank == "min" for tiling in group.members.values())
    if weights is None or (ranking.absolute and not by_least):
        return pooled
    alive = group.pool(weights, "max", absolute=True)
    if ranking.absolute:
        return fast_where(alive > 0, pooled.abs().clamp(min=torch.finfo(pooled.dtype).tiny), alive)
    return fast_where(alive > 0, pooled, alive - math.inf)  # NaN stays NaN


def _selected(
    pool: dict[str, Group], scores: Leaves, absolute: bool, sparsity: Tensor, limits: dict[str, int]
) -> Leaves:
    """For each group of a pool, which of its units stay."""
    entries, orders = {}, {}
    for name, group in pool.items():
        entries[name], pattern = scores[name], group.first.pattern
        if pattern.keep:
            stays = _n_of_m(name, group, scores[name], absolute)
            if pattern.by_run and len(stays):
                entries[name] = _by_run(group, scores[name], stays, absolute)
            entries[name] = torch.where(stays, math.inf, entries[name])
        if pattern.multiple > 1:  # neighbours in rank stay or go as a bundle
            ranked, orders[name] = scores[name].sort(stable=True)
            entries[name] = ranked.view(-1, pattern.multiple).mean(1)
            if len(pool) == 1:  # rounding to bundles must not empty a layer
                most = 1 - 1 / group.units.number
                sparsity = torch.where(sparsity < 1, sparsity.clamp(max=most), sparsity)
    sizes = [group.units.size for group in pool.values()]
    kept = _highest(pool, entries, sparsity, absolute, sizes, list(limits.values()))
    for name, order in orders.items():
        kept[name] = kept[name].gather(0, order.argsort() // pool[name].first.pattern.multiple)
    return kept


def _highest(
    pool: Any,
    scores: Leaves,
    sparsity: Tensor,
    absolute: bool,
    sizes: list[int],
    limits: list[int] | None,
) -> Leaves:
    if isinstance(next(iter(pool.values())), Sharded):
        return keep_highest_across_ranks(pool, scores, sparsity, absolute, sizes, limits)
    return keep_highest(scores, sparsity, absolute=absolute, sizes=sizes, limits=limits)


def _by_run(group: Group, scores: Tensor, stays: Tensor, absolute: bool) -> Tensor:
    """For each weight, the sum of the scores that its run would lose."""
    first = group.first
    runs = block(1, (first.pattern.keep or (1, 1))[1]).on("", first.shape, first.layout)
    return runs.spread(runs.pool(torch.where(stays, 0, scores), absolute=absolute)).flatten()


def _turned_over(
    pool: dict[str, Group], scores: Leaves, absolute: bool, sparsity: Tensor, turnover: Turnover
) -> Leaves:
    """Scores under which the best units stay, and the rest compete by the rule for regrowth."""
    allowed, lowest = dict(scores), 0.0 if absolute else -math.inf
    for name, group in pool.items():
        if group.first.pattern.keep:
            allowed[name] = scores[name].where(_n_of_m(name, group, scores[name], absolute), lowest)
    sizes = [group.weights // group.number for group in pool.values()]
    deeper = sparsity + turnover.share * (1 - sparsity)
    safe = _highest(pool, allowed, deeper, absolute, sizes, None)
    return {
        n: torch.where(safe[n], math.inf, _unit_scores(g, turnover.ranking))
        for n, g in pool.items()
    }


def _n_of_m(name: str, group: Group, scores: Tensor, absolute: bool) -> Tensor:
    if isinstance(sharded := cast("Any", group), Sharded):
        sharded.require_numbers(name, scores)
    if not len(scores):  # an empty shard
        return scores.bool()
    first = group.first
    n, m = first.pattern.keep or (1, 1)
    _, _, columns, kernel = first.layout.axes(first.shape)
    stride = columns * kernel if first.layout.transposed else kernel
    return keep_n_of_m(name, scores, n, m, stride, absolute)
