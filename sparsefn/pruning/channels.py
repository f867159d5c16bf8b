"""Channels that must go together: a selector that brings its own pattern."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.masks import intersect_masks
from sparsefn.base.selectors import Weights
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves
from sparsefn.pruning.budgets import Units
from sparsefn.pruning.patterns import Pattern, Rank, filters

Role = Literal["writes", "reads", "follows", "gain", "buffer"]


class Cut(NamedTuple):
    """Where a group's units lie in one tensor.

    Attributes:
        units: for each index along `axis`, its unit, or -1 if it is another group's.
        role: a layer's outputs or its inputs, a bias or a norm, or statistics, which no mask covers.
            A gain multiplies a quotient by the mean over the channels, and shrinks with their number.
    """

    leaf: str
    shape: tuple[int, ...]
    axis: int
    units: Tensor
    role: Role

    def along(self, flags: Tensor, others: bool) -> Tensor:
        """Each index's flag, from its unit's."""
        return torch.cat([flags, flags.new_full((1,), others)])[self.units.to(flags.device)]

    def rows(self, values: Tensor) -> Tensor:
        """`values` as `[before, axis, after]`."""
        return values.reshape(math.prod(self.shape[: self.axis]), self.shape[self.axis], -1)


@dataclass(frozen=True, eq=False)
class Coupled:
    """`number` units, each a channel or a head, and all the slices that go with each.

    It has the methods of a `Group`, so a pruner treats both alike.

    Attributes:
        normed: a norm takes statistics across them, so a unit matters even when nothing reads it.
        residual: they are a transformer's residual stream, or the width of an embedding.
    """

    number: int
    cuts: tuple[Cut, ...]
    normed: bool = False
    residual: bool = False
    pattern: Pattern = field(default_factory=Pattern)
    weights: int = field(init=False)
    _masked: tuple[Cut, ...] = field(init=False, repr=False)
    _sizes: Tensor = field(init=False, repr=False)
    is_elementwise = False

    @property
    def members(self) -> dict[str, Coupled]:
        return {cut.leaf: self for cut in self._masked}

    @property
    def first(self) -> Coupled:
        return self

    @property
    def units(self) -> Units:
        bundles = self.number // self.pattern.multiple
        return Units(bundles, self.weights // bundles, self.cuts[0].shape)

    def __post_init__(self) -> None:
        masked = tuple(cut for cut in self.cuts if cut.role != "buffer")
        counts = [
            torch.bincount(cut.units + 1, minlength=self.number + 1)[1:]
            * (math.prod(cut.shape) // cut.shape[cut.axis])
            for cut in masked
        ]
        sizes = torch.stack(counts).sum(0)
        vars(self).update(_masked=masked, _sizes=sizes, weights=int(sizes.sum()))

    def pool(self, scores: Leaves, rank: Rank | None = None, absolute: bool = False) -> Tensor:
        """One score for each unit, over all of its slices."""
        rank = rank or (self.pattern.rank if self.pattern.cut else "l2")
        summed = rank in ("l2", "mean")
        reduction = "sum" if summed else f"a{rank}"
        reduce = getattr(torch, reduction)
        parts, index = [], []
        for cut in self._masked:
            rows = upcast(cut.rows(scores[cut.leaf]))
            if rank == "l2":  # signed squares, so that a negative score still ranks below zero
                rows = rows * (rows if absolute else rows.abs())
            elif absolute:
                rows = rows.abs()
            parts.append(reduce(reduce(rows, 0) if len(rows) > 1 else rows[0], 1))
            index.append(cut.units + 1)
        values = torch.cat(parts)
        units = torch.cat(index).to(values.device)
        blank = values.new_zeros(self.number + 1)  # the first entry takes other groups' slices
        pooled = blank.scatter_reduce(0, units, values, reduction, include_self=False)[1:]
        pooled = pooled / self._sizes.to(values.device) if summed else pooled
        return pooled.abs().sqrt().copysign(pooled) if rank == "l2" else pooled

    def kept_in(self, masks: Leaves) -> Tensor:
        """Which units have any weight that `masks` keep, on the CPU."""
        counts = torch.zeros(self.number + 1, device="cpu")
        for cut in self._masked:
            used = cut.rows(masks[cut.leaf].view(torch.uint8)).amax(0).amax(1)
            counts.index_add_(0, cut.units + 1, used.cpu().float())
        return counts[1:] > 0

    def spread(self, kept: Tensor) -> Leaves:
        """Each member's mask, with length 1 on the axes along which it does not vary."""
        masks: Leaves = {}
        for cut in self._masked:
            flags = cut.along(kept, True).view(-1, *[1] * (len(cut.shape) - cut.axis - 1))
            masks = intersect_masks(masks, {cut.leaf: flags})
        return masks


Kept = Mapping[Coupled, Tensor]
"""For some groups, which of their units stay."""


class Narrowing(NamedTuple):
    """A model, and what a budget may ask about narrower ones.

    Attributes:
        cut: makes a narrower copy.
        is_described: whether a config of transformers can describe that copy.
    """

    model: nn.Module
    cut: Callable[[Kept], nn.Module]
    is_described: Callable[[Kept], bool]


class Channels(Weights):
    """What `sf.channels` returns. As a mapping it names every leaf that loses slices.

    Attributes:
        groups: each group of channels, under the name of the first layer that writes it.
        skipped: for each layer whose outputs are left alone, the reason.
        example: the batch on which they were found.
        narrowing: the model that they were found in.
    """

    def __init__(
        self,
        groups: Mapping[str, Coupled],
        layouts: Mapping[str, Layout],
        skipped: Mapping[str, str],
        example: Any,
        narrowing: Narrowing,
    ) -> None:
        leaves = (name for group in groups.values() for name in group.members)
        super().__init__({name: layouts.get(name, Layout()) for name in leaves})
        self.groups, self.skipped, self.example = dict(groups), dict(skipped), example
        self.narrowing = narrowing

    def table(self) -> Table:
        rows = {
            name: {"units": group.number, "leaves": len(group.members)}
            for name, group in self.groups.items()
        }
        return Table(rows | {n: {"left_alone": why} for n, why in self.skipped.items()}, "Channels")

    def __repr__(self) -> str:
        return repr(self.table())


def coupled(where: object, pattern: object, together: object) -> dict[str, Coupled] | None:
    """The groups that `where` brings, with the rank and the multiple of `pattern`."""
    if isinstance(where, list | tuple) and any(isinstance(part, Channels) for part in where):
        raise ValueError(
            "the groups of sf.channels cannot be in a list. Give them their own sf.prune."
        )
    if not isinstance(where, Channels):
        return None
    if (
        together
        or not isinstance(pattern, Pattern)
        or pattern.keep
        or pattern.name not in ("", filters().name)
    ):
        raise ValueError(
            "the groups of sf.channels bring their own pattern. Leave out together= and pattern=, "
            "or pass sf.patterns.filters(rank=..., multiple=...)."
        )
    return {
        name: replace(
            group, pattern=replace(pattern, multiple=math.gcd(pattern.multiple, group.number))
        )
        for name, group in where.groups.items()
    }
