"""Error feedback: rounding or pruning one input at a time, while the later ones make up for it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Format, Grid
from sparsefn.solving.problem import Goal

BLOCK = 32
"""The columns that are rounded between two updates of all the later ones."""

RoundColumn = Callable[[int, Tensor], Tensor]
"""Takes a column's index, and its values with the rest of its block. Returns its final values."""


def act_order(sizes: Tensor, goal: Goal) -> Tensor:
    """The inputs by falling `sizes`: one order for the stack, or one for each expert."""
    sizes = sizes if goal.layout.stack_axis else sizes.sum(0)
    return sizes.argsort(dim=-1, descending=True, stable=True)


def in_order(values: Tensor, order: Tensor) -> Tensor:
    """A copy of a stack with its second axis in `order`."""
    if order.ndim == 1:
        return values.index_select(1, order)
    return values[torch.arange(len(order), device=order.device)[:, None], order].contiguous()


def columns(matrices: Tensor, order: Tensor) -> Tensor:
    """A copy as `[stack, inputs, outputs]`, so that each input's weights are together in memory."""
    return in_order(matrices.mT, order)


def from_columns(values: Tensor, order: Tensor) -> Tensor:
    """The inverse of `columns`."""
    return in_order(values, order.argsort()).mT


def reordered(hessian: Tensor, order: Tensor) -> Tensor:
    if order.ndim == 1:
        return hessian.index_select(1, order).index_select(2, order)
    return in_order(hessian, order).gather(2, order[:, None].expand_as(hessian))


def error_feedback(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how each input's error moves the later inputs, and the loss for a unit of that error.

    With `U` the upper Cholesky factor of the inverse Hessian, these are `-U[i, j] / U[i, i]` and
    `1 / U[i, i]^2` (Frantar et al., 2023).
    """
    upper = upper_factor(hessian)
    return feedback_of(upper), upper.diagonal(dim1=1, dim2=2).square()


def upper_factor(hessian: Tensor) -> Tensor:
    """The upper triangular `R` for which `R R^T` is the Hessian."""
    upper: Tensor = torch.linalg.cholesky(hessian.flip(1, 2)).flip(1, 2)
    return upper


def feedback_of(upper: Tensor) -> Tensor:
    """The first result of `error_feedback`, from the Hessian's `upper_factor`."""
    identity = torch.eye(upper.shape[1], dtype=upper.dtype, device=upper.device)
    inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return (-inverse * upper.diagonal(dim1=1, dim2=2)[:, :, None]).contiguous()


def sweep(
    values: Tensor,
    feedback: Tensor,
    round_column: RoundColumn,
    before: Tensor | None = None,
    block: int = BLOCK,
) -> Tensor:
    """Rounds the columns of `values` in turn, in place.

    The error of column `i` is measured against `before`, or else against its own value. It moves
    each later column `j` by `feedback[i, j]` times as much. Later blocks are updated lazily.
    """
    errors = torch.empty_like(values)
    for start in range(0, values.shape[1], block):
        within = slice(start, start + block)
        current, local_feedback = values[:, within], feedback[:, within, within, None]
        if start:
            current += multiply(feedback[:, :start, within].mT, errors[:, :start])
        column_errors = errors[:, within].split(1, 1)
        references = (current if before is None else before[:, within]).split(1, 1)
        for at, column in enumerate(current.split(1, 1)):
            rounded = round_column(start + at, current[:, at:])
            torch.sub(references[at], rounded, out=column_errors[at])
            column.copy_(rounded)
            current[:, at + 1 :].addcmul_(local_feedback[:, at, at + 1 :], column_errors[at])
    return values


def column_rounder(
    goal: Goal, grid: Grid | None, order: Tensor, kept: Tensor | None
) -> RoundColumn:
    """Zeroes what is not `kept`, which is laid out as `columns`, and rounds the rest onto `grid`."""
    spread = goal.spread(grid) if grid else {}
    return rounder_onto(goal.format, {k: columns(part, order) for k, part in spread.items()}, kept)


def rounder_onto(format: Format | None, grid: Grid, kept: Tensor | None) -> RoundColumn:
    """`column_rounder` for a grid that is spread already, and laid out as `kept` is."""
    parts = {key: part.split(1, 1) for key, part in grid.items()}
    masks = None if kept is None else kept.split(1, 1)

    def round_column(at: int, values: Tensor) -> Tensor:
        column = values[:, :1] if masks is None else values[:, :1] * masks[at]
        if format is None:
            return column
        return format.round(column, {key: part[at] for key, part in parts.items()})

    return round_column
