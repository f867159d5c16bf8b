"""The sets of numbers that a code can stand for, before any scale."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.torch_compat.tracing import is_traced


class Levels(NamedTuple):
    """One set of levels.

    Attributes:
        bits: the width of a code.
        top: the largest level.
        nearest: takes values between `-top` and `top`, which it may overwrite, to levels.
        table: the level of each code, or None where the codes are the levels themselves.
        dtype: what holds the codes.
    """

    bits: int
    top: float
    nearest: Callable[[Tensor], Tensor]
    table: tuple[float, ...] | None = None
    dtype: torch.dtype = torch.uint8


def floor_power_of_two(values: Tensor) -> Tensor:
    """The largest power of two that is at most each magnitude: its exponent bits alone."""
    if is_traced() and not torch.compiler.is_compiling():  # torch 2.11 cannot vmap a view of bits
        return (values / (2 * values.frexp().mantissa)).where(values != 0, 0)
    if values.dtype == torch.float64:
        return (values.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return (values.view(torch.int32) & (0xFF << 23)).view(torch.float32)


def _nearest_float(mantissa: int, least_normal: float, values: Tensor) -> Tensor:
    """Ties go to the even mantissa. This is arithmetic, because the compiler drops a cast and back."""
    spacing = floor_power_of_two(values).clamp_min_(least_normal).mul_(2.0**-mantissa)
    return values.div_(spacing).round_().mul_(spacing)


def _minifloat(exponent: int, mantissa: int, top: float) -> Levels:
    """A sign, an exponent and a mantissa, with subnormals. Codes past `top` are never written."""
    least = 2.0 ** (2 - 2 ** (exponent - 1))
    sizes = [
        least * (m / 2**mantissa if e == 0 else 2 ** (e - 1) * (1 + m / 2**mantissa))
        for e, m in itertools.product(range(2**exponent), range(2**mantissa))
    ]
    table = tuple(sign * size if size <= top else math.nan for sign in (1, -1) for size in sizes)
    nearest = functools.partial(_nearest_float, mantissa, least)
    return Levels(1 + exponent + mantissa, top, nearest, table)


def _half(dtype: torch.dtype, mantissa: int) -> Levels:
    limits = torch.finfo(dtype)
    return Levels(
        16, limits.max, functools.partial(_nearest_float, mantissa, limits.tiny), None, dtype
    )


# Quantiles of the normal distribution, as published with QLoRA (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_EDGES = (*((low + high) / 2 for low, high in itertools.pairwise(_NF4)), math.inf)
_CELLS = 16
_PASSED = tuple(sum(edge < cell / _CELLS - 1 for edge in _EDGES) for cell in range(2 * _CELLS + 1))


def _nearest_nf4(values: Tensor) -> Tensor:
    """Ties go to the lower level."""
    # Each cell of a fine grid holds at most one boundary: two lookups, where a search takes four.
    cell = ((values + 1) * _CELLS).nan_to_num_().int().flatten()

    def looked_up(table: tuple[float, ...], index: Tensor, dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(table, dtype=dtype), index.device).index_select(0, index)

    passed = looked_up(_PASSED, cell, torch.int32)
    above = values.flatten() > looked_up(_EDGES, passed, values.dtype)
    levels = looked_up(_NF4, passed + above, values.dtype)
    return levels.view(values.shape) + values.mul_(0)  # NaN stays NaN


LEVELS = {
    "ternary": Levels(2, 1, Tensor.round_, None, torch.int8),
    "e2m1": _minifloat(2, 1, 6.0),
    "e4m3": _minifloat(4, 3, 448.0),
    "e5m2": _minifloat(5, 2, 57344.0),
    "nf4": Levels(4, 1.0, _nearest_nf4, _NF4),
    "bfloat16": _half(torch.bfloat16, 7),
    "float16": _half(torch.float16, 10),
}


def codes_of(levels: Tensor, table: tuple[float, ...]) -> Tensor:
    """The place in `table` of each of `levels`. Their upper 16 bits tell all levels apart."""
    lookup = _lookup(table).to(levels.device)
    return lookup.index_select(0, upper_bits(levels).flatten()).view(levels.shape)


@functools.cache
def _lookup(table: tuple[float, ...]) -> Tensor:
    lookup = torch.zeros(2**16, dtype=torch.uint8, device="cpu")
    known = upper_bits(torch.tensor(table, dtype=torch.float32, device="cpu"))
    lookup[known] = torch.arange(len(table), device="cpu").byte()
    return lookup


def upper_bits(values: Tensor) -> Tensor:
    """The sign, the exponent and seven bits of the mantissa of each value, from 0 to 65535."""
    return (values.float().view(torch.int32) >> 16).bitwise_and_(0xFFFF)
