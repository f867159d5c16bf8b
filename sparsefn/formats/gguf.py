"""The block types of GGUF, which llama.cpp runs: their levels, and their one or two levels of scales."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast
from sparsefn.base.layout import Layout
from sparsefn.formats import search
from sparsefn.formats.float_bits import look_up
from sparsefn.formats.floating import float16
from sparsefn.formats.format import Format, Grid, plain_grid, with_gradient_of
from sparsefn.formats.packing import pack, unpack

Name = Literal[
    "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"
]  # fmt: skip


def gguf(name: Name) -> Format:
    """One of llama.cpp's block types. It decodes bit for bit as llama.cpp does.

    Each 32 inputs share a float16 scale. In the K types and IQ4_XS each 256 do, and each 16 or 32 of
    those multiply it by a small integer. By default, both are searched for the least squared error.
    Only Q4_0, Q5_0, Q8_0, Q3_K and Q6_K have a level for zero, and so take pruned weights.

    Args:
        name: the type, as llama.cpp spells it.

    Returns:
        The format. Its `bits_per_weight` counts the scales too.

    >>> sf.formats.gguf("Q4_K"), sf.formats.gguf("Q4_K").bits_per_weight
    (Format(Q4_K), 4.5)
    """
    if not isinstance(name, str) or name.upper() not in TYPES:
        is_mix = isinstance(name, str) and name.upper()[:-2] in TYPES
        cause = "names a mix of types in a whole file" if is_mix else "is not among the GGUF types"
        raise ValueError(f"{name!r} {cause}. Choose one of {', '.join(TYPES)}.")
    return TYPES[name.upper()]


class _Type(NamedTuple):
    """The levels of a type, and in a type with two levels of scales, the inner one's size and width."""

    levels: Sequence[int]
    sub_group: int = 0
    sub_bits: int = 0


_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SPECS = {
    "Q2_K": _Type(range(4), 16, 4),
    "Q3_K": _Type(range(-4, 4), 16, 6),
    "IQ4_XS": _Type(_UNEVEN, 32, 6),
    "IQ4_NL": _Type(_UNEVEN),
    "Q4_0": _Type(range(-8, 8)),
    "Q4_K": _Type(range(16), 32, 6),
    "Q4_1": _Type(range(16)),
    "Q5_0": _Type(range(-16, 16)),
    "Q5_K": _Type(range(32), 32, 6),
    "Q5_1": _Type(range(32)),
    "Q6_K": _Type(range(-32, 32), 16, 8),
    "Q8_0": _Type(range(-127, 128)),  # some of llama.cpp's kernels negate a code, so not -128
}
# The boundaries between uneven levels are multiples of a half, so one lookup rounds a value.
_DOUBLED_EDGES = [low + high for low, high in itertools.pairwise(_UNEVEN)]
_CODE_OF_HALF = tuple(bisect.bisect_right(_DOUBLED_EDGES, half) for half in range(-254, 227))
_LEVEL_OF_HALF = tuple(_UNEVEN[code] for code in _CODE_OF_HALF)
_FLOAT16 = float16()
_LEAST_FLOAT16 = 2.0**-24


