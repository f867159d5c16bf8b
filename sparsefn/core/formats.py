"""Number formats. Training, calibration and files all go through one `encode` and `decode`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.core.layout import WITHIN_BLOCK, Block
from sparsefn.core.trees import Leaves

__all__ = ["Integer", "integer"]

Grid = Leaves
"""What places codes on the number line: a `scale`, and a `zero_point` if asymmetric."""


@dataclass(frozen=True)
class Integer:
    """Evenly spaced levels, one of them exactly zero. `integer` makes one."""

    bits: int
    symmetric: bool = True
    group: int | None = None

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 2 to 8, not {self.bits!r}")
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise ValueError(f"group must be a positive whole number or None, not {self.group!r}")

    @property
    def name(self) -> str:
        group = f"_group{self.group}" if self.group else ""
        return f"{'int' if self.symmetric else 'uint'}{self.bits}{group}"

    @property
    def block(self) -> Block:
        """The weights that share a scale."""
        return 1, self.group, None

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code."""
        top = 2 ** (self.bits - 1) - 1
        return (-top, top) if self.symmetric else (0, 2**self.bits - 1)

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8 if self.symmetric else torch.uint8

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return ("scale",) if self.symmetric else ("scale", "zero_point")

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        """The finest grid that reaches `low`, `high` and zero."""
        low, high, top = widened(low), widened(high), self.limits[1]
        if self.symmetric:
            return {"scale": _positive(high.maximum(-low) / top)}
        low, high = low.clamp(max=0), high.clamp(min=0)
        # Halved first, so that the widest finite range does not overflow.
        scale = _positive((high / 2 - low / 2) / (top / 2))
        return {"scale": scale, "zero_point": (low / scale).abs().round().clamp(max=top)}

    def encode(self, values: Tensor, grid: Grid) -> Tensor:
        """The nearest codes, as floats. A value halfway between two goes to the even multiple."""
        codes = (widened(values) / grid["scale"]).round_()
        if not self.symmetric:
            codes = codes.add_(grid["zero_point"])
        return codes.clamp_min_(self.limits[0]).clamp_max_(self.limits[1])

    def decode(self, codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        values = (codes if self.symmetric else codes - grid["zero_point"]) * grid["scale"]
        if dtype == values.dtype:
            return values
        if dtype.itemsize < 4:  # the outermost level can lie past what a half float holds
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype)

    def fit(self, tiles: Tensor) -> Grid:
        """A grid for each block of a tiled weight, shaped to broadcast against it."""
        return self.cover(tiles.amin(WITHIN_BLOCK, True), tiles.amax(WITHIN_BLOCK, True))


def integer(bits: int, *, symmetric: bool = True, group: int | None = None) -> Integer:
    """Integers of 2 to 8 bits, with one scale per output, or per `group` inputs of each output.

    Symmetric codes run from -(2^(bits-1) - 1) to 2^(bits-1) - 1. Asymmetric codes run from 0 to
    2^bits - 1 around a zero point. A group that does not divide the inputs leaves a shorter last one.
    """
    return Integer(bits, bool(symmetric), group)


def _positive(scale: Tensor) -> Tensor:
    """A block of zeros takes the scale 1."""
    return scale.masked_fill_(scale == 0, 1)


def widened(values: Tensor) -> Tensor:
    """`values` in at least single precision."""
    return values if values.dtype == torch.float32 else values.to(wide_dtype(values))


def wide_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def round_activations(values: Tensor, format: Integer, grid: Grid) -> Tensor:
    """`values` moved onto the grid. The gradient passes wherever they were not clipped."""
    rounded = format.decode(format.encode(values.detach(), grid), grid, values.dtype)
    low, high = format.limits
    edges = [torch.full_like(grid["scale"], code) for code in (low - 0.5, high + 0.5)]
    clipped = values.clamp(*(format.decode(edge, grid, values.dtype) for edge in edges))
    return rounded + (clipped - clipped.detach())
