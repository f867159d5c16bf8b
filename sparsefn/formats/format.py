"""What every number format declares, and the one `encode` and `decode` that all of them share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Block, Layout
from sparsefn.base.trees import Leaves
from sparsefn.formats.packing import pack, unpack

Grid = Leaves
"""The quantization parameters: `scale`, `tensor_scale`, `zero_point` and `offset`, as needed."""
Span = tuple[Tensor, Tensor]
"""The low and the high end of a range, for each block."""
Shared: TypeAlias = "tuple[int | None, int | None] | Literal['tensor'] | None"


@dataclass(frozen=True, kw_only=True, repr=False)
class Format(ABC):
    """A number format: a set of levels, and the way that they are scaled and stored.

    A quantized value is `(level - zero_point) * scale * tensor_scale + offset`, with whichever of
    those parts the format has. Together the parts are called a grid. The functions of `sf.formats`
    make formats, and `sf.formats.Codebook` is the class to extend for one of your own.

    Formats compare and hash by value.

    Attributes:
        bits: the width of one stored code.
        symmetric: whether the levels are only scaled. If not, they are shifted too.
        group: how many inputs share a scale. None is all of them.
        outputs: how many outputs share a scale. None is all of them.
        levels: the name of the set of levels, such as "integer" or "e4m3".
        scale: the name of the numbers that a scale may be, such as "float" or "e8m0".

    >>> format, values = sf.formats.integer(3), torch.tensor([3.0, 1.2, -0.8])
    >>> format.round(values, format.cover(values.min(), values.max()))
    tensor([ 3.,  1., -1.])
    """

    bits: int
    symmetric: bool = True
    group: int | None = None
    outputs: int | None = 1
    levels: str
    scale: str = "float"

    def __post_init__(self) -> None:
        for size in (self.group, self.outputs):
            if size is not None and (type(size) is not int or size < 1):
                raise ValueError(f"a group or block has positive whole sizes or None, not {size!r}")

    def __repr__(self) -> str:
        return f"Format({self.name})"

    @property
    def name(self) -> str:
        """A short name, such as "int4_group64". Training states keep each grid under it."""
        parts = [self._stem]
        if self.outputs != 1:
            parts.append(f"block{self.outputs or 'all'}x{self.group or 'all'}")
        elif self.group:
            parts.append(f"group{self.group}")
        return "_".join(parts if self.scale in ("float", "none") else [*parts, self.scale])

    @property
    def _stem(self) -> str:
        return self.levels

    @property
    def block(self) -> Block:
        """The outputs, inputs and kernel positions that share a scale."""
        return self.outputs, self.group, None

    @property
    def sub_blocks(self) -> int:
        """How many runs of a block's inputs multiply its scale by a number of their own."""
        return 1

    def describe_misfit(self, shape: Sequence[int], layout: Layout) -> str | None:
        """Returns why the format cannot hold such a weight, and the fix, or None if it can.

        Args:
            shape: the shape of the weight.
            layout: which of its axes are outputs and inputs.
        """
        return None

    @abstractmethod
    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        """Returns the name of the function of `sf.formats` that makes this format, and its arguments."""

    def _block_arguments(self) -> dict[str, Any]:
        return {"group": self.group} if self.outputs == 1 else {"block": [self.outputs, self.group]}

    # The levels.

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest level."""

    @abstractmethod
    def nearest(self, scaled: Tensor) -> Tensor:
        """Rounds values that have been divided by their scale.

        Args:
            scaled: values within `limits`. They may be overwritten.

        Returns:
            A level for each value, in the same dtype.
        """

    @property
    def has_zero(self) -> bool:
        """Whether every grid holds zero."""
        return True

    @property
    def masks_zeros(self) -> bool:
        """Whether zero is no level, and `round` and a leaf's mask keep the zeros in its place."""
        return not self.has_zero

    @property
    def clip_margin(self) -> float:
        """How far a value may pass the outer levels and still count as rounded, not as clipped."""
        return 0.0

    @property
    def integer_bits(self) -> int | None:
        """If the levels are integers that a runtime can take as they are, their width. Else None."""
        return None

    @property
    def has_extra_negative_level(self) -> bool:
        """Whether the levels reach one further below zero than above, as in two's complement."""
        return False

    # Fitting a grid.

    @property
    def grid_keys(self) -> tuple[str, ...]:
        """The parts of a grid."""
        return ("scale",)

    def grid_shapes(self, shape: Sequence[int], layout: Layout) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each part of a weight's grid.

        Args:
            shape: the shape of the weight.
            layout: which of its axes are outputs and inputs.
        """
        blocks = layout.block_grid(shape, self.block)
        return {key: () if key == "tensor_scale" else blocks for key in self.grid_keys}

    def expand_grid(self, grid: Grid) -> Grid:
        """Returns a grid that rounds as `grid` does, and whose parts all broadcast against the tiles.

        Args:
            grid: the grid of one weight. Unless the format has `sub_blocks`, it is the result.
        """
        return grid

    @property
    def needs_search(self) -> bool:
        """Whether `span` is so poor a range that weights take a least-squares search by default."""
        return False

    @property
    def search_ratios(self) -> tuple[float, ...] | None:
        """If a block has few scales worth trying, the multiples of its range that give them all."""
        return None

    @property
    def has_free_scale(self) -> bool:
        """Whether a scale may be any float, so that a solver may refit it."""
        return not self.overrides("round_scale", "cover")

    @property
    def uncoupled(self) -> Format:
        """This format, or if its blocks share a second scale, a like one whose blocks do not."""
        return self

    def span(self, values: Tensor, axes: tuple[int, ...]) -> Span:
        """Chooses the range that the levels should cover. By default it is the extremes.

        Args:
            values: a weight cut into blocks, or an activation. Short blocks are padded with zeros.
            axes: the axes that run within one block.

        Returns:
            `(low, high)`, each reduced over `axes` with `keepdim=True`.
        """
        return values.amin(axes, True), values.amax(axes, True)

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        """Computes the grid whose levels cover a range.

        Args:
            low: the low end of each block's range.
            high: the high end of each block's range.

        Returns:
            A tensor shaped like `low` for each of `grid_keys`. A `tensor_scale` is a scalar.
        """
        low, high, (bottom, top) = upcast(low), upcast(high), self.limits
        if self.symmetric:
            return {"scale": self.round_scale(nonzero_scale(self._least_scale(low, high)))}
        if "zero_point" in self.grid_keys:
            low, high = low.clamp(max=0), high.clamp(min=0)
        # Halved first, so that the widest finite range does not overflow.
        scale = (high / 2 - low / 2) / ((top - bottom) / 2)
        if "zero_point" in self.grid_keys:
            scale = self.round_scale(nonzero_scale(scale))
            return {"scale": scale, "zero_point": (low / scale).abs().round().clamp(max=top)}
        # A constant block takes a scale of its own size, so that the offset does not swamp it.
        scale = self.round_scale(nonzero_scale(scale.where(scale != 0, low.abs() / (top - bottom))))
        return {"scale": scale, "offset": low - bottom * scale}

    def fit_blocks(self, values: Tensor, counts: Tensor | None, free: Grid | None) -> Grid:
        """Fits the grid of a weight, in a format that needs more for that than each block's range.

        Args:
            values: the weight, as `[inputs of a sub-block, sub-blocks, blocks]`.
            counts: how much each value's error counts. None is all alike.
            free: the grid of `uncoupled` to come close to. With None, it searches.

        Returns:
            Each part as `[sub-blocks, blocks]`, or as `[1, blocks]` if the sub-blocks share it.
        """
        raise NotImplementedError

    def cover_dynamically(self, low: Tensor, high: Tensor) -> Grid:
        """Returns `cover` for an activation, as a runtime works it out at each call.

        Args:
            low: the low end of each block's range.
            high: the high end of each block's range.
        """
        return self.cover(low, high)

    def _least_scale(self, low: Tensor, high: Tensor) -> Tensor:
        return high.maximum(-low) / self.limits[1]

    def round_scale(self, scale: Tensor) -> Tensor:
        """Rounds scales to the numbers that the format allows. By default it allows all.

        Args:
            scale: positive scales.

        Returns:
            Positive scales of the same shape and dtype.
        """
        return scale

    def _nearest_scale(self, scale: Tensor) -> Tensor:
        return self.round_scale(scale)

    def snap(self, grid: Grid) -> Grid:
        """Returns a grid that was averaged or learned as one that the format can hold.

        Args:
            grid: its scales and zero points may be any floats.
        """
        grid = dict(grid)
        if "scale" in grid:
            free = grid["scale"].detach()
            if (allowed := self._nearest_scale(free)) is not free:
                grid["scale"] = with_gradient_of(grid["scale"], allowed)
        if "zero_point" in grid:
            grid["zero_point"] = grid["zero_point"].round()
        return grid

    def hold(self, wanted: Grid, shared: Grid) -> Grid:
        """Returns the grid nearest to `wanted` that the format can hold.

        Args:
            wanted: any floats, for the parts of a `plain_grid`.
            shared: a grid of the same blocks. Parts that serve several of them stay as they are.
        """
        if "tensor_scale" in shared:
            wanted = {**wanted, "scale": wanted["scale"] / shared["tensor_scale"]}
        if "zero_point" in wanted:
            wanted = {**wanted, "zero_point": wanted["zero_point"].clamp(*self.limits)}
        return {**shared, **self.snap(wanted)}

    # Rounding.

    def encode(self, values: Tensor, grid: Grid) -> Tensor:
        """Returns the nearest level to each of `values`.

        Args:
            values: floats.
            grid: from `cover`. It broadcasts against them.
        """
        (low, high), scaled = self.limits, in_steps(values, grid)
        if "zero_point" not in grid:
            return self.nearest(scaled.clamp_min_(low).clamp_max_(high))
        return scaled.round_().add_(grid["zero_point"]).clamp_min_(low).clamp_max_(high)

    def decode(self, levels: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        """Returns the values that `levels` stand for on `grid`, as `dtype`.

        Args:
            levels: from `encode`.
            grid: the grid that they were encoded on.
            dtype: the dtype of the result.
        """
        centred = levels - grid["zero_point"] if "zero_point" in grid else levels
        values = centred * step_size(grid)
        return downcast(values + grid["offset"] if "offset" in grid else values, dtype)

    def round(self, values: Tensor, grid: Grid) -> Tensor:
        """Returns `values` rounded onto `grid`. An exact zero stays zero, except in some GGUF types.

        Args:
            values: floats.
            grid: from `cover`. It broadcasts against them.
        """
        rounded = self.decode(self.encode(values, grid), grid, values.dtype)
        return rounded.where(values != 0, 0.0) if self.masks_zeros else rounded

    # Storage.

    @property
    def code_dtype(self) -> torch.dtype:
        """The dtype of the codes in memory."""
        return torch.uint8 if self.bits <= 8 else torch.int32

    def to_codes(self, levels: Tensor) -> Tensor:
        """Returns the code of each level. By default a level is its own code.

        Args:
            levels: from `encode`.
        """
        return levels.to(self.code_dtype)

    def from_codes(self, codes: Tensor) -> Tensor:
        """Returns the level of each code.

        Args:
            codes: from `to_codes`.
        """
        return codes

    def pack_codes(self, codes: Tensor) -> Tensor:
        """Returns flat `codes` as a file holds them.

        Args:
            codes: from `to_codes`, on the CPU.
        """
        return pack(codes, self.bits)

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        """Returns the `count` codes in `packed`, or raises a `ValueError` if it has another number.

        Args:
            packed: from `pack_codes`.
            count: the number of codes that the file claims.
        """
        return unpack(packed, self.bits, count)

    def pack_grid(self, grid: Grid) -> Grid:
        """Returns `grid` as a file holds it.

        Args:
            grid: the grid of one weight.
        """
        return grid

    def unpack_grid(self, packed: Grid, blocks: tuple[int, ...], dtype: torch.dtype) -> Grid:
        """Returns a copy of the flat `packed` grid as `dtype`, with the shape `blocks`.

        Args:
            packed: from `pack_grid`, with each part flattened.
            blocks: from `Layout.block_grid`.
            dtype: the dtype to compute in.
        """
        return {
            key: part.view(() if key == "tensor_scale" else blocks).to(dtype, copy=True)
            for key, part in packed.items()
        }

    def grid_bytes(self, blocks: tuple[int, ...], float_bytes: int) -> int:
        """Returns the size in a file of a grid of the shape `blocks`.

        Args:
            blocks: from `Layout.block_grid`.
            float_bytes: the size of one float.
        """
        return math.prod(blocks) * float_bytes * len(self.grid_keys)

    def overrides(self, *methods: str, of: type[Format] | None = None) -> list[str]:
        """Returns those of `methods` that this format defines otherwise than `of`, or `Format`.

        Args:
            *methods: the names of methods or properties.
            of: the class to compare with.
        """
        return [m for m in methods if getattr(type(self), m) is not getattr(of or Format, m)]


def checked_span(owner: str, span: Any, values: Tensor, axes: tuple[int, ...]) -> Span:
    """Returns what `owner.span` gave for `values`, or raises unless it is a range for each block."""
    shape = list(values.shape)
    for axis in axes:
        shape[axis] = 1
    ends = span if isinstance(span, (tuple, list)) else [span]
    found = [list(end.shape) if isinstance(end, Tensor) else type(end).__name__ for end in ends]
    if found != [shape, shape]:
        raise ValueError(
            f"{owner}.span must return (low, high), two tensors of shape {shape}, but it gave "
            f"{' and '.join(map(str, found))}. Reduce the values over `axes` with keepdim=True."
        )
    return ends[0], ends[1]


def block_span(format: Format, values: Tensor, axes: tuple[int, ...]) -> Span:
    """The checked result of `format.span`."""
    return checked_span(type(format).__name__, format.span(values, axes), values, axes)


def require_fit(format: Format, name: str, shape: Sequence[int], layout: Layout) -> None:
    if misfit := format.describe_misfit(shape, layout):
        raise ValueError(f"{name!r} {misfit}.")


def require_zero(format: Format, name: str) -> None:
    """Raises unless the pruned weight `name` would keep its zeros in `format`."""
    if not (format.has_zero or format.masks_zeros):
        raise ValueError(
            f"{name} is pruned, and {format.name} has no level for zero. Use Q3_K, Q4_0, Q5_0, Q6_K "
            "or Q8_0, or do not prune it."
        )


def with_gradient_of(free: Tensor, held: Tensor) -> Tensor:
    """`held` exactly, with a gradient that goes straight through to `free`."""
    return held + (free - free.detach())


def step_size(grid: Grid) -> Tensor | float:
    """The distance from the level 0 to the level 1."""
    if "tensor_scale" in grid:
        return grid["scale"] * grid["tensor_scale"]
    return grid.get("scale", 1.0)


def plain_grid(grid: Grid) -> Grid:
    """`grid` with its two levels of scales, and of offsets, multiplied into one."""
    plain: Grid = {key: grid[key] for key in ("scale", "zero_point", "offset") if key in grid}
    for key, factor in ("scale", "tensor_scale"), ("scale", "sub_scale"), ("offset", "sub_offset"):
        if factor in grid:
            plain[key] = plain[key] * grid[factor]
    return plain


def in_steps(values: Tensor, grid: Grid) -> Tensor:
    """`values` in units of the grid's step, as a new tensor."""
    shifted = upcast(values) - grid["offset"] if "offset" in grid else upcast(values)
    return shifted / step_size(grid)


def nonzero_scale(scale: Tensor) -> Tensor:
    """Gives a block of zeros the scale 1, in place."""
    return scale.masked_fill_(scale == 0, 1)


def block_fields(group: int | None, block: Shared) -> dict[str, Any]:
    """A format's `group` and `outputs`, from the arguments `group=` and `block=`."""
    if block is None:
        return {"group": group, "outputs": 1}
    if group is not None:
        raise ValueError(f"pass group= or block=, not both: group={group} is block=(1, {group})")
    if block == "tensor":
        return {"group": None, "outputs": None}
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise ValueError(f"block is (outputs, inputs) or 'tensor', not {block!r}")
    return {"group": block[1], "outputs": block[0]}
