"""Random numbers as a pure function of a seed, so that no generator is read or moved."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.sharding import Shard, is_sharded
from sparsefn.torch_compat.tracing import constant_when_traced

_WORD = 2**32 - 1


def uniform(like: Tensor, *keys: Tensor | int | str) -> Tensor:
    """Uniform float32 values between 0 and 1, with the shape and sharding of `like`.

    Each is a hash of `keys` and of its own index, so different keys give independent values.
    """
    stream: Any = 0x9E3779B9
    for key in keys:
        number = _hash_name(key) if isinstance(key, str) else key
        stream = _hash32(_hash32(stream ^ (number & _WORD)) ^ ((number >> 32) & _WORD))
    shard = Shard(like, tuple(like.placements)) if is_sharded(like) else None  # type: ignore[attr-defined]
    index = (
        torch.arange(like.numel(), device=like.device).view(like.shape)
        if shard is None
        else shard.places()
    )
    bits: Tensor = _hash32((_hash32((index & _WORD) ^ stream) + stream + (index >> 32)) & _WORD)
    values = ((bits >> 9).float() + 0.5) / 2**23
    return values if shard is None else shard.give(values)


def normal(like: Tensor, *keys: Tensor | int | str) -> Tensor:
    """Standard normal values, by the inverse distribution function of `uniform`."""
    return math.sqrt(2) * (2 * uniform(like, *keys) - 1).erfinv()


def _hash32(word: Any) -> Any:
    """A bijective hash of 32 bits. The factors are under 2^31, so int64 never overflows."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


@constant_when_traced
def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode())
