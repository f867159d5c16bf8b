"""Scales: how the range that a grid covers is chosen."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.base.dtypes import to_device, upcast
from sparsefn.base.validation import require_within
from sparsefn.formats.format import Format

__all__ = ["Scales", "learned", "least_squares", "min_max", "moving_average", "percentile"]

Span = tuple[Tensor, Tensor]

_COARSE = tuple(0.7**power for power in range(12))
_FINE = tuple(1.045**power for power in (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, -6))


class Sample(NamedTuple):
    """Values that run along `axes` within each block, and each block's true extremes.

    `counts` says how much each value weighs, and None is all alike.
    """

    values: Tensor
    axes: tuple[int, ...]
    low: Tensor
    high: Tensor
    counts: Tensor | None = None


@dataclass(frozen=True)
class Scales:
    """A way to choose ranges. The functions below make one.

    Attributes:
        span: `(sample, format) -> (low, high)` for each block. None takes the extremes.
        rate: each update moves a range this share of the way to what the step saw.
        learned: the span is only a start, from which the chain's optimizer trains the scale.
    """

    span: Callable[[Sample, Format], Span] | None = None
    rate: float | None = None
    learned: bool = False


def min_max() -> Scales:
    """Cover the extremes, so that nothing is clipped."""
    return Scales()


def moving_average(rate: float = 0.01) -> Scales:
    """An exponential moving average of each step's extremes (Jacob et al., 2018)."""
    require_within("rate", rate, 0, 1)
    return Scales(rate=rate)


def percentile(percent: float = 99.99) -> Scales:
    """Cover this percentile of the magnitudes, or if asymmetric, clip as much at either end."""
    require_within("percent", percent, 50, 100)
    return Scales(functools.partial(_percentile, percent / 100))


def least_squares() -> Scales:
    """Search for the range whose rounding and clipping leave the least squared error."""
    return Scales(least_error_span)


def learned() -> Scales:
    """LSQ (Esser et al., 2020): start from least squares, then train each scale's logarithm."""
    return Scales(least_error_span, learned=True)


def require_scales(scales: object) -> None:
    if scales is not None and not isinstance(scales, Scales):
        raise TypeError(f"scales must be the result of calling one of sf.scales, not {scales!r}")


def least_error_span(sample: Sample, format: Format) -> Span:
    if format.scale == "e4m3":  # its tensor scale would tie the candidates together
        format = dataclasses.replace(format, scale="float")
    sample = sample._replace(values=upcast(sample.values))
    span = upcast(sample.low), upcast(sample.high)
    if format.symmetric:
        for ratios in (_COARSE, _FINE):
            span = _best(sample, format, span, ratios, ratios)
        return span
    for ratios in (_COARSE, _FINE):  # the tails may differ, so each end moves on its own
        span = _best(sample, format, span, (1.0,) * len(ratios), ratios)
        span = _best(sample, format, span, ratios, (1.0,) * len(ratios))
    return span


def _best(
    sample: Sample, format: Format, span: Span, lows: tuple[float, ...], highs: tuple[float, ...]
) -> Span:
    """The multiple of `span` with the least error. The first wins a tie."""
    values, axes = sample.values, tuple(axis + 1 for axis in sample.axes)
    ratios = [to_device(torch.tensor(r, dtype=values.dtype), values.device) for r in (lows, highs)]
    low, high = (end * r.view(-1, *[1] * end.ndim) for end, r in zip(span, ratios, strict=True))
    size = sample.high.maximum(-sample.low).clamp(min=torch.finfo(values.dtype).tiny)
    at_once = len(lows) if torch.compiler.is_compiling() else max(1, CHUNK // values.numel())
    errors = []
    for some in zip(low.split(at_once), high.split(at_once), strict=True):
        error = ((format.round(values, format.cover(*some)) - values) / size).square()
        errors.append((error if sample.counts is None else error * sample.counts).sum(axes, True))
    best = torch.cat(errors).nan_to_num(torch.inf).argmin(0, True)
    return low.gather(0, best)[0], high.gather(0, best)[0]


def _percentile(share: float, sample: Sample, format: Format) -> Span:
    def quantile(values: Tensor, extreme: Tensor) -> Tensor:
        """The least value that has `share` of the block at or below it."""
        last = tuple(range(-len(sample.axes), 0))
        counts = torch.ones_like(values) if sample.counts is None else sample.counts
        rows, counts = (
            x.expand_as(values).movedim(sample.axes, last).flatten(last[0])
            for x in (values, counts)
        )
        ranked, order = rows.sort(-1)
        below = counts.gather(-1, order).double().cumsum(-1)
        place = (below < share * below[..., -1:]).sum(-1, True)
        found = ranked.gather(-1, place).view(extreme.shape)
        # The top of a sample stands for the true top. Mostly zeros must not leave an empty range.
        return torch.where((found <= 0) | (found == ranked[..., -1].view_as(found)), extreme, found)

    values, low, high = upcast(sample.values), upcast(sample.low), upcast(sample.high)
    if format.symmetric:
        size = quantile(values.abs(), high.maximum(-low))
        return -size, size
    return -quantile(-values, -low), quantile(values, high)
