"""The compressed leaf, and running a tree of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.chunking import map_chunks
from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves, Opaque, Tree, map_named, named
from sparsefn.formats.activation import Activation
from sparsefn.formats.format import Format, Grid


@dataclass(frozen=True, eq=False)
class Compressed(Opaque):
    """A pruned or quantized weight, as `sf.finalize` makes it.

    Attributes:
        values: shaped like the weight: its codes if there is a `format`, else its floats.
        dtype: the weight's own dtype.
        mask: True where kept. Elsewhere `values` stands for zero, and files store nothing.
        grid: the `scale` (and `zero_point`) of each block, shaped as `layout.block_grid`.
        activations: what is done to its layer's "input", "output" and other sites.
        output_range: the least and the greatest value of each output of a convolution during
            calibration, as two rows. Nothing is rounded to it, except in an exported int8 kernel.
        recipe: the text of the recipe that made it, if one did. A file stores it once.
    """

    values: Tensor
    dtype: torch.dtype
    mask: Tensor | None = None
    format: Format | None = None
    layout: Layout = field(default_factory=Layout)
    grid: Grid = field(default_factory=dict)
    activations: dict[str, Activation] = field(default_factory=dict)
    output_range: Tensor | None = None
    recipe: str | None = None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dense(self) -> Tensor:
        if (format := self.format) is None:
            return self.values.clone(memory_format=torch.contiguous_format)
        tiles = map_chunks(
            lambda codes, grid: format.decode(format.from_codes(codes), grid, self.dtype),
            self.layout.tile(self.values, format.block),
            self.grid,
            self.dtype,
        )
        return self.layout.untile(tiles, self.shape)

    def encoded(self, format: Format, layout: Layout, grid: Grid) -> Compressed:
        """This leaf, which holds floats, as the nearest codes on `grid`."""
        tiles = map_chunks(
            lambda values, grid: format.to_codes(format.encode(values, grid)),
            layout.tile(self.values, format.block),
            grid,
            format.code_dtype,
        )
        codes = layout.untile(tiles, self.shape)
        return replace(self, values=codes, format=format, layout=layout, grid=grid)

    def moved(self, device: torch.device | str) -> Compressed:
        def move(part: Any) -> Any:
            if isinstance(part, Compressed | Activation):
                return replace(part, **{key: move(value) for key, value in vars(part).items()})
            if isinstance(part, dict):
                return {key: move(value) for key, value in part.items()}
            return part.to(device) if isinstance(part, Tensor) else part

        moved: Compressed = move(self)
        return moved

    def __repr__(self) -> str:
        facts = [str(tuple(self.shape)), self.format.name if self.format else str(self.dtype)]
        if self.mask is not None:
            facts.append(f"{1 - int(self.mask.sum()) / self.mask.numel():.1%} pruned")
        for place, activation in self.activations.items():
            facts.append(f"{activation.format.name if activation.format else 'sparse'} {place}")
        return f"Compressed({', '.join(facts)})"


def meta_leaves(leaves: Mapping[str, Compressed | Tensor]) -> Leaves:
    """Tensors with the shapes and dtypes of the dense leaves, for selectors to choose among."""
    return {n: torch.empty(x.shape, dtype=x.dtype, device="meta") for n, x in leaves.items()}


def dense(tree: Tree) -> Tree:
    """`tree` as new, ordinary tensors."""

    def expand(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone(memory_format=torch.contiguous_format)
        return leaf.dense() if isinstance(leaf, Compressed) else leaf

    return map_named(expand, tree)


def recipe_of(tree: Tree) -> str | None:
    return next(
        filter(None, (getattr(leaf, "recipe", None) for leaf in named(tree).values())), None
    )
