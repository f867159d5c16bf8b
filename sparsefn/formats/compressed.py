"""The compressed leaf, and running a tree of them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.chunking import map_chunks
from sparsefn.base.donated import require_not_donated
from sparsefn.base.layout import Layout
from sparsefn.base.masks import apply_mask
from sparsefn.base.norms import all_finite
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Leaves, Opaque, Tree, is_trainable, map_named, named
from sparsefn.base.validation import format_names
from sparsefn.formats.activation import Activation
from sparsefn.formats.format import Format, Grid, require_zero


@dataclass(frozen=True, eq=False)
class Compressed(Opaque):
    """A pruned or quantized weight, as `sf.finalize` makes it.

    Attributes:
        values: shaped like the weight: its codes if there is a `format`, else its floats.
        dtype: the weight's own dtype.
        mask: True where a weight is kept. The others are zero, and files store nothing for them.
        format: the number format, if the weight is quantized.
        layout: which axes of the weight are its outputs and inputs.
        grid: the `scale` of each block and the format's other parts, shaped as `layout.block_grid`.
        activations: what is done to its layer's "input", "output" and other sites.
        output_range: the least and the greatest value of each output of a convolution during
            calibration, as two rows. Nothing is rounded to it, except in an exported int8 kernel.
        recipe: the text of the recipe that made it, if one did. A file stores it once.
        trained: whether its chain had applied updates. It then needs the BatchNorm statistics of
            that run, unless the module holds the very weight that it was made from.

    >>> tx, w = sf.quantize("*", sf.formats.integer(3)), torch.tensor([[6.0, 2.2, -1.8]])
    >>> leaf = sf.finalize(tx, *sf.oneshot(tx, w))
    >>> leaf.values, leaf.dense()
    (tensor([[ 3,  1, -1]], dtype=torch.int8), tensor([[ 6.,  2., -2.]]))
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
    trained: bool = False

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight."""
        return self.values.shape

    @property
    def needs_mask(self) -> bool:
        """Whether only the mask tells the zeros, because the format has no code for zero."""
        return self.mask is not None and self.format is not None and self.format.masks_zeros

    def dense(self) -> Tensor:
        """Returns the weight as a new, ordinary tensor."""
        if (format := self.format) is None:
            return self.values.clone(memory_format=torch.contiguous_format)
        tiles = map_chunks(
            lambda codes, grid: format.decode(format.from_codes(codes), grid, self.dtype),
            self.layout.tile(self.values, format.block),
            self.grid,
            self.dtype,
        )
        weight = self.layout.untile(tiles, self.shape)
        return (
            apply_mask(weight, self.mask) if self.mask is not None and self.needs_mask else weight
        )

    def encoded(self, format: Format, layout: Layout, grid: Grid) -> Compressed:
        """Returns this leaf, which holds floats, as the nearest codes of `format` on `grid`.

        Args:
            format: the number format.
            layout: which axes of the weight are its outputs and inputs.
            grid: the scale of each block, and the format's other parts.
        """
        tiles = map_chunks(
            lambda values, grid: format.to_codes(format.encode(values, grid)),
            layout.tile(self.values, format.block),
            grid,
            format.code_dtype,
        )
        codes, mask = layout.untile(tiles, self.shape), self.mask
        if format.masks_zeros and not self.values.all():
            mask = self.values != 0
        elif mask is not None and not (format.has_zero or format.masks_zeros):
            if not mask.all():
                require_zero(format, "the weight")
            mask = None
        return replace(self, values=codes, mask=mask, format=format, layout=layout, grid=grid)

    def moved(self, device: torch.device | str) -> Compressed:
        """Returns this leaf with all its tensors on `device`.

        Args:
            device: where to put them.
        """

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


def require_finite_leaves(
    leaves: Mapping[str, Compressed | Tensor], may_be_infinite: Container[str] = ()
) -> None:
    """Raises if a leaf that is to be shipped holds NaN, or an infinity that it may not hold.

    Running statistics may hold none, even if they are among `may_be_infinite`.
    """

    def is_broken(name: str, part: Tensor) -> bool:
        # 8-bit floats have no arithmetic.
        if not is_trainable(part) or part.itemsize == 1 or part.is_meta or all_finite(part):
            return False
        is_allowed = name in may_be_infinite and not name.endswith(("running_mean", "running_var"))
        return not is_allowed or bool(gather_full(part).isnan().any())

    broken = []
    for name, leaf in leaves.items():
        parts = [leaf.values, *leaf.grid.values()] if isinstance(leaf, Compressed) else [leaf]
        if any(is_broken(name, part) for part in parts):
            broken.append(name)
    if broken:
        raise ValueError(
            f"{format_names(broken)} {'hold' if broken[1:] else 'holds'} NaN or infinity. Training has "
            "diverged: go back to a checkpoint. If infinities are meant, name those leaves in "
            "infinite= of sf.finalize."
        )


def dense(tree: Tree) -> Tree:
    """Decodes every compressed leaf of a tree. What the leaves say of activations is left behind.

    Args:
        tree: tensors and `sf.Compressed` leaves, as `sf.finalize` or `sf.load` gives them.

    Returns:
        A tree of the same structure, of new and contiguous tensors.

    >>> tx = sf.prune("w", 0.5)
    >>> sf.dense(sf.finalize(tx, *sf.oneshot(tx, {"w": torch.tensor([[1.0, 2.0]])})))
    {'w': tensor([[0., 2.]])}
    """

    def expand(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone(memory_format=torch.contiguous_format)
        return leaf.dense() if isinstance(leaf, Compressed) else leaf

    require_not_donated(tree)
    return map_named(expand, tree)


def recipe_of(tree: Tree) -> str | None:
    """The text of the recipe that made `tree`, if one did."""
    recipes = (getattr(leaf, "recipe", None) for leaf in named(tree).values())
    return next(filter(None, recipes), None)
