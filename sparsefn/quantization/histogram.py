"""A histogram that needs no range beforehand, so that one pass fills it and two simply add.

It is one tensor: the lowest and the highest finite value, zero included, then the counts of values,
and optionally the counts of peaks. A value's bin is the upper 16 bits of its float32, which is under
1% wide. A peak is the largest magnitude of one token or pixel, and has four bins to an octave.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.formats.float_bits import upper_bits

_BINS = 2**16
_PEAK_BINS, _PEAK_SHIFT = 2**10, 21
# (q, k): a token may be an outlier if its peak is over k times the quantile q of all peaks. The
# second is for an outlier that has spread over a whole sample, as it does in a convolutional network.
_FENCES = (0.99, 4), (0.75, 16)


def of(values: Tensor, feature_axis: int | None = None) -> Tensor:
    """The histogram of `values`. With a `feature_axis`, it also counts the peaks along that."""
    values = values.detach()
    size = 2 + _BINS + (0 if feature_axis is None else _PEAK_BINS)
    found = torch.zeros(size, dtype=torch.float64, device=values.device)
    if values.numel() == 0:
        return found
    flat = values.permute(values.dim_order()).flatten()
    span = torch.stack(flat.aminmax())
    if not span.isfinite().all():
        span = torch.stack(flat.nan_to_num(0.0, 0.0, 0.0).aminmax())
    found[0], found[1] = span[0].clamp(max=0), span[1].clamp(min=0)
    for piece in flat.split(CHUNK if flat.is_cpu else len(flat)):
        counts = upper_bits(piece).bincount()
        found[2 : 2 + len(counts)] += counts
    if feature_axis is not None:
        peaks = values.amax(feature_axis).maximum(-values.amin(feature_axis)).abs().float()
        index = peaks.flatten().view(torch.int32) >> _PEAK_SHIFT
        found[2 + _BINS :] = index.bincount(minlength=_PEAK_BINS)
    return found


def merged(first: Tensor, second: Tensor) -> Tensor:
    both = first + second
    both[0], both[1] = first[0].minimum(second[0]), first[1].maximum(second[1])
    return both


def bins(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """The middle of each finite bin that holds anything, and its count. Zero's bin is always there."""
    counts = histogram[2 : 2 + _BINS]
    index = torch.arange(_BINS, dtype=torch.int32, device=counts.device)
    starts = (index << 16).view(torch.float32)
    middles = (index << 16 | 0x8000).view(torch.float32).where(starts != 0, 0.0)
    kept = ((counts > 0) & starts.isfinite()) | (index == 0)
    return middles[kept].clamp(float(histogram[0]), float(histogram[1])), counts[kept].float()


def is_empty(histogram: Tensor) -> bool:
    """Whether it has counted no finite value."""
    return not (histogram[:2].any() or bins(histogram)[1].any())


def outlier_limits(histogram: Tensor) -> list[float]:
    """Magnitudes that part ordinary tokens from far larger ones, widest first. Often there is none."""
    counts = histogram[2 + _BINS :].cpu()
    index = torch.arange(_PEAK_BINS, dtype=torch.int32, device="cpu")
    starts = (index << _PEAK_SHIFT).view(torch.float32)
    kept = (counts > 0) & (starts > 0) & starts.isfinite()
    if not kept.any():
        return []
    peaks = ((index[kept] + 1) << _PEAK_SHIFT).view(torch.float32)  # each bin's upper edge
    below = counts[kept].cumsum(0)
    limits = [float(peaks[-1])]
    for quantile, factor in _FENCES:
        fence = factor * peaks[(below < quantile * below[-1]).sum()]
        limit = float(peaks[peaks <= fence][-1])
        if 2 * limit <= limits[-1]:  # anything closer would win less than one bit
            limits.append(limit)
    return limits[1:]
