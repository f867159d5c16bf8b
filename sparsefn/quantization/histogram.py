"""A histogram that needs no range beforehand, so that one pass fills it and two simply add.

Its bins are the upper 16 bits of a float32, each under 1% wide. It is one tensor: the lowest and the
highest finite value, zero included, and then the counts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.formats.levels import upper_bits

_BINS = 2**16


def of(values: Tensor) -> Tensor:
    found = torch.zeros(2 + _BINS, dtype=torch.float64, device=values.device)
    flat = values.detach().permute(values.dim_order()).flatten()
    if len(flat):
        span = torch.stack(flat.aminmax())
        span = (
            span if span.isfinite().all() else torch.stack(flat.nan_to_num(0.0, 0.0, 0.0).aminmax())
        )
        found[0], found[1] = span[0].clamp(max=0), span[1].clamp(min=0)
        for piece in flat.split(CHUNK if flat.is_cpu else len(flat)):
            counts = upper_bits(piece).bincount()
            found[2 : 2 + len(counts)] += counts
    return found


def merged(first: Tensor, second: Tensor) -> Tensor:
    both = first + second
    both[0], both[1] = first[0].minimum(second[0]), first[1].maximum(second[1])
    return both


def bins(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """The middle of each finite bin that holds anything, and its count. Zero's bin is always there."""
    counts = histogram[2:]
    index = torch.arange(_BINS, dtype=torch.int32, device=counts.device)
    starts = (index << 16).view(torch.float32)
    middles = (index << 16 | 0x8000).view(torch.float32).where(starts != 0, 0.0)
    kept = ((counts > 0) & starts.isfinite()) | (index == 0)
    return middles[kept].clamp(float(histogram[0]), float(histogram[1])), counts[kept].float()
