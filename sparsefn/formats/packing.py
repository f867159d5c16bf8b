"""Codes packed end to end, lowest bit first, and scales in the fewest bytes that hold them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format, Grid

_SCALE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def pack_codes(codes: Tensor, format: Format) -> Tensor:
    if format.bits == 16:
        return codes
    return pack(
        codes.view(torch.uint8).add(_offset(format)).bitwise_and_(2**format.bits - 1), format.bits
    )


def unpack_codes(packed: Tensor, format: Format, count: int) -> Tensor:
    if format.bits == 16:
        if packed.shape != (count,) or packed.dtype != format.code_dtype:
            raise ValueError(
                f"{count} values of {format.name} are claimed for {packed.nbytes} bytes"
            )
        return packed.clone()
    codes, spare = unpack(packed, format.bits, count).sub_(_offset(format)), 8 - format.bits
    if format.code_dtype == torch.uint8:
        return codes
    return codes.bitwise_left_shift_(spare).view(torch.int8).bitwise_right_shift_(spare)  # signs


def pack_grid(grid: Grid, format: Format) -> Grid:
    packed = dict(grid)
    if "zero_point" in grid:
        packed["zero_point"] = grid["zero_point"].to(torch.uint8)
    if "scale" in grid and format.scale in _SCALE_DTYPES:
        packed["scale"] = grid["scale"].to(_SCALE_DTYPES[format.scale]).view(torch.uint8)
    return packed


def unpack_grid(packed: Grid, format: Format, dtype: torch.dtype) -> Grid:
    if "scale" in packed and format.scale in _SCALE_DTYPES:
        packed = {**packed, "scale": packed["scale"].view(_SCALE_DTYPES[format.scale])}
    return {key: part.to(dtype, copy=True) for key, part in packed.items()}


def stored_bytes(leaf: Tensor | Compressed) -> int:
    """What a file holds for this leaf's values, mask and scales."""
    if isinstance(leaf, Tensor):
        return _length(leaf.numel(), 1) if leaf.dtype == torch.bool else leaf.nbytes
    kept = None if leaf.mask is None else int(leaf.mask.count_nonzero())
    return bytes_for(leaf.shape, leaf.dtype, kept, leaf.format, leaf.layout)


def bytes_for(
    shape: Sequence[int],
    dtype: torch.dtype,
    kept: int | None,
    format: Format | None,
    layout: Layout,
) -> int:
    """The same, before there is a leaf. `kept` is None where there is no mask."""
    count = math.prod(shape)
    size = _length(count if kept is None else kept, format.bits if format else 8 * dtype.itemsize)
    if format is not None and format.grid_keys:
        wide = max(4, dtype.itemsize)
        each = (1 if format.scale in _SCALE_DTYPES else wide) + (not format.symmetric)
        size += each * math.prod(layout.block_grid(shape, format.block)) + wide * (
            format.scale == "e4m3"
        )
    return size if kept is None else size + _length(count, 1)


def _offset(format: Format) -> int:
    """What a signed code is stored above. Bytes wrap around, and so does the lowest code."""
    return 2 ** (format.bits - 1) - 1 if format.code_dtype == torch.int8 else 0


def pack(numbers: Tensor, bits: int) -> Tensor:
    """Bytes that hold `bits` bits of each of `numbers`, which are bool or uint8."""
    flat = numbers.reshape(-1).numpy().view(np.uint8)
    if bits == 1:
        return torch.from_numpy(np.packbits(flat, bitorder="little"))
    if bits == 8:
        return torch.from_numpy(flat)
    # Eight numbers fill `bits` whole bytes, so each eight are joined in one 64-bit word.
    eights = np.pad(flat, (0, -len(flat) % 8)).reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for place in range(8):
        words |= eights[:, place].astype("<u8") << np.uint64(place * bits)
    packed = words.view(np.uint8).reshape(-1, 8)[:, :bits].flatten()
    return torch.from_numpy(packed[: _length(len(flat), bits)])


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The `count` numbers in `packed`, as uint8. The count is checked before anything is allocated."""
    if packed.dtype != torch.uint8 or packed.shape != (_length(count, bits),):
        raise ValueError(f"{count} values of {bits} bits are claimed for {packed.nbytes} bytes")
    flat = packed.numpy()
    if bits == 1:
        return torch.from_numpy(np.unpackbits(flat, count=count, bitorder="little"))
    if bits == 8:
        return packed.clone()
    whole = np.pad(flat, (0, -len(flat) % bits)).reshape(-1, bits)
    words = np.pad(whole, ((0, 0), (0, 8 - bits))).view("<u8")[:, 0]
    eights = np.empty((len(words), 8), np.uint8)
    for place in range(8):
        eights[:, place] = (words >> np.uint64(place * bits)) & np.uint64(2**bits - 1)
    return torch.from_numpy(eights.reshape(-1)[:count])


def _length(count: int, bits: int) -> int:
    return (count * bits + 7) // 8
