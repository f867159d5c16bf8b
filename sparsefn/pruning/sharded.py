"""Choosing masks over DTensors: each rank scores its own units, and the ranks exchange only histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.collectives import all_reduce
from sparsefn.base.dtypes import upcast
from sparsefn.base.sharding import Shard, gather_full, is_sharded, shard_like, sides_of
from sparsefn.base.trees import Leaves
from sparsefn.pruning.groups import Group
from sparsefn.pruning.patterns import Rank, Tiling
from sparsefn.pruning.selection import keep_highest, refuse_nan, within_limits

_DIGIT = 11  # bits of a score that one reduction settles


class Sharded:
    """Serves as a `Group` does, on this rank's units.

    A leaf whose shards cut through its units is gathered along that axis, one leaf at a time. So are
    leaves that share a mask.
    """

    def __init__(self, group: Any, weights: Leaves) -> None:
        self.leaves = {name: weights[name] for name in group.members}
        self.number, self.weights, self.units = group.number, group.weights, group.units
        self.members, self.first = group.members, group.first
        self.is_elementwise = group.is_elementwise
        self.part: Shard | None = None
        self.own: Any = group  # this rank's units, or None if it has none
        self.sides: Any = None
        name, *others = group.members
        if isinstance(group, Group) and not others and is_sharded(weights[name]):
            self.sides, keep = _sides(group.first), group.first.pattern.keep
            runs = keep and sides_of(group.first.shape, group.first.layout, (1, keep[1], 1))
            self.part = Shard.of(weights[name], runs or self.sides)
            if all(place.is_replicate() for place in self.part.placements):
                self.sides = None
            self.own = None
            if all(self.part.shape):
                layout = self.part.layout(group.first.layout)
                self.first = group.first.pattern.on(name, self.part.shape, layout)
                self.own = Group({name: self.first})

    def pool(self, scores: Leaves, rank: Rank | None = None, absolute: bool = False) -> Tensor:
        take = gather_full if self.part is None else self.part.take
        own = {name: take(scores[name]) for name in self.members}
        if self.own is None:
            return upcast(next(iter(own.values()))).flatten()
        pooled: Tensor = self.own.pool(own, rank, absolute)
        return pooled

    def require_numbers(self, name: str, scores: Tensor) -> None:
        """If one rank must refuse its scores, all do."""
        if self.part is not None and all_reduce(scores.isnan().sum(), self.part.groups):
            refuse_nan(name)

    def spread(self, kept: Tensor) -> Leaves:
        if self.part is None:
            masks = self.own.spread(kept)
            return {
                n: shard_like(masks[n].expand(leaf.shape).contiguous(), leaf)
                for n, leaf in self.leaves.items()
            }
        (name,) = self.members
        mask = kept.view(self.part.shape) if self.own is None else self.own.spread(kept)[name]
        return {name: self.part.give(mask)}

    def positions(self, own: Tensor) -> Tensor:
        """Where these of this rank's units stand among all of the group's."""
        if self.part is None or self.own is None or self.sides is None:
            return own
        positions = torch.zeros_like(own)
        stride = 1
        axes = list(zip(self.part.indices, self.sides, self.part.leaf.shape, strict=True))
        for indices, side, size in reversed(axes):
            units = (indices[::side] // side).to(own.device)
            positions, own = positions + stride * units[own % len(units)], own // len(units)
            stride *= -(-size // side)
        return positions


def keep_highest_across_ranks(
    pool: dict[str, Sharded],
    scores: Leaves,
    sparsity: Tensor,
    absolute: bool,
    sizes: Sequence[int],
    limits: Sequence[int] | None,
) -> Leaves:
    """As `keep_highest`, with the same masks."""
    groups, values = list(pool.values()), [upcast(scores[name].detach()) for name in pool]
    meshes = {group.part.leaf.device_mesh for group in groups if group.part}
    if not meshes:  # every rank has all the scores
        return keep_highest(scores, sparsity, absolute=absolute, sizes=sizes, limits=limits)
    if len(meshes) > 1:
        raise ValueError(
            f"{next(iter(pool))!r} is ranked with leaves on other meshes. Give each mesh its own pruner."
        )
    (mesh,), wide = meshes, any(x.dtype == torch.float64 for x in values)
    ranks = mesh.get_all_groups()
    # Of the ranks that hold the same units, only one counts them.
    counts = [g.part.counts if g.part else not any(mesh.get_coordinate()) for g in groups]
    lengths = [
        g.number if g.part and g.sides else len(x) for g, x in zip(groups, values, strict=True)
    ]

    def summed(flags: list[Tensor], among: Sequence[int]) -> list[int]:
        own = [x.count_nonzero() * counts[at] for x, at in zip(flags, among, strict=True)]
        return list(all_reduce(torch.stack(own), ranks).tolist())

    nans = summed([x.isnan() for x in values], range(len(pool)))
    for name, count in zip(pool, nans, strict=True):
        if count:
            refuse_nan(name)

    def drop(among: list[int], weights: list[int], goal: float) -> list[Tensor]:
        keys = [_ordered(values[at].double() if wide else values[at], absolute) for at in among]
        counted = [weight * counts[at] for at, weight in zip(among, weights, strict=True)]
        last, below, _ = _radix_select(keys, counted, math.floor(goal), 8 * keys[0].itemsize, ranks)
        masks = [key >= last for key in keys]
        if goal > below:  # some of the equal scores go: those that come first
            equal = [(key == last).nonzero()[:, 0] for key in keys]
            starts = [sum(lengths[:at]) for at in among]
            positions = [
                groups[at].positions(own) + start
                for at, own, start in zip(among, equal, starts, strict=True)
            ]
            bits = sum(lengths).bit_length() + 1
            place, before, size = _radix_select(
                positions, counted, math.floor(goal) - below, bits, ranks
            )
            goes = 2 * (below + before) + size < math.ceil(2 * goal)  # to the nearest unit
            for mask, own, where in zip(masks, equal, positions, strict=True):
                mask[own[where < place + goes]] = False
        return masks

    def lost(among: list[int], masks: list[Tensor]) -> list[int]:
        return summed([~mask for mask in masks], among)

    most = list(limits or lengths)
    found = within_limits(list(pool), lengths, list(sizes), most, float(sparsity), drop, lost)
    return dict(zip(pool, found, strict=True))


def _radix_select(
    keys: list[Tensor], weights: list[int], goal: int, bits: int, ranks: list[Any]
) -> tuple[int, int, int]:
    """The lowest signed key at which the total weight passes `goal`, the weight below it, and its own."""
    prefix = below = own = 0
    while bits:
        step = min(_DIGIT, bits)
        bits, lowest = bits - step, prefix << step if own else -(2 ** (step - 1))
        counts = torch.zeros(2**step, dtype=torch.int64, device=keys[0].device)
        for key, weight in zip(keys, weights, strict=True):
            if weight:
                counts += weight * ((key >> bits) - lowest).bincount(minlength=2**step)
        counts = all_reduce(counts, ranks).cpu()
        digit = min(int((counts.cumsum(0) <= goal - below).sum()), int(counts.nonzero()[-1]))
        prefix, below, own = lowest + digit, below + int(counts[:digit].sum()), int(counts[digit])
        keys = [key[key >> bits == prefix] for key in keys]
    return prefix, below, own


def _ordered(scores: Tensor, absolute: bool) -> Tensor:
    """Integers in the order of the scores."""
    kind = torch.int64 if scores.dtype == torch.float64 else torch.int32
    size = scores.abs().view(kind)
    return size if absolute else torch.where(scores < 0, -size, size)


def _sides(tiling: Tiling) -> tuple[int, ...]:
    """For each axis, the length that must stay on one rank."""
    shape, pattern = tiling.shape, tiling.pattern
    if pattern.multiple > 1 or pattern.name.startswith("broadcast"):
        return tuple(shape)
    if pattern.cut is None:
        return (1,) * len(shape)
    _, _, rows, _, columns, _, kernel = tiling.tiled
    block = (columns, rows, kernel) if tiling.layout.transposed else (rows, columns, kernel)
    return sides_of(shape, tiling.layout, block)
