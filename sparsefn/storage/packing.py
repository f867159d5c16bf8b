"""Small unsigned numbers packed end to end, lowest bit first."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def pack(numbers: Tensor, bits: int) -> Tensor:
    """Bytes that hold `bits` bits of each of `numbers`, which are bool or uint8."""
    flat = numbers.reshape(-1).numpy().view(np.uint8)
    if bits == 1:
        return torch.from_numpy(np.packbits(flat, bitorder="little"))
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
    whole = np.pad(flat, (0, -len(flat) % bits)).reshape(-1, bits)
    words = np.pad(whole, ((0, 0), (0, 8 - bits))).view("<u8")[:, 0]
    eights = np.empty((len(words), 8), np.uint8)
    for place in range(8):
        eights[:, place] = (words >> np.uint64(place * bits)) & np.uint64(2**bits - 1)
    return torch.from_numpy(eights.reshape(-1)[:count])


def _length(count: int, bits: int) -> int:
    return (count * bits + 7) // 8
