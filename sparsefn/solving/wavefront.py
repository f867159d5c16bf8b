"""Error feedback along both axes of a matrix: to its later inputs, and to its later outputs.

With a Hessian `F` of the outputs beside `H` of the inputs, the loss of an error `E` is
`trace(F E H E^T)` (Tseng et al., 2025, arXiv:2505.22988). A tile of the matrix can then be rounded
once those before it on either axis are. Tiles on one antidiagonal do not wait for each other, so they
are rounded as one stack, and the sweep takes hardly more steps than GPTQ's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.solving.sweeps import upper_factor

_MOST_BANDS = 8  # of outputs. Errors are fed from one band to the next, and not within one


class Tiles(NamedTuple):
    """The inputs and the outputs of each tile on one antidiagonal."""

    spans: list[tuple[slice, slice]]

    def of(self, values: Tensor) -> Tensor:
        """These tiles of `values`, one after another along the stack."""
        return torch.cat([values[:, inputs, outputs] for inputs, outputs in self.spans])

    def write(self, values: Tensor, stacked: Tensor) -> None:
        """The inverse of `of`, in place."""
        for (inputs, outputs), tile in zip(self.spans, stacked.split(len(values)), strict=True):
            values[:, inputs, outputs] = tile

    def by_group(self, width: int) -> Tiles:
        """The same tiles, in a tensor that has one entry for each `width` inputs."""
        starts = [(inputs.start // width, outputs) for inputs, outputs in self.spans]
        return Tiles([(slice(start, start + 1), outputs) for start, outputs in starts])


RoundTiles = Callable[[Tiles, Tensor, Tensor], Tensor]
"""From tiles, their values, and the `upper_factor` of each one's own Hessian, to rounded values."""


class Wavefront:
    """The sweep of one layer. Its methods take tensors of `[matrices, inputs, outputs]`.

    Args:
        hessian: that of the inputs, in the order of the sweep.
        output_hessian: the diagonal blocks of that of a single matrix's outputs, or None.
        width: the inputs in a tile.
    """

    def __init__(self, hessian: Tensor, output_hessian: Tensor | None, width: int) -> None:
        self._width, self._upper = width, upper_factor(hessian)
        self._order: Tensor | None = None
        if output_hessian is not None and hessian.shape[1] % width == 0:
            size = output_hessian.shape[1]
            self._bands = max(count for count in range(1, _MOST_BANDS + 1) if size % count == 0)
            order = output_hessian.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
            ordered = output_hessian.take_along_dim(order[:, :, None], 1)
            upper = upper_factor(ordered.take_along_dim(order[:, None], 2))
            self._across = _feedback_between(upper, size // self._bands)
            self._order = order + size * torch.arange(len(order), device=order.device)[:, None]
        else:
            self._bands, self._across = 1, []

    @property
    def costs(self) -> Tensor:
        """The loss for a unit of each input's rounding error, once later inputs have made up for it."""
        return self._upper.diagonal(dim1=1, dim2=2).square()

    def arranged(self, values: Tensor) -> Tensor:
        """`values` as `sweep` takes them: a matrix for each block of outputs, the costliest first."""
        if self._order is None:
            return values
        ordered = values[0].index_select(1, self._order.flatten())
        return torch.unflatten(ordered, 1, self._order.shape).transpose(0, 1)

    def restored(self, values: Tensor) -> Tensor:
        """The inverse of `arranged`."""
        if self._order is None:
            return values
        side_by_side = values.transpose(0, 1).flatten(1)
        return side_by_side.index_select(1, self._order.flatten().argsort())[None]

    def sweep(self, target: Tensor, round_tiles: RoundTiles) -> Tensor:
        """Rounds `target`, which is `arranged`. Each tile first makes up for the errors before it."""
        stack, inputs, outputs = target.shape
        width, height = self._width, outputs // self._bands
        along = _feedback_between(self._upper, width)
        # `moved` is the target after feedback across outputs, and `missed` what rounding left of it.
        moved, solved = target.clone(), torch.empty_like(target)
        errors, missed = torch.empty_like(target), torch.empty_like(target)
        for step in range(len(along) + self._bands - 1):
            spans, values, factors = [], [], []
            for band in range(max(0, step - len(along) + 1), min(self._bands, step + 1)):
                left, top = (step - band) * width, band * height
                some, rows = slice(left, min(left + width, inputs)), slice(top, top + height)
                if band:
                    moved[:, some, rows] += errors[:, some, :top] @ self._across[band]
                fed = multiply(along[step - band].mT, missed[:, :left, rows])
                spans.append((some, rows))
                values.append(fed.add_(moved[:, some, rows]))
                factors.append(self._upper[:, some, some].expand(stack, -1, -1))
            tiles = Tiles(spans)
            rounded = round_tiles(tiles, torch.cat(values), torch.cat(factors))
            tiles.write(solved, rounded)
            tiles.write(errors, tiles.of(target) - rounded)
            tiles.write(missed, tiles.of(moved) - rounded)
        return solved


def _feedback_between(upper: Tensor, width: int) -> list[Tensor]:
    """For each block of `width` columns, how the errors of all earlier columns move its best values."""
    blocks = [slice(start, start + width) for start in range(0, upper.shape[1], width)]
    return [
        torch.linalg.solve_triangular(
            upper[:, block, block], upper[:, : block.start, block], upper=True, left=False
        )
        for block in blocks
    ]
