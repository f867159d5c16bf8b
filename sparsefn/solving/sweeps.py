"""Settling a weight one input at a time, while the others make up for it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Format, Grid

Settle = Callable[[int, Tensor], Tensor]
"""Takes the number of a column, and the values of it and the rest of its block. Returns its own."""


def columns(matrices: Tensor, order: Tensor | None = None) -> Tensor:
    """A copy with each input's weights together in memory: `[stack, inputs, outputs]`."""
    if order is None:
        return matrices.mT.clone(memory_format=torch.contiguous_format)
    return matrices.mT.index_select(1, order)


def feedback(gram: Tensor) -> tuple[Tensor, Tensor]:
    """What a change to each input asks of the later ones, and the cost of a unit of that change.

    These are the rows and the diagonal of the inverse's Cholesky factor (Frantar et al., 2023).
    """
    upper = torch.linalg.cholesky(gram.flip(1, 2)).flip(1, 2)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    diagonal = upper.diagonal(dim1=1, dim2=2)
    inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
    return (-inverse * diagonal[:, :, None]).contiguous(), diagonal.square()


def sweep(
    values: Tensor, passed_on: Tensor, settle: Settle, before: Tensor | None = None, block: int = 32
) -> Tensor:
    """Settle the columns of `values` in turn. It overwrites them.

    What column `i` loses against `before`, or against its own value, moves each later column `j` by
    `passed_on[i, j]` times as much.
    """
    lost = torch.empty_like(values)
    for start in range(0, values.shape[1], block):
        within = slice(start, start + block)
        some, links = values[:, within], passed_on[:, within, within, None]
        if start:
            some += multiply(passed_on[:, :start, within].mT, lost[:, :start])
        losses = lost[:, within].split(1, 1)
        befores = (some if before is None else before[:, within]).split(1, 1)
        for at, column in enumerate(some.split(1, 1)):
            settled = settle(start + at, some[:, at:])
            torch.sub(befores[at], settled, out=losses[at])
            column.copy_(settled)
            some[:, at + 1 :].addcmul_(links[:, at, at + 1 :], losses[at])
    return values


def rounding(format: Format | None, grids: Grid, kept: Tensor | None) -> Settle:
    """The `Settle` that zeroes what is not `kept` and rounds the rest. All are laid out as columns."""
    parts = {key: part.split(1, 1) for key, part in grids.items()}
    masks = None if kept is None else kept.split(1, 1)

    def settle(at: int, values: Tensor) -> Tensor:
        column = values[:, :1] if masks is None else values[:, :1] * masks[at]
        return (
            column if format is None else format.round(column, {k: p[at] for k, p in parts.items()})
        )

    return settle
