"""Processing a large tensor in chunks that fit the CPU's cache, with no full-size temporaries."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.trees import Leaves

CHUNK = 2**18
"""The number of values that stay in a CPU's cache from one operation to the next."""


def empty_like(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised contiguous tensor with the shape and device of `leaf`.

    numpy allocates large ones, because it asks Linux for huge pages, whose first write is three times
    faster.
    """
    size = leaf.numel() * dtype.itemsize
    if not leaf.is_cpu or size < 2**22:
        return leaf.new_empty(leaf.shape, dtype=dtype)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # align as torch does: it affects how products round
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(leaf.shape)


def chunk_slices(leaf: Tensor, axis: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cut `leaf` along `axis` into chunks of about `CHUNK` values. A GPU gets one chunk."""
    length = leaf.shape[axis]
    step = max(1, CHUNK * length // leaf.numel()) if leaf.is_cpu else length
    for at in range(0, length, step):
        yield (*[slice(None)] * axis, slice(at, at + step))


def map_chunks(
    fn: Callable[[Tensor, Leaves], Tensor], tiles: Tensor, grid: Leaves, dtype: torch.dtype
) -> Tensor:
    """Computes `fn(tiles, grid)` chunk by chunk.

    `fn` must be elementwise. `grid` holds tensors with a value for each block, such as scales.
    """
    out, axis = empty_like(tiles, dtype), 1 if tiles.shape[1] > 1 else 2
    if axis == 2 and any(part.ndim and part.shape[2] > 1 for part in grid.values()):
        axis = 3  # the one row of blocks has sub-blocks, which must stay together
    for span in chunk_slices(tiles, axis):
        part = {k: v[span] if v.ndim and v.shape[axis] > 1 else v for k, v in grid.items()}
        out[span] = fn(tiles[span], part)
    return out
