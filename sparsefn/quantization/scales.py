"""Ways to choose the range that a format's levels cover, for `scales=`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.base.dtypes import to_device, upcast
from sparsefn.base.validation import require_within
from sparsefn.formats.format import Format, Span

__all__ = [
    "Sample",
    "Scales",
    "learned",
    "least_squares",
    "min_max",
    "moving_average",
    "percentile",
]

_COARSE = tuple(0.7**power for power in range(12))
_FINE = tuple(1.045**power for power in (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, -6))


class Sample(NamedTuple):
    """What the `span` function of a `Scales` chooses a range from.

    Attributes:
        values: a weight cut into blocks, or a sample or the histogram bins of an activation.
        axes: the axes of `values` that run within one block.
        low: the low end of each block's range, before any search.
        high: the high end of that range.
        counts: how much each value weighs. None is all alike.

    >>> values = torch.tensor([-1.0, 0.5, 8.0])
    >>> sample = sf.scales.Sample(values, (0,), values[:1], values[2:])
    >>> sf.scales.percentile(60).span(sample, sf.formats.integer(8))
    (tensor([-1.]), tensor([1.]))
    """

    values: Tensor
    axes: tuple[int, ...]
    low: Tensor
    high: Tensor
    counts: Tensor | None = None


@dataclass(frozen=True)
class Scales:
    """A way to choose ranges, which some libraries call an observer. `sf.scales` makes the usual ones.

    Attributes:
        span: `(sample, format) -> (low, high)` for each block. None takes the format's own range,
            which is the extremes unless the format says otherwise.
        rate: each update moves a range this share of the way to what the step saw.
        learned: the span is only a start, from which the chain's optimizer trains the scale.

    >>> clipped = sf.scales.Scales(lambda sample, format: (0.9 * sample.low, 0.9 * sample.high))
    >>> tx = sf.quantize("*", sf.formats.integer(4), scales=clipped)
    """

    span: Callable[[Sample, Format], Span] | None = None
    rate: float | None = None
    learned: bool = False


def min_max() -> Scales:
    """Covers the least and the greatest value of each block, so that nothing is clipped.

    A format that defines its own `span`, as `integer(1)` does, uses that in place of the extremes.

    Returns:
        A value for `scales=`.

    >>> tx = sf.quantize("*", sf.formats.ternary(), scales=sf.scales.min_max())
    """
    return Scales()


def moving_average(rate: float = 0.01) -> Scales:
    """Follows each step's extremes by an exponential moving average.

    After each update, `range += rate * (observed - range)` (Jacob et al., 2018, arXiv:1712.05877).

    Args:
        rate: the weight of the newest step, from 0 to 1.

    Returns:
        A value for `scales=`.

    >>> tx = sf.quantize("*", sf.formats.integer(8), scales=sf.scales.moving_average(0.05))
    """
    require_within("rate", rate, 0, 1)
    return Scales(rate=rate)


def percentile(percent: float = 99.99) -> Scales:
    """Covers a percentile of the magnitudes, and clips the outliers beyond it.

    An asymmetric format clips that share at each end.

    Args:
        percent: the share of each block to cover, from 50 to 100.

    Returns:
        A value for `scales=`.

    >>> tx = sf.quantize("*", sf.formats.integer(2), scales=sf.scales.percentile(75))
    >>> w = torch.tensor([[1.0, -1.0, 2.0, 50.0]])
    >>> tx.view(w, tx.init(w)).max()
    tensor(2.)
    """
    require_within("percent", percent, 50, 100)
    return Scales(functools.partial(_percentile, percent / 100))


def least_squares() -> Scales:
    """Searches for the range that minimises `sum((round(x) - x)^2)`, as an MSE observer does.

    The search tries a coarse and then a fine series of multiples of each block's extremes.

    Returns:
        A value for `scales=`.

    >>> tx = sf.quantize("*", sf.formats.integer(3), scales=sf.scales.least_squares())
    """
    return Scales(least_error_span)


def learned() -> Scales:
    """Learned step size quantization, or LSQ (Esser et al., 2020, arXiv:1902.08153).

    Each scale starts from `least_squares`, and the chain's optimizer then trains its logarithm.

    Returns:
        A value for `scales=`.

    >>> quantizer = sf.quantize("*", sf.formats.integer(4), scales=sf.scales.learned())
    >>> tx = sf.chain(sf.adamw(1e-3), quantizer)
    """
    return Scales(least_error_span, learned=True)


def require_scales(scales: object) -> None:
    if scales is not None and not isinstance(scales, Scales):
        raise TypeError(f"scales must be the result of calling one of sf.scales, not {scales!r}")


def least_error_span(sample: Sample, format: Format) -> Span:
    """The search behind `least_squares`."""
    format = format.uncoupled  # a scale for the whole tensor would tie the candidates together
    sample = sample._replace(values=upcast(sample.values))
    span = upcast(sample.low), upcast(sample.high)
    if format.symmetric:
        for ratios in [format.search_ratios] if format.search_ratios else (_COARSE, _FINE):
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
