"""Which axes of a weight are its outputs and inputs, and cutting it into blocks along them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch.nn.functional as F
from torch import Tensor

Block: TypeAlias = tuple[int | None, int | None, int | None]
"""Outputs, inputs and kernel positions that go together. None takes the whole axis."""

WITHIN_BLOCK = (2, 4, 6)
"""The axes of a tiled weight that run inside one block."""


@dataclass(frozen=True)
class Layout:
    """How a weight is stored. The default is PyTorch's `[out, in, *kernel]`.

    Attributes:
        transposed: inputs come before outputs, as in GPT-2's `Conv1D` and `ConvTranspose`.
        stack: the number of separate matrices along the first axis: the experts of a mixture, or
            the groups of a transposed convolution.
        stack_axis: the stack has an axis of its own, `[stack, out, in]`.
        lookup: an embedding, whose rows are looked up, so that it has no input to work on.
    """

    transposed: bool = False
    stack: int = 1
    stack_axis: bool = False
    lookup: bool = False

    def axes(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        """`shape` as stack, rows, columns and kernel positions, in storage order."""
        if self.stack_axis:
            return shape[0], shape[1], shape[2], math.prod(shape[3:])
        return self.stack, shape[0] // self.stack, math.prod(shape[1:2]), math.prod(shape[2:])

    def features(self, shape: Sequence[int]) -> tuple[int, int]:
        """The number of outputs and of inputs of one matrix of the stack."""
        _, rows, columns, _ = self.axes(shape)
        return (columns, rows) if self.transposed else (rows, columns)

    def tiled_shape(self, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        """The stack, then for each other axis its number of blocks and their length."""
        stack, *lengths = self.axes(shape)
        outputs, inputs, kernel = block
        sizes = (inputs, outputs, kernel) if self.transposed else block
        tiled = [stack]
        for length, size in zip(lengths, sizes, strict=True):
            size = max(1, length if size is None else min(size, length))
            tiled += [-(-length // size), size]
        return tuple(tiled)

    def block_grid(self, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        """The shape that holds one value for each block and broadcasts against the tiles."""
        tiled = self.tiled_shape(shape, block)
        return tuple(1 if axis in WITHIN_BLOCK else n for axis, n in enumerate(tiled))

    def tile(self, weight: Tensor, block: Block) -> Tensor:
        """`weight` in `tiled_shape`: a view, unless a short last block needs padding with zeros."""
        tiled, axes = self.tiled_shape(weight.shape, block), self.axes(weight.shape)
        _, rows, columns, kernel = (a - b for a, b in zip(_joined(tiled), axes, strict=True))
        if rows or columns or kernel:
            weight = F.pad(weight.reshape(axes), (0, kernel, 0, columns, 0, rows))
        return weight.reshape(tiled)

    def untile(self, tiles: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `tile`."""
        padded, axes = _joined(tiles.shape), self.axes(shape)
        if padded != axes:
            tiles = tiles.reshape(padded)[:, : axes[1], : axes[2], : axes[3]].contiguous()
        return tiles.reshape(shape)


def _joined(tiled: Sequence[int]) -> tuple[int, int, int, int]:
    return tiled[0], tiled[1] * tiled[2], tiled[3] * tiled[4], tiled[5] * tiled[6]
