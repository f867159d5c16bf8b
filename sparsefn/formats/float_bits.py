"""Reading the bits of floats, and going between levels and codes through a table."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.torch_compat.tracing import is_traced


def floor_power_of_two(values: Tensor) -> Tensor:
    """The largest power of two that is at most each magnitude: its exponent bits alone."""
    if is_traced() and not torch.compiler.is_compiling():  # torch 2.11 cannot vmap a view of bits
        return (values / (2 * values.frexp().mantissa)).where(values != 0, 0)
    if values.dtype == torch.float64:
        return (values.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return (values.view(torch.int32) & (0xFF << 23)).view(torch.float32)


def look_up(table: Sequence[float], index: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The entry of `table` at each of `index`."""
    entries = to_device(torch.tensor(table, dtype=dtype), index.device)
    return entries.index_select(0, index.flatten().int()).view(index.shape)


def codes_of(levels: Tensor, table: tuple[float, ...]) -> Tensor:
    """The index in `table` of each of `levels`. Their upper 16 bits must tell all levels apart."""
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