class _Levels(Format):
    """The levels of a GGUF type, under float scales of either sign. A block of zeros has scale 0."""

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "gguf", {"name": self.levels}

    @property
    def limits(self) -> tuple[float, float]:
        levels = _SPECS[self.levels].levels
        return levels[0], levels[-1]

    @property
    def _is_even(self) -> bool:
        return not self.levels.startswith("IQ")

    def nearest(self, scaled: Tensor) -> Tensor:
        if self._is_even:
            return scaled.round_()
        halves = (scaled * 2).add_(254).nan_to_num_()
        return look_up(_LEVEL_OF_HALF, halves, scaled.dtype) + scaled.mul_(0)  # NaN stays NaN

    @property
    def has_zero(self) -> bool:
        return self.symmetric and self._is_even

    @property
    def masks_zeros(self) -> bool:
        return False

    @property
    def clip_margin(self) -> float:
        return 0.5 if self._is_even else 12.0

    @property
    def has_extra_negative_level(self) -> bool:
        return self.has_zero and -self.limits[0] > self.limits[1]

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return ("scale",) if self.symmetric else ("scale", "offset")

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        grid = super().cover(low, high)
        return {key: part * ((low != 0) | (high != 0)) for key, part in grid.items()}

    def encode(self, values: Tensor, grid: Grid) -> Tensor:
        grid = self.expand_grid(grid)
        return super().encode(values, {**grid, "scale": grid["scale"] + (grid["scale"] == 0)})

    def decode(self, levels: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        """The products are exact, and the sum is rounded to float32, as llama.cpp rounds it."""
        return downcast(super().decode(levels, self.expand_grid(grid), torch.float32), dtype)

    def round(self, values: Tensor, grid: Grid) -> Tensor:
        return super().round(values, self.expand_grid(grid))

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8 if self.has_zero else torch.uint8

    def to_codes(self, levels: Tensor) -> Tensor:
        if self._is_even:
            return levels.to(self.code_dtype)
        return look_up(_CODE_OF_HALF, levels * 2 + 254, torch.uint8)

    def from_codes(self, codes: Tensor) -> Tensor:
        return codes if self._is_even else look_up(_UNEVEN, codes)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return _packed(codes, self.bits, self.has_zero)

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        return _unpacked(packed, self.bits, count, self.has_zero).to(self.code_dtype)


class GGUF(_Levels):
    """A type with a float16 `scale`, and perhaps an `offset`, for each block."""

    group: int

    @property
    def name(self) -> str:
        return self.levels

    @property
    def block_bytes(self) -> int:
        """The size of one block in a file."""
        return self.group * self.bits // 8 + self.grid_bytes((1,), 2)

    @property
    def bits_per_weight(self) -> float:
        """The bits that a file takes for each weight, with the scales."""
        return 8 * self.block_bytes / self.group

    @property
    def integer_bits(self) -> int | None:
        return self.bits if self.has_zero and not _SPECS[self.levels].sub_group else None

    @property
    def needs_search(self) -> bool:
        return True

    @property
    def uncoupled(self) -> Format:
        group = _SPECS[self.levels].sub_group or self.group
        return _Levels(bits=self.bits, symmetric=self.symmetric, group=group, levels=self.levels)

    def describe_misfit(self, shape: Sequence[int], layout: Layout) -> str | None:
        inputs = layout.features(shape)[1]
        if layout.axes(shape)[3] > 1:
            return (
                f"is a convolution, and {self.name} is for matrices. Use sf.formats.integer for it"
            )
        if inputs % self.group == 0:
            return None
        fitting = [name for name, format in TYPES.items() if inputs % format.group == 0]
        fix = f"Use one of {', '.join(fitting)}" if fitting else "No GGUF type fits: leave it out"
        return (
            f"has rows of {inputs} inputs, and {self.name} needs a multiple of {self.group}. {fix}"
        )

    def round_scale(self, scale: Tensor) -> Tensor:
        """A subnormal float16 is coarse, so there a scale is rounded away from zero, and never to it."""
        is_coarse = scale.abs() < torch.finfo(torch.float16).tiny
        raised = (scale.abs() / _LEAST_FLOAT16).ceil() * _LEAST_FLOAT16 * scale.sign()
        return raised.where(is_coarse, _FLOAT16.round(scale, {}))

    def _nearest_scale(self, scale: Tensor) -> Tensor:
        return _FLOAT16.round(scale, {})

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        return self.snap(super().cover(low, high))

    def snap(self, grid: Grid) -> Grid:
        return {key: with_gradient_of(part, self._held(key, part)) for key, part in grid.items()}

    def _held(self, key: str, part: Tensor) -> Tensor:
        return self._nearest_scale(part.detach())

    def fit_blocks(self, values: Tensor, counts: Tensor | None, free: Grid | None) -> Grid:
        if free is None:
            free = search.search(self, values, counts)
        return self.snap({**free, "scale": self.round_scale(free["scale"])})

    def pack_grid(self, grid: Grid) -> Grid:
        return {key: part.half() for key, part in grid.items()}

    def unpack_grid(self, packed: Grid, blocks: tuple[int, ...], dtype: torch.dtype) -> Grid:
        if any(part.dtype != torch.float16 for part in packed.values()):
            raise ValueError(f"the scales of {self.name} are not float16")
        return super().unpack_grid(packed, blocks, dtype)

    def grid_bytes(self, blocks: tuple[int, ...], float_bytes: int) -> int:
        return math.prod(blocks) * (2 if self.symmetric else 4)


class SuperBlocks(GGUF):
    """A type in which each sub-block has the scale `scale * sub_scale`, and likewise an offset.

    The parts `sub_scale` and `sub_offset` are small integers. They have a block's sub-blocks along
    the axis on which its tile has its inputs.
    """

    @property
    def sub_bits(self) -> int:
        """The width of a sub-block's integers."""
        return _SPECS[self.levels].sub_bits

    @property
    def sub_blocks(self) -> int:
        return self.group // _SPECS[self.levels].sub_group

    @property
    def _sub_limits(self) -> tuple[int, int]:
        half = 2 ** (self.sub_bits - 1)
        return (-half, half - 1) if self.symmetric else (0, 2 * half - 1)

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return *super().grid_keys, *(f"sub_{key}" for key in super().grid_keys)

    def grid_shapes(self, shape: Sequence[int], layout: Layout) -> dict[str, tuple[int, ...]]:
        shapes = super().grid_shapes(shape, layout)
        inner = list(shapes["scale"])
        inner[2 if layout.transposed else 4] = self.sub_blocks
        return {key: tuple(inner) if key.startswith("sub_") else shapes[key] for key in shapes}

    def expand_grid(self, grid: Grid) -> Grid:
        if "sub_scale" not in grid:
            return grid
        axis = 2 if grid["sub_scale"].shape[2] > 1 else 4
        size = self.group // self.sub_blocks
        return {key: part.repeat_interleave(size, axis) for key, part in plain_grid(grid).items()}

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        raise ValueError(f"{self.name} is for weights. Give activations sf.formats.gguf('Q8_0').")

    def _held(self, key: str, part: Tensor) -> Tensor:
        if key.startswith("sub_"):
            return part.detach().round().clamp(*self._sub_limits)
        return super()._held(key, part)

    def fit_blocks(self, values: Tensor, counts: Tensor | None, free: Grid | None) -> Grid:
        searches = free is None
        if free is None:
            free = search.search(self, values, counts)
        grid, (bottom, top) = {}, self._sub_limits
        for key, part in free.items():
            low, high = part.amin(0, True), part.amax(0, True)
            grid[key] = self.round_scale(high.where(high > -low, low) / (bottom or top))
            grid[f"sub_{key}"] = part / (grid[key] + (grid[key] == 0))
        if searches:
            tried = self._neighbours(grid)
            errors = search.errors_on(self, values, counts, plain_grid({**grid, **tried}))
            grid |= search.best_of(tried, errors)
        # Zeros are exact on any scale, and this one lets them grow.
        is_blank = (free["scale"] == 0) & self.has_zero
        return self.snap({**grid, "sub_scale": grid["sub_scale"].where(~is_blank, top)})

    def hold(self, wanted: Grid, shared: Grid) -> Grid:
        subs = {f"sub_{key}": search.ratio(part, shared[key]) for key, part in wanted.items()}
        return {**shared, **self.snap(subs)}

    def _neighbours(self, grid: Grid) -> Grid:
        """The integers next to those of each sub-block, in all their combinations, stacked."""
        keys = [key for key in grid if key.startswith("sub_")]
        moves = zip(*itertools.product((0, -1, 1), repeat=len(keys)), strict=True)
        return {
            key: self._held(key, torch.stack([grid[key] + move for move in own]))
            for key, own in zip(keys, moves, strict=True)
        }

    def pack_grid(self, grid: Grid) -> Grid:
        return {
            key: _packed(part, self.sub_bits, self.symmetric)
            if key.startswith("sub_")
            else part.half()
            for key, part in grid.items()
        }

    def unpack_grid(self, packed: Grid, blocks: tuple[int, ...], dtype: torch.dtype) -> Grid:
        outer = {key: part for key, part in packed.items() if not key.startswith("sub_")}
        count = math.prod(blocks) * self.sub_blocks
        return super().unpack_grid(outer, blocks, dtype) | {
            key: _unpacked(part, self.sub_bits, count, self.symmetric).to(dtype)
            for key, part in packed.items()
            if key not in outer
        }

    def grid_bytes(self, blocks: tuple[int, ...], float_bytes: int) -> int:
        outer = super().grid_bytes(blocks, float_bytes)
        return outer + outer // 2 * self.sub_blocks * self.sub_bits // 8


def _packed(numbers: Tensor, bits: int, signed: bool) -> Tensor:
    return pack((numbers.cpu().short() + signed * 2 ** (bits - 1)).byte(), bits)


def _unpacked(packed: Tensor, bits: int, count: int, signed: bool) -> Tensor:
    return unpack(packed, bits, count).short() - (signed << bits - 1)


TYPES: dict[str, GGUF] = {
    name: (SuperBlocks if spec.sub_group else GGUF)(
        bits=(len(spec.levels) - 1).bit_length(),
        symmetric=spec.levels[0] < 0,
        group=256 if spec.sub_group else 32,
        levels=name,
        scale="float16",
    )
    for name, spec in _SPECS.items()
}
"""Every type by its name, from the smallest to the largest."""
