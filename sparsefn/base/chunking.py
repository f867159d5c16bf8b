"""Working on a large leaf without touching fresh memory more than once."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.trees import Leaves

CHUNK = 2**18
"""Values that stay in a CPU's cache from one pass to the next."""


def empty_like(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous. numpy asks Linux for huge pages, three times cheaper to touch the first time."""
    size = leaf.numel() * dtype.itemsize
    if not leaf.is_cpu or size < 2**22:
        return leaf.new_empty(leaf.shape, dtype=dtype)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # torch's own alignment: matrix products round by it
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(leaf.shape)


def chunk_slices(leaf: Tensor, axis: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut `leaf` along `axis` into pieces."""
    length = leaf.shape[axis]
    step = max(1, CHUNK * length // leaf.numel()) if leaf.is_cpu else length
    for at in range(0, length, step):
        yield (*[slice(None)] * axis, slice(at, at + step))


def map_chunks(
    fn: Callable[[Tensor, Leaves], Tensor], tiles: Tensor, grid: Leaves, dtype: torch.dtype
) -> Tensor:
    """`fn(tiles, grid)`, for a function of each value and its own block's grid."""
    out, axis = empty_like(tiles, dtype), 1 if tiles.shape[1] > 1 else 2
    for span in chunk_slices(tiles, axis):
        part = {k: v[span] if v.ndim and v.shape[axis] > 1 else v for k, v in grid.items()}
        out[span] = fn(tiles[span], part)
    return out
