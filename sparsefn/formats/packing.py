"""Numbers packed end to end, lowest bit first, and the bytes that a leaf takes in a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.layout import Layout

if TYPE_CHECKING:
    from sparsefn.formats.compressed import Compressed
    from sparsefn.formats.format import Format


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
    """`stored_bytes`, before there is a leaf. `kept` is None where there is no mask."""
    count = math.prod(shape)
    size = _length(count if kept is None else kept, format.bits if format else 8 * dtype.itemsize)
    if format is not None:
        size += format.grid_bytes(layout.block_grid(shape, format.block), max(4, dtype.itemsize))
    if kept is None:
        return size
    return size + (8 * (count - kept) if lists_zeros(format, count, kept) else _length(count, 1))


def lists_zeros(format: Format | None, count: int, kept: int) -> bool:
    """Whether a file lists a leaf's zeros by index. A mask for a few would double a 1-bit weight."""
    return format is not None and format.masks_zeros and 64 * (count - kept) < count


def pack(numbers: Tensor, bits: int) -> Tensor:
    """Bytes that hold `bits` bits of each of `numbers`, which are bool, uint8, or past 8 bits int32."""
    if bits > 8:
        pairs = numbers.reshape(-1, 1).numpy().astype("<u2").view(np.uint8)
        if bits < 16:
            pairs = np.packbits(np.unpackbits(pairs, 1, bits, "little"), bitorder="little")
        return torch.from_numpy(pairs.reshape(-1))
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
    """The `count` numbers in `packed`, as `pack` takes them. The count is checked first."""
    if packed.dtype != torch.uint8 or packed.shape != (_length(count, bits),):
        raise ValueError(f"{count} values of {bits} bits are claimed for {packed.nbytes} bytes")
    flat = packed.numpy()
    if bits > 8:
        if bits < 16:
            digits = np.unpackbits(flat, count=count * bits, bitorder="little")
            flat = np.packbits(digits.reshape(count, bits), 1, "little").reshape(-1)
        return torch.from_numpy(flat.view("<u2").astype(np.int32))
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
