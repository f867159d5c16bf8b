"""Leaves that share one mask. Most groups are a single leaf."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import format_names
from sparsefn.pruning.budgets import Units
from sparsefn.pruning.patterns import Rank, Tiling

Together: TypeAlias = "Sequence[Selector] | Callable[[str], Hashable]"


@dataclass(frozen=True)
class Group:
    """The `i`-th unit of each member goes with the `i`-th of the others.

    A member with a multiple of the units, such as packed query, key and value, repeats the mask.
    """

    members: dict[str, Tiling]

    @property
    def first(self) -> Tiling:
        return next(iter(self.members.values()))

    @property
    def number(self) -> int:
        return min(math.prod(tiling.grid) for tiling in self.members.values())

    @property
    def weights(self) -> int:
        return sum(math.prod(tiling.shape) for tiling in self.members.values())

    @property
    def units(self) -> Units:
        """What a budget hands out: single units, or bundles if a multiple must stay."""
        bundles = self.number // self.first.pattern.multiple
        return Units(bundles, self.weights // bundles, self.first.shape)

    @property
    def is_elementwise(self) -> bool:
        return self.units.size == 1

    def pool(self, scores: Leaves, rank: Rank | None = None, absolute: bool = False) -> Tensor:
        """One score for each unit, flat. Members count in proportion to their weights."""
        parts = [
            tiling.pool(scores[n], rank, absolute).reshape(-1) for n, tiling in self.members.items()
        ]
        if len(parts) == 1:
            return parts[0]
        shares = [math.prod(tiling.shape) / self.weights for tiling in self.members.values()]
        means = [
            part.view(-1, self.number).mean(0) * s for part, s in zip(parts, shares, strict=True)
        ]
        return sum(means[1:], means[0])

    def spread(self, kept: Tensor) -> Leaves:
        """Each member's mask, from the mask of the units."""
        if len(self.members) == 1:
            return {name: tiling.spread(kept) for name, tiling in self.members.items()}
        return {
            name: tiling.spread(kept.repeat(math.prod(tiling.grid) // self.number))
            for name, tiling in self.members.items()
        }


def grouped(tilings: dict[str, Tiling], weights: Leaves, together: Together) -> dict[str, Group]:
    """The groups, each under the name of its first member."""
    keys: dict[str, Hashable] = {}
    if callable(together):
        keys = {name: ("shared", key) for name in weights if (key := together(name)) is not None}
    else:
        for index, where in enumerate(together):
            names = select(where, weights)
            if len(names) == 1:
                raise ValueError(
                    f"the entry {where!r} of together= has only {format_names(names)}. Each entry is one "
                    "group of the pruned leaves: together=[['a', 'b']]."
                )
            if twice := [name for name in names if name in keys]:
                raise ValueError(
                    f"{format_names(twice)} are in two entries of together=. Join those entries."
                )
            keys.update(dict.fromkeys(names, index))
    members: dict[Hashable, dict[str, Tiling]] = {}
    for name, tiling in tilings.items():
        members.setdefault(keys.get(name, name), {})[name] = tiling
    return {next(iter(group)): _checked(Group(group)) for group in members.values()}


def _checked(group: Group) -> Group:
    first = group.first
    for name, tiling in group.members.items():
        single = any(p.cut is None or p.function for p in (tiling.pattern, first.pattern))
        if (
            math.prod(tiling.grid) % group.number
            or (tiling.pattern.keep, tiling.pattern.multiple, tiling.pattern.function)
            != (first.pattern.keep, first.pattern.multiple, first.pattern.function)
            or (single and (tiling.grid, tiling.layout) != (first.grid, first.layout))
        ):
            raise ValueError(
                f"{format_names(group.members)} cannot share a mask: {name!r}, with "
                f"{math.prod(tiling.grid)} units, does not line up with the others. "
                "Give them patterns with equal numbers of units, or take it out of together=."
            )
    return group
