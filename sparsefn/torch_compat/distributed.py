"""Asking a DTensor placement how it splits a tensor among ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def split_among_ranks(placement: Any, whole: Tensor, ranks: int) -> list[Tensor]:
    """The part of `whole` that each rank holds under a sharding `placement`, without padding.

    There is no fallback: `torch.chunk` would be wrong for the strided shards of FSDP over tensor
    parallelism.
    """
    if not hasattr(placement, "_split_tensor"):
        raise RuntimeError(
            f"torch {torch.__version__} does not say how {placement!r} splits a tensor, so sparsefn "
            "cannot work on this DTensor. Use data parallelism, or an earlier torch."
        )
    parts, _ = placement._split_tensor(whole, ranks, with_padding=False)
    return list(parts)
