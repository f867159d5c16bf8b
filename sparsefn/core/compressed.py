"""The compressed leaf, and running a tree of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsefn.core.formats import Grid, Integer, round_activations
from sparsefn.core.layout import Layout
from sparsefn.core.tap import Tap
from sparsefn.core.trees import Opaque, Tree, map_named, named, tensors

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Compressed(Opaque):
    """A pruned or quantized weight, as `sf.finalize` makes it.

    Attributes:
        values: shaped like the weight: its integer codes if there is a `format`, else its floats.
        dtype: the weight's own dtype.
        mask: True where kept. Elsewhere `values` stands for zero, and files store nothing.
        grid: the `scale` (and `zero_point`) of each block, shaped as `layout.block_grid`.
        input_format: with `input_grid`, how the layer's input is quantized.
    """

    values: Tensor
    dtype: torch.dtype
    mask: Tensor | None = None
    format: Integer | None = None
    layout: Layout = field(default_factory=Layout)
    grid: Grid = field(default_factory=dict)
    input_format: Integer | None = None
    input_grid: Grid = field(default_factory=dict)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dense(self) -> Tensor:
        if self.format is None:
            return self.values.clone(memory_format=torch.contiguous_format)
        codes = self.layout.tile(self.values, self.format.block)
        weight = self.layout.untile(self.format.decode(codes, self.grid, self.dtype), self.shape)
        return weight.contiguous()

    def __repr__(self) -> str:
        facts = [str(tuple(self.shape)), self.format.name if self.format else str(self.dtype)]
        if self.mask is not None:
            facts.append(f"{1 - int(self.mask.sum()) / self.mask.numel():.1%} pruned")
        if self.input_format:
            facts.append(f"{self.input_format.name} inputs")
        return f"Compressed({', '.join(facts)})"


def dense(tree: Tree) -> Tree:
    """`tree` as new, ordinary tensors."""

    def expand(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone(memory_format=torch.contiguous_format)
        return leaf.dense() if isinstance(leaf, Compressed) else leaf

    return map_named(expand, tree)


def apply(fn: Callable[..., T], tree: Tree) -> Callable[..., T]:
    """`fn(params, *args)` bound to a finalized tree, with its activations quantized as shipped."""
    params = dense(tree)
    weights = tensors(params)
    hooks = {
        name: functools.partial(round_activations, format=leaf.input_format, grid=leaf.input_grid)
        for name, leaf in named(tree).items()
        if isinstance(leaf, Compressed) and leaf.input_format
    }

    def run(*args: Any, **kwargs: Any) -> T:
        return Tap(weights, hooks).run(fn, params, *args, **kwargs)

    return run
