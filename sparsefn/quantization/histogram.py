"""A histogram that needs no range beforehand, so that one pass fills it and two simply add.

It is one tensor: the lowest and the highest finite value, zero included, then the counts of values,
and optionally the counts of the peaks of tokens (or pixels) and of images. A value's bin is the upper
16 bits of its float32, which is under 1% wide. A peak is a largest magnitude, with four bins to an octave.
Last may come the extremes of each channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.formats.float_bits import upper_bits

_BINS = 2**16
_PEAK_BINS, _PEAK_SHIFT = 2**10, 21
_COUNTS_END = 2 + _BINS + 2 * _PEAK_BINS
_LARGE, _EVERY = 2**18, 7  # of so many values, the rows of pixels that are counted
# (q, k): a token may be an outlier if its peak is over k times the quantile q of all peaks. The
# second is for an outlier that has spread over a whole sample, as it does in a convolutional network.
_FENCES = (0.99, 4), (0.75, 16)
STRAY_FENCE = 0.999, 8  # beyond it, a value is a stray unless most images hold one


def of(values: Tensor, axes: tuple[int, ...] = (), *, samples: bool = False) -> Tensor:
    """The histogram of `values`. Given the `axes` of the features and any pixels, it counts peaks.

    With `samples`, large images are counted at only some pixels. Their extremes and peaks are exact.
    """
    values = values.detach()
    size = 2 + _BINS + (2 * _PEAK_BINS if axes else 0)
    found = torch.zeros(size, dtype=torch.float64, device=values.device)
    if values.numel() == 0:
        return found
    lows, highs = (values.amin(axes[0]), values.amax(axes[0])) if axes else (values, values)
    span = torch.stack([lows.amin(), highs.amax()])
    if not span.isfinite().all():
        span = torch.stack(values.nan_to_num(0.0, 0.0, 0.0).aminmax())
    found[0], found[1] = span[0].clamp(max=0), span[1].clamp(min=0)
    counted = values
    if samples and len(axes) > 1 and values.numel() > _LARGE and values.shape[-2] >= _EVERY:
        counted = values[..., _EVERY // 2 :: _EVERY, :]
    flat = counted.permute(values.dim_order()).flatten()
    for piece in flat.split(CHUNK if flat.is_cpu else len(flat)):
        counts = upper_bits(piece).bincount()
        found[2 : 2 + len(counts)] += counts * (values.numel() / len(flat))
    if axes:
        tokens, images = _peak_counts(found)
        peaks = highs.maximum(-lows).abs().float()
        index = peaks.view(torch.int32) >> _PEAK_SHIFT
        tokens += index.flatten().bincount(minlength=_PEAK_BINS)
        if len(axes) > 1:  # only in a convolution is the first axis sure to be the batch
            images += index.flatten(1).amax(1).bincount(minlength=_PEAK_BINS)
    return found


def with_channels(histogram: Tensor, extremes: Tensor) -> Tensor:
    """`histogram`, which counts peaks, followed by the `[2, channels]` extremes."""
    return torch.cat([histogram, -extremes[0], extremes[1]])


def channel_extremes(histogram: Tensor) -> Tensor | None:
    if len(histogram) <= _COUNTS_END:
        return None
    negated_low, high = histogram[_COUNTS_END:].float().chunk(2)
    return torch.stack([-negated_low, high])


def merged(first: Tensor, second: Tensor) -> Tensor:
    if len(first) != len(second):  # a layer that is depthwise in only some of its calls
        first, second = first[:_COUNTS_END], second[:_COUNTS_END]
    both = first + second
    both[0], both[1] = first[0].minimum(second[0]), first[1].maximum(second[1])
    both[_COUNTS_END:] = first[_COUNTS_END:].maximum(second[_COUNTS_END:])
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
    return _limits(_peak_counts(histogram)[0], *_FENCES)


def stray_limit(histogram: Tensor) -> float | None:
    """The magnitude above which lie a few far pixels of one image, or of at most half the images."""
    pixels, images = _peak_counts(histogram)
    for limit in _limits(pixels, STRAY_FENCE) if images.any() else ():
        peaks, counts = _peak_bins(images)
        if counts[peaks > limit].sum() <= max(1, float(images.sum()) / 2):
            return limit
    return None


def _limits(peak_counts: Tensor, *fences: tuple[float, int]) -> list[float]:
    peaks, counts = _peak_bins(peak_counts)
    limits, below = peaks[-1:].tolist(), counts.cumsum(0)
    for quantile, factor in fences if limits else ():
        fence = factor * peaks[(below < quantile * below[-1]).sum()]
        limit = float(peaks[peaks <= fence][-1])
        if 2 * limit <= limits[-1]:  # anything closer would win less than one bit
            limits.append(limit)
    return limits[1:]


def _peak_counts(histogram: Tensor) -> tuple[Tensor, ...]:
    """Views of the counts for tokens and for images."""
    return histogram[2 + _BINS : _COUNTS_END].chunk(2)


def _peak_bins(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The upper edge and the count of each bin that holds a finite peak above zero."""
    counts = counts.cpu()
    index = torch.arange(_PEAK_BINS, dtype=torch.int32, device="cpu")
    starts = (index << _PEAK_SHIFT).view(torch.float32)
    kept = (counts > 0) & (starts > 0) & starts.isfinite()
    return ((index[kept] + 1) << _PEAK_SHIFT).view(torch.float32), counts[kept]
