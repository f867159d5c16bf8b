"""Integer formats, from one bit to sixteen."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.formats.float_bits import floor_power_of_two
from sparsefn.formats.format import Format, Grid, Shared, Span, block_fields
from sparsefn.formats.packing import pack, unpack

WIDTHS = range(1, 17)


def integer(
    bits: int,
    *,
    symmetric: bool = True,
    group: int | None = None,
    block: Shared = None,
    power_of_two: bool = False,
) -> Format:
    """Integers of 1 to 16 bits, with a scale for each output unless `group` or `block` is given.

    A value is `scale * level` for signed levels from `-2^(bits-1)` to `2^(bits-1) - 1`, or
    `scale * (level - zero_point)` for unsigned levels from 0 to `2^bits - 1`. One signed bit is
    `sign(w) * mean(|w|)`, as in XNOR-Net (Rastegari et al., 2016, arXiv:1603.05279).

    Args:
        bits: the width of a code.
        symmetric: signed levels. If False, they are unsigned and each block has a zero point.
        group: a scale for this many inputs of each output.
        block: a scale for each `(outputs, inputs)`, where None is a whole axis, or one for the
            whole "tensor".
        power_of_two: fixed point, in which each scale is a power of two.

    Returns:
        The format.

    >>> sf.formats.integer(4, group=64)
    Format(int4_group64)
    >>> tx, w = sf.quantize("*", sf.formats.integer(1)), torch.tensor([[1.0, -3.0]])
    >>> tx.view(w, tx.init(w))
    tensor([[ 2., -2.]])
    """
    if type(bits) is not int or bits not in WIDTHS:
        raise ValueError(f"bits must be a whole number from 1 to 16, not {bits!r}")
    return (Binary if bits == 1 and symmetric else Integer)(
        bits=bits,
        symmetric=bool(symmetric),
        levels="integer",
        scale="power_of_two" if power_of_two else "float",
        **block_fields(group, block),
    )


def ternary(*, group: int | None = None, block: Shared = None) -> Format:
    """The levels -1, 0 and 1, in two bits. By default, a weight's scales minimise squared error.

    Args:
        group: a scale for this many inputs of each output, in place of one for the whole output.
        block: a scale for each `(outputs, inputs)`, where None is a whole axis, or one for the
            whole "tensor".

    Returns:
        The format.

    >>> sf.formats.ternary().limits
    (-1, 1)
    """
    return Ternary(bits=2, levels="ternary", **block_fields(group, block))


class Integer(Format):
    """Two's complement levels, or unsigned ones around a zero point. Ties round to even."""

    @property
    def _stem(self) -> str:
        return f"{'int' if self.symmetric else 'uint'}{self.bits}"

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        arguments: dict[str, Any] = {"bits": self.bits}
        if not self.symmetric:
            arguments["symmetric"] = False
        if not self.has_free_scale:
            arguments["power_of_two"] = True
        return "integer", arguments | self._block_arguments()

    @property
    def limits(self) -> tuple[float, float]:
        half = 2 ** (self.bits - 1)
        return (-half, half - 1) if self.symmetric else (0, 2 * half - 1)

    def nearest(self, scaled: Tensor) -> Tensor:
        return scaled.round_()

    @property
    def clip_margin(self) -> float:
        return 0.5

    @property
    def integer_bits(self) -> int:
        return max(2, self.bits)

    @property
    def has_extra_negative_level(self) -> bool:
        return -self.limits[0] > self.limits[1]

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return ("scale",) if self.symmetric else ("scale", "zero_point")

    @property
    def needs_search(self) -> bool:
        return self.limits == (0, 1)

    @property
    def has_free_scale(self) -> bool:
        return self.scale == "float"

    def round_scale(self, scale: Tensor) -> Tensor:
        """A power of two is rounded up, so that nothing is clipped."""
        if self.has_free_scale:
            return scale
        below = floor_power_of_two(scale).clamp(min=torch.finfo(scale.dtype).tiny)
        return torch.where(below < scale, 2 * below, below)

    def _nearest_scale(self, scale: Tensor) -> Tensor:
        return scale if self.has_free_scale else self.round_scale(scale * 0.5**0.5)

    @property
    def code_dtype(self) -> torch.dtype:
        if not self.symmetric:
            return super().code_dtype
        return torch.int8 if self.bits <= 8 else torch.int16

    def pack_codes(self, codes: Tensor) -> Tensor:
        """A signed level is stored as `level + 2^(bits-1) - 1`, modulo `2^bits`."""
        if not self.symmetric:
            return pack(codes, self.bits)
        unsigned = codes.view(torch.uint8) if self.bits <= 8 else codes.int()
        return pack(unsigned.add(self._bias).bitwise_and_(2**self.bits - 1), self.bits)

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        codes = unpack(packed, self.bits, count)
        if not self.symmetric:
            return codes
        signed = codes.sub_(self._bias).view(torch.int8) if self.bits <= 8 else codes - self._bias
        spare = 8 * signed.itemsize - self.bits  # shifting there and back extends the sign
        return signed.bitwise_left_shift_(spare).bitwise_right_shift_(spare).to(self.code_dtype)

    @property
    def _bias(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def pack_grid(self, grid: Grid) -> Grid:
        if self.symmetric:
            return grid
        return {**grid, "zero_point": self.to_codes(grid["zero_point"])}

    def grid_bytes(self, blocks: tuple[int, ...], float_bytes: int) -> int:
        return math.prod(blocks) * (float_bytes + (not self.symmetric) * self.code_dtype.itemsize)


class Ternary(Integer):
    """Two signed bits without their lowest level."""

    @property
    def _stem(self) -> str:
        return self.levels

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "ternary", self._block_arguments()

    @property
    def limits(self) -> tuple[float, float]:
        return -1, 1

    @property
    def needs_search(self) -> bool:
        return True


class Binary(Integer):
    """The levels -1 and 1."""

    @property
    def limits(self) -> tuple[float, float]:
        return -1, 1

    def nearest(self, scaled: Tensor) -> Tensor:
        return scaled.sign().add_(0.5).sign_().add_(scaled * 0)  # zero goes up, and NaN stays NaN

    @property
    def has_zero(self) -> bool:
        return False

    @property
    def clip_margin(self) -> float:
        return 1.0

    def span(self, values: Tensor, axes: tuple[int, ...]) -> Span:
        """The mean magnitude, which has the least squared error. Zeros stay, so they do not count."""
        count = (values != 0).sum(axes, True).clamp(min=1)
        mean = (upcast(values).abs() / count).sum(axes, True)
        return -mean, mean

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack(codes > 0, 1)

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        return unpack(packed, 1, count).view(torch.int8).mul_(2).sub_(1)
