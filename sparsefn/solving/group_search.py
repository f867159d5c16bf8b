"""GPTQ's sweep a group at a time, in which each group tries many scales and keeps the best.

A scale that is searched beforehand suits values that error feedback then moves. Here each try rounds
the group as it stands, with its own feedback, and is judged by the layer's loss.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.formats.format import Format, Grid, plain_grid
from sparsefn.formats.search import proposals
from sparsefn.quantization.scales import Scales
from sparsefn.solving.grids import by_group, decode_group, from_groups, group_width, refit_group
from sparsefn.solving.problem import Goal
from sparsefn.solving.sweeps import columns, feedback_of, from_columns, in_order, reordered
from sparsefn.solving.wavefront import Tiles, Wavefront

_WIDEST = 32  # in wider groups the tries differ too little to pay for a coarser act-order
_FINALISTS = 4  # the tries whose scales are refitted before one is chosen
# Sub-blocks cannot outgrow the scale that they share, which is fixed before their values move.
_WITH_HEADROOM = Scales(lambda sample, format: (1.12 * sample.low, 1.12 * sample.high))


def has_small_groups(goal: Goal) -> bool:
    """Whether `sweep_groups` can solve for `goal`, and does better than a search beforehand."""
    format = goal.format if goal.has_movable_scales else None
    if format is None or format.outputs != 1 or not format.group:
        return False
    covers_extremes = format.has_free_scale and not (
        format.needs_search or format.overrides("span")
    )
    is_whole = goal.layout.features(goal.shape)[1] % format.group == 0
    can_try = covers_extremes or format.uncoupled is not format
    return can_try and is_whole and group_width(goal) <= _WIDEST


def sweep_groups(
    target: Tensor, hessian: Tensor, output_hessian: Tensor | None, kept: Tensor | None, goal: Goal
) -> tuple[Tensor, Grid]:
    """Returns `target` rounded, with zeros where it is not `kept`, and its grid."""
    format, width = goal.format, group_width(goal)
    assert format is not None
    groups, order = _orders(hessian.diagonal(dim1=1, dim2=2), width, goal)
    front = Wavefront(reordered(hessian, order), output_hessian, width)
    first = by_group(goal.fit(target, _WITH_HEADROOM), goal)
    parts = {key: front.arranged(in_order(part, groups)) for key, part in first.items()}
    kept = None if kept is None else front.arranged(columns(kept, order))

    def round_tiles(tiles: Tiles, values: Tensor, upper: Tensor) -> Tensor:
        group, of_grid = _group(format, upper), tiles.by_group(width)
        grid = {key: of_grid.of(part) for key, part in parts.items()}
        mask, (stack, _, outputs) = None if kept is None else tiles.of(kept), values.shape
        at_once = max(1, CHUNK // (8 * stack * width)) if values.is_cpu else outputs
        for some in ((..., slice(at, at + at_once)) for at in range(0, outputs, at_once)):
            own = {key: part[some] for key, part in grid.items()}
            best, values[some] = group.best(values[some], None if mask is None else mask[some], own)
            for key, part in own.items():
                part.copy_(best[key])
        for key, part in parts.items():
            of_grid.write(part, grid[key])
        return values

    solved = front.sweep(front.arranged(columns(target, order)), round_tiles)
    found = {key: in_order(front.restored(x), groups.argsort()) for key, x in parts.items()}
    return from_columns(front.restored(solved), order), from_groups(found, goal)


def _orders(diagonal: Tensor, width: int, goal: Goal) -> tuple[Tensor, Tensor]:
    """Act-order that keeps groups whole: the order of the groups, and that of all inputs."""
    sizes = diagonal / diagonal.sum(1, True)
    sizes = torch.unflatten(sizes if goal.layout.stack_axis else sizes.sum(0), -1, (-1, width))
    groups = sizes.sum(-1).argsort(dim=-1, descending=True, stable=True)[..., None]
    inner = sizes.argsort(dim=-1, descending=True, stable=True).take_along_dim(groups, -2)
    return groups[..., 0], (groups * width + inner).flatten(-2)


class _Group(NamedTuple):
    """One group's part of the sweep. Its methods take tensors of `[matrices, inputs, outputs]`.

    Attributes:
        feedback: how much of each earlier input's error each input takes.
        errors_of: the matrix that turns what rounding lost into the errors that the sweep feeds back.
        costs: the loss for a unit of each of those errors.
    """

    format: Format
    feedback: Tensor
    errors_of: Tensor
    costs: Tensor

    def best(self, values: Tensor, kept: Tensor | None, first: Grid) -> tuple[Grid, Tensor]:
        """The best grid that shares what `first` does, and `values` rounded on it."""
        stack, _, outputs = values.shape
        wanted = proposals(self.format, (values if kept is None else values * kept).transpose(0, 1))
        wanted = {key: part.transpose(0, 1) for key, part in wanted.items()}
        # The tries lie side by side, as further outputs.
        grid = {
            key: first[key].where(wanted["scale"] == 0, part).reshape(stack, 1, -1)
            for key, part in self.format.hold(wanted, first).items()
        }
        levels, errors = self._swept(values, kept, plain_grid(grid))

        def least(losses: Tensor, count: int) -> Tensor:
            tries = losses.view(stack, -1, outputs).topk(count, 1, largest=False).indices
            return (tries * outputs + torch.arange(outputs, device=tries.device)).view(stack, 1, -1)

        def taken(tries: Tensor, at: Tensor) -> Tensor:
            return tries.gather(2, at.expand(-1, tries.shape[1], -1))

        at = least(self.costs @ errors.square(), _FINALISTS)
        grid = {key: taken(part, at) for key, part in grid.items()}
        levels, errors = taken(levels, at), taken(errors, at)
        ones = kept if self.format.masks_zeros else None
        weighted = self.errors_of.mT * self.costs
        grid, change = refit_group(
            self.format,
            grid,
            levels,
            None if ones is None else ones.repeat(1, 1, _FINALISTS),
            weighted @ self.errors_of,
            weighted @ errors,
        )
        at = least(self.costs @ errors.square() + change, 1)
        grid = {key: taken(part, at) for key, part in grid.items()}
        return grid, decode_group(self.format, grid, taken(levels, at), ones)

    def _swept(self, values: Tensor, kept: Tensor | None, grid: Grid) -> tuple[Tensor, Tensor]:
        """The levels and the errors of GPTQ's sweep, for each try."""
        tries = grid["scale"].shape[2] // values.shape[2]
        errors, levels = values.repeat(1, 1, tries), []
        for at, column in enumerate(errors.split(1, 1)):
            if at:
                column += self.feedback[:, at, None, :at] @ errors[:, :at]
            mask = None if kept is None else kept[:, at, None].repeat(1, 1, tries)
            levels.append(self.format.encode(column if mask is None else column * mask, grid))
            ones = mask if self.format.masks_zeros else None
            column -= decode_group(self.format, grid, levels[-1], ones)
        return torch.cat(levels, 1), errors


def _group(format: Format, upper: Tensor) -> _Group:
    diagonal = upper.diagonal(dim1=1, dim2=2)[:, None]
    into = feedback_of(upper).mT.contiguous()
    return _Group(format, into, (upper / diagonal).mT, diagonal.square())
