"""Floating-point formats: FP8, the block-scaled FP4 formats, and the 16-bit floats."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.formats.float_bits import codes_of, floor_power_of_two, look_up
from sparsefn.formats.format import Format, Grid, Shared, block_fields, nonzero_scale


def fp8(
    kind: Literal["e4m3", "e5m2"] = "e4m3", *, group: int | None = None, block: Shared = None
) -> Format:
    """The Open Compute Project's 8-bit floats (Micikevicius et al., 2022, arXiv:2209.05433).

    Values past the largest level saturate.

    Args:
        kind: "e4m3" reaches 448, and "e5m2" reaches 57344 with one bit less of precision.
        group: a scale for this many inputs of each output, in place of one for the whole output.
        block: a scale for each `(outputs, inputs)`, where None is a whole axis, or one for the
            whole "tensor".

    Returns:
        The format.

    >>> sf.formats.fp8(block=(128, 128))
    Format(e4m3_block128x128)
    """
    if kind not in ("e4m3", "e5m2"):
        raise ValueError(f"kind must be 'e4m3' or 'e5m2', not {kind!r}")
    return Minifloat(bits=8, levels=kind, **block_fields(group, block))


def mxfp4() -> Format:
    """The Open Compute Project's MXFP4: 4-bit floats up to 6, with a power of two for each 32.

    A block's scale is `2^(floor(log2(max |w|)) - 2)` (Rouhani et al., 2023, arXiv:2310.10537). A
    search may double or halve it. For an activation it is doubled if the largest value would be 7 or
    more, as compressed-tensors does.

    Returns:
        The format.

    >>> sf.formats.mxfp4()
    Format(e2m1_group32_e8m0)
    """
    return MXFP4(bits=4, group=32, levels="e2m1", scale="e8m0")


def nvfp4() -> Format:
    """NVIDIA's NVFP4: 4-bit floats up to 6, with an FP8 scale for each 16 and a float for the tensor.

    Returns:
        The format.

    >>> sf.formats.nvfp4().grid_keys
    ('scale', 'tensor_scale')
    """
    return NVFP4(bits=4, group=16, levels="e2m1", scale="e4m3")


def bfloat16() -> Format:
    """Plain bfloat16, with no scale.

    Returns:
        The format.

    >>> sf.formats.bfloat16().round(torch.tensor([257.0]), {})
    tensor([256.])
    """
    return Half(bits=16, levels="bfloat16", scale="none")


def float16() -> Format:
    """Plain float16, with no scale. Values past the largest saturate.

    Returns:
        The format.

    >>> sf.formats.float16().round(torch.tensor([1e6]), {})
    tensor([65504.])
    """
    return Half(bits=16, levels="float16", scale="none")


class _FloatType(NamedTuple):
    """A sign, an exponent and a mantissa, with subnormals. `table` has the level of each code."""

    mantissa: int
    least_normal: float
    largest: float
    table: tuple[float, ...] = ()


def _small_type(exponent: int, mantissa: int, largest: float) -> _FloatType:
    least = 2.0 ** (2 - 2 ** (exponent - 1))
    sizes = [
        least * (m / 2**mantissa if e == 0 else 2 ** (e - 1) * (1 + m / 2**mantissa))
        for e, m in itertools.product(range(2**exponent), range(2**mantissa))
    ]
    table = (sign * size if size <= largest else math.nan for sign in (1, -1) for size in sizes)
    return _FloatType(mantissa, least, largest, tuple(table))


_TYPES = {
    "e2m1": _small_type(2, 1, 6.0),
    "e4m3": _small_type(4, 3, 448.0),
    "e5m2": _small_type(5, 2, 57344.0),
    "bfloat16": _FloatType(7, torch.finfo(torch.bfloat16).tiny, torch.finfo(torch.bfloat16).max),
    "float16": _FloatType(10, torch.finfo(torch.float16).tiny, torch.finfo(torch.float16).max),
}
_LEAST_E4M3 = 2.0**-9
_ROUNDS_UP_SOONER = 0.15 * _LEAST_E4M3
# As close as FP8's own steps. At 1.5 the largest value lands on 4, below the wide gap up to 6.
_NVFP4_RATIOS = tuple(2 ** (step / 11) for step in sorted(range(-6, 9), key=abs))


def _nearest_float(values: Tensor, kind: _FloatType) -> Tensor:
    """Ties go to the even mantissa. This is arithmetic, because the compiler drops a cast and back."""
    spacing = floor_power_of_two(values).clamp_min_(kind.least_normal).mul_(2.0**-kind.mantissa)
    return values.div_(spacing).round_().mul_(spacing)


class _Float(Format):
    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return self.levels, {}

    @property
    def limits(self) -> tuple[float, float]:
        return -_TYPES[self.levels].largest, _TYPES[self.levels].largest

    def nearest(self, scaled: Tensor) -> Tensor:
        return _nearest_float(scaled, _TYPES[self.levels])


class Half(_Float):
    """A 16-bit float with no scale, whose codes are tensors of its own dtype."""

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return ()

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        return {}

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.levels == "bfloat16" else torch.float16

    def from_codes(self, codes: Tensor) -> Tensor:
        return codes.float()

    def pack_codes(self, codes: Tensor) -> Tensor:
        return codes

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        if packed.shape != (count,) or packed.dtype != self.code_dtype:
            raise ValueError(f"{count} values of {self.name} are claimed for {packed.nbytes} bytes")
        return packed.clone()


class Minifloat(_Float):
    """A float of at most 8 bits, whose code is its bit pattern."""

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "fp8", {"kind": self.levels, **self._block_arguments()}

    def to_codes(self, levels: Tensor) -> Tensor:
        return codes_of(levels, _TYPES[self.levels].table)

    def from_codes(self, codes: Tensor) -> Tensor:
        return look_up(_TYPES[self.levels].table, codes)


class _ByteScaled(Minifloat):
    """A minifloat whose scales are 8-bit floats, which a file holds as bytes."""

    scale_dtype: torch.dtype

    def pack_grid(self, grid: Grid) -> Grid:
        return {**grid, "scale": grid["scale"].to(self.scale_dtype).view(torch.uint8)}

    def unpack_grid(self, packed: Grid, blocks: tuple[int, ...], dtype: torch.dtype) -> Grid:
        scale = packed["scale"].view(self.scale_dtype)
        return super().unpack_grid({**packed, "scale": scale}, blocks, dtype)

    def grid_bytes(self, blocks: tuple[int, ...], float_bytes: int) -> int:
        return math.prod(blocks) + float_bytes * ("tensor_scale" in self.grid_keys)


class MXFP4(_ByteScaled):
    scale_dtype = torch.float8_e8m0fnu

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "mxfp4", {}

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        # The specification lines up the exponents with that of the top level, and may clip a little.
        return {"scale": self.round_scale(upcast(high).maximum(-upcast(low)) / 4.0)}

    def cover_dynamically(self, low: Tensor, high: Tensor) -> Grid:
        size = upcast(high).maximum(-upcast(low))
        scale = self.round_scale(size / 4.0)
        return {"scale": scale.where(size < 7 * scale, 2 * scale)}

    @property
    def search_ratios(self) -> tuple[float, ...]:
        return 1.0, 2.0, 0.5

    def round_scale(self, scale: Tensor) -> Tensor:
        return floor_power_of_two(scale).clamp(2.0**-126, 2.0**127)

    def _nearest_scale(self, scale: Tensor) -> Tensor:
        return self.round_scale(scale * 2**0.5)


class NVFP4(_ByteScaled):
    scale_dtype = torch.float8_e4m3fn

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "nvfp4", {}

    @property
    def grid_keys(self) -> tuple[str, ...]:
        return "scale", "tensor_scale"

    @property
    def uncoupled(self) -> Format:
        return _FLOAT_SCALED_FP4

    @property
    def search_ratios(self) -> tuple[float, ...]:
        return _NVFP4_RATIOS

    def under(self, tensor_scale: Tensor) -> Format:
        """This format with its tensor scale fixed, which leaves each block to itself."""
        return _NVFP4Under(bits=4, group=16, levels="e2m1", scale="e4m3", fixed=tensor_scale)

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        size = upcast(high).maximum(-upcast(low))
        whole = self.tensor_scale(size.amax())
        scale = (size / self.limits[1] / whole).clamp(min=_TYPES["e4m3"].least_normal)
        return {"scale": self.round_scale(scale), "tensor_scale": whole}

    def tensor_scale(self, largest: Tensor) -> Tensor:
        """The tensor scale at which the top level, under the top block scale, is `largest`."""
        whole = nonzero_scale(largest / (self.limits[1] * _TYPES["e4m3"].largest))
        # Folders hold its reciprocal, from which this very float must come back.
        again = whole.reciprocal().reciprocal()
        return again.where(again > 0, whole)

    def cover_under(self, low: Tensor, high: Tensor, tensor_scale: Tensor) -> Grid:
        """`cover`, with a tensor scale that was chosen elsewhere."""
        size = upcast(high).maximum(-upcast(low))
        tensor_scale = tensor_scale.to(size)
        scale = size / self.limits[1] / tensor_scale
        # Subnormal scales lie far apart, and to round one down clips more than to round it up costs.
        coarse = scale < _TYPES["e4m3"].least_normal
        scale = torch.where(coarse, scale + _ROUNDS_UP_SOONER, scale)
        return {"scale": self.round_scale(scale), "tensor_scale": tensor_scale}

    def round_scale(self, scale: Tensor) -> Tensor:
        kind = _TYPES["e4m3"]
        return _nearest_float(scale.clamp(_LEAST_E4M3, kind.largest), kind)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _NVFP4Under(NVFP4):
    fixed: Tensor

    @property
    def uncoupled(self) -> Format:
        return self

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        return self.cover_under(low, high, self.fixed)


_FLOAT_SCALED_FP4 = Minifloat(bits=4, group=16, levels="e2m1")
