"""Where a leaf lies in a GGUF file, and how it is arranged there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.base.layout import Layout

_Change = Callable[[Tensor], Tensor]
CHANGES: dict[str, tuple[_Change, _Change]] = {
    "none": (lambda x: x, lambda x: x),
    "plus one": (lambda x: x + 1, lambda x: x - 1),  # Gemma's norms
    "minus exp": (lambda x: -x.exp(), lambda x: (-x).log()),  # the decay of a state-space layer
}
"""What llama.cpp's converter does to the values of some leaves, and how that is undone."""
_LOOKUPS = ("token_embd", "position_embd")


@dataclass(frozen=True)
class Placement:
    """A file has a matrix with a row for each output. Rows may be reordered, and then split.

    A block of codes never spans two rows, so that is done to packed bytes as it is to floats.

    Attributes:
        leaf: the name in the model.
        tensors: the names in the file, which hold consecutive rows.
        transposed: the leaf has a column for each output.
        swap: the rows are read as `[*swap, rest]`, and the second and third axes change places.
        change: a key of `CHANGES`.
        shape: the leaf's, if the file leaves out its axes of length 1.
    """

    leaf: str
    tensors: Sequence[str]
    transposed: bool = False
    swap: Sequence[int] | None = None
    change: str = "none"
    shape: Sequence[int] | None = None

    @property
    def role(self) -> str:
        """GGUF's name for the layer, such as "attn_v"."""
        return self.tensors[0].removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]

    @property
    def block(self) -> int | None:
        return block_of(self.tensors[0])

    def row_axis(self, shape: Sequence[int]) -> int:
        """The axis of the outputs in the file. A vector, or a stack of biases, has a value for each."""
        return len(shape) - 1 if self.leaf.endswith("bias") else max(0, len(shape) - 2)

    def is_matrix(self, shape: Sequence[int]) -> bool:
        """Whether the leaf is a matrix or a stack of them, whose codes a file can hold as they are."""
        is_unchanged = self.change == "none" and self.shape is None
        return is_unchanged and len(shape) in (2, 3) and self.row_axis(shape) == len(shape) - 2

    def layout(self, shape: Sequence[int]) -> Layout:
        """The layout of a matrix or a stack of them."""
        stack = shape[0] if len(shape) == 3 else 1
        return Layout(self.transposed, stack, len(shape) == 3, self.role in _LOOKUPS)

    def oriented(self, weight: Tensor) -> Tensor:
        """The floats of the leaf as the file has them, but with their rows still in order."""
        weight = weight if self.shape is None else weight.squeeze()
        weight = weight if self.change == "none" else CHANGES[self.change][0](weight.float())
        return weight.mT if self.transposed else weight

    def restored(self, weight: Tensor) -> Tensor:
        """Undoes `oriented`."""
        weight = CHANGES[self.change][1](weight.mT if self.transposed else weight)
        return (weight if self.shape is None else weight.reshape(*self.shape)).contiguous()

    def reordered(self, rows: Tensor) -> Tensor:
        return rows if self.swap is None else self._swapped(rows, *self.swap)

    def split(self, rows: Tensor, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """The floats or bytes of each tensor, given the `shapes` of those."""
        axis = self.row_axis(rows.shape)
        return torch.split(self.reordered(rows), [shape[axis] for shape in shapes], axis)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undoes `split`."""
        rows = torch.cat(list(parts), self.row_axis(parts[0].shape)) if parts[1:] else parts[0]
        if self.swap is None:
            return rows
        outer, first, second = self.swap
        return self._swapped(rows, outer, second, first)

    def _swapped(self, rows: Tensor, outer: int, first: int, second: int) -> Tensor:
        axis = self.row_axis(rows.shape)
        parts = torch.unflatten(rows, axis, (outer, first, second, -1))
        return parts.transpose(axis + 1, axis + 2).reshape(rows.shape)


def block_of(name: str) -> int | None:
    """The first number in the name of a leaf or a tensor."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


def is_derived(tensor: str) -> bool:
    """Whether a tensor comes from the model's config, and is no leaf."""
    return tensor.startswith("rope_")


def rotary_pairs(rows: int, heads: int) -> tuple[int, int, int]:
    """The `swap` from transformers' rotary halves to llama.cpp's neighbouring pairs."""
    return heads, 2, rows // heads // 2


def grouped_qkv(heads: int) -> tuple[int, int, int]:
    """The `swap` from a query, key and value for each head to all queries, all keys and all values."""
    return 1, heads, 3
