"""Which axes of a weight are its outputs and inputs, and cutting it into blocks along them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch.nn.functional as F
from torch import Tensor

Block: TypeAlias = tuple[int | None, int | None, int | None]
"""A block's size in outputs, inputs and kernel positions. None is the whole axis."""

WITHIN_BLOCK = (2, 4, 6)
"""The axes of a tiled weight that run inside one block."""


@dataclass(frozen=True)
class Layout:
    """Says which axes of a weight are its outputs and its inputs.

    The default is PyTorch's `[out, in, *kernel]`. `sf.weights(model)` finds each layer's layout.

    Attributes:
        transposed: inputs come before outputs, as in GPT-2's `Conv1D` and in `ConvTranspose`.
        stack: the number of separate matrices along the first axis: the experts of a mixture, or
            the groups of a transposed convolution.
        stack_axis: the stack has an axis of its own, as in `[stack, out, in]`.
        lookup: the weight is an embedding. Its rows are looked up, so it has no input activations.

    >>> sf.Layout(transposed=True).features((768, 3072))
    (3072, 768)
    """

    transposed: bool = False
    stack: int = 1
    stack_axis: bool = False
    lookup: bool = False

    def __post_init__(self) -> None:
        if self.stack < 1:
            raise ValueError(f"stack counts matrices, so it must be 1 or more, not {self.stack!r}")

    def axes(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        """Reads any weight as a tensor of four axes.

        Args:
            shape: the shape of the weight.

        Returns:
            The numbers of matrices, rows, columns and kernel positions, in storage order.
        """
        if self.stack_axis:
            return shape[0], shape[1], shape[2], math.prod(shape[3:])
        return self.stack, shape[0] // self.stack, math.prod(shape[1:2]), math.prod(shape[2:])

    def features(self, shape: Sequence[int]) -> tuple[int, int]:
        """Counts the features of one matrix of the stack.

        Args:
            shape: the shape of the weight.

        Returns:
            The number of outputs and the number of inputs.
        """
        _, rows, columns, _ = self.axes(shape)
        return (columns, rows) if self.transposed else (rows, columns)

    def tiled_shape(self, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        """Computes the shape that `tile` gives a weight.

        Args:
            shape: the shape of the weight.
            block: a block's size in outputs, inputs and kernel positions. None is the whole axis.

        Returns:
            Seven lengths: the stack, then the number of blocks and the block's length for each of rows,
            columns and kernel positions.
        """
        stack, *lengths = self.axes(shape)
        outputs, inputs, kernel = block
        sizes = (inputs, outputs, kernel) if self.transposed else block
        tiled = [stack]
        for length, size in zip(lengths, sizes, strict=True):
            size = max(1, length if size is None else min(size, length))
            tiled += [-(-length // size), size]
        return tuple(tiled)

    def block_grid(self, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        """Computes the shape of a tensor with one value for each block, such as a weight's scales.

        Args:
            shape: the shape of the weight.
            block: a block's size in outputs, inputs and kernel positions. None is the whole axis.

        Returns:
            `tiled_shape` with 1 for each axis inside a block, so that it broadcasts against the tiles.
        """
        tiled = self.tiled_shape(shape, block)
        return tuple(1 if axis in WITHIN_BLOCK else n for axis, n in enumerate(tiled))

    def tile(self, weight: Tensor, block: Block) -> Tensor:
        """Cuts a weight into blocks. Reducing over axes 2, 4 and 6 then gives a value for each block.

        Args:
            weight: the weight.
            block: a block's size in outputs, inputs and kernel positions. None is the whole axis.

        Returns:
            `weight` reshaped to `tiled_shape`. A last block that is short is padded with zeros.
        """
        tiled, axes = self.tiled_shape(weight.shape, block), self.axes(weight.shape)
        _, rows, columns, kernel = (a - b for a, b in zip(_padded_axes(tiled), axes, strict=True))
        if rows or columns or kernel:
            weight = F.pad(weight.reshape(axes), (0, kernel, 0, columns, 0, rows))
        return weight.reshape(tiled)

    def untile(self, tiles: Tensor, shape: Sequence[int]) -> Tensor:
        """Undoes `tile`.

        Args:
            tiles: a tensor in `tiled_shape`.
            shape: the shape of the weight.

        Returns:
            The values in that shape, without any padding.
        """
        padded, axes = _padded_axes(tiles.shape), self.axes(shape)
        if padded != axes:
            tiles = tiles.reshape(padded)[:, : axes[1], : axes[2], : axes[3]].contiguous()
        return tiles.reshape(shape)


def _padded_axes(tiled: Sequence[int]) -> tuple[int, int, int, int]:
    return tiled[0], tiled[1] * tiled[2], tiled[3] * tiled[4], tiled[5] * tiled[6]
