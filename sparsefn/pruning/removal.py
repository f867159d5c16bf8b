"""Whole channels and heads, as a pruner offers them to a solver that can rank them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.pruning.channels import Coupled, Cut
from sparsefn.pruning.groups import Group
from sparsefn.pruning.patterns import Tiling


class Elimination(NamedTuple):
    """A group's units in the order in which they should go, and what each then costs.

    The costs never fall, and compare between groups. They are infinite where nobody asked for them.
    """

    order: Tensor
    costs: Tensor

    def kept(self, lost: Tensor) -> Tensor:
        """Which units stay once so many have gone."""
        return self.order.argsort().to(lost.device) >= lost

    def starting_with(self, free: Tensor) -> Elimination:
        """The same, but for the `free` units, which go first and at no cost."""
        is_free = free.to(self.order.device)[self.order]
        moved = (~is_free).argsort(stable=True)
        return Elimination(self.order[moved], self.costs.masked_fill(is_free, 0)[moved])


@dataclass(frozen=True, eq=False)
class Removal:
    """The groups of units that one pruner removes.

    Attributes:
        groups: by name. Those of a pattern hold only the leaves that it masks.
        are_closed: each group holds all that reads it, as those of `sf.channels` do.
        most: how many units each group may lose. It is empty if the pruner ranks them itself.
        masks: from the eliminations of any of the groups to the masks of their leaves.
    """

    groups: Mapping[str, Coupled]
    are_closed: bool
    most: Mapping[str, int]
    masks: Callable[[Mapping[str, Elimination]], Leaves]


def as_coupled(group: Group | Coupled) -> Coupled | None:
    """The same units as slices along axes, or None unless all are whole outputs or inputs."""
    if isinstance(group, Coupled):
        return group
    cuts = [_cut_of(name, tiling, group.number) for name, tiling in group.members.items()]
    whole = tuple(cut for cut in cuts if cut is not None)
    is_of_layers = any(cut.role != "follows" for cut in whole)
    return Coupled(group.number, whole) if len(whole) == len(cuts) and is_of_layers else None


def _cut_of(name: str, tiling: Tiling, number: int) -> Cut | None:
    pattern, layout, shape = tiling.pattern, tiling.layout, tiling.shape
    varying = [axis for axis, size in enumerate(tiling.grid) if size > 1]
    is_plain = not (pattern.padded or pattern.function or layout.lookup or layout.stack > 1)
    if pattern.cut is None or layout.stack_axis or not is_plain or len(varying) != 1:
        return None
    count, before = tiling.grid[varying[0]], math.prod(tiling.tiled[: varying[0]])
    axis = int(before > 1)
    if axis >= len(shape) or before != math.prod(shape[:axis]) or shape[axis] % count:
        return None
    units = torch.arange(shape[axis], device="cpu") // (shape[axis] // count) % number
    if len(shape) == 1:
        return Cut(name, shape, axis, units, "follows")
    return Cut(name, shape, axis, units, "writes" if axis == layout.transposed else "reads")
