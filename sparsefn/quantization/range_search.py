"""Choosing ranges from calibration's histograms, by what they do to the model's output.

A histogram cannot tell a stray value from one that the model relies on, such as a transformer's
massive activations (Sun et al., 2024). So candidates are tried on the model itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.core.link import Probe
from sparsefn.formats.activation import Activation
from sparsefn.formats.format import Format, Span
from sparsefn.quantization import channel_scales, histogram, ranges, sensitivity
from sparsefn.quantization.scales import Sample, least_error_span, least_squares, percentile

Compare: TypeAlias = Callable[[list[dict[str, Probe]]], list[float]]
Differentiate: TypeAlias = Callable[[dict[str, Callable[[Tensor, Tensor], Tensor]]], Leaves]

Search: TypeAlias = Callable[[Sample, Format], Span]

_CLEARLY = 1.5  # closer errors on so few samples may be chance
_LEAST_SQUARES = least_squares()
_PERCENTILES = (percentile(99.999), percentile(99.99))
# An input stays in float if it alone changes the output by this much, and stands out from the others.
_TOLERATED, _OF_MEDIAN, _OF_TOTAL = 0.03**2, 10, 0.05
_MOST_IN_FLOAT = 1 / 8


class Choice(NamedTuple):
    """How one site is rounded. An empty `span` leaves it in float.

    Attributes:
        factors: for the input of a depthwise convolution, each channel's share of `span`.
        spatial: the axes after its channels.
    """

    span: Tensor
    factors: Tensor | None = None
    spatial: int = 0

    def rounding(self, format: Format) -> Activation:
        grid = format.cover(*self.span.unbind())
        if self.factors is not None:
            grid = channel_scales.scaled(grid, self.factors, self.spatial)
        return Activation(format=format, grid=grid)


def outlier_limits(
    histograms: Leaves, formats: Mapping[str, Format], compare: Compare
) -> dict[str, float]:
    """For each site that is better off without its outliers, the magnitude above which they lie.

    Each site is tried with all others in float, so that one site's outliers do not hide another's.
    """
    # A tie goes to the first: outliers that the compared batches do not miss are left out.
    options: dict[str, list[float | None]] = {
        site: [*found, None]
        for site, counted in histograms.items()
        if (found := histogram.outlier_limits(counted))
    }
    if not options:
        return {}
    trials = [
        {site: Choice(ranges.of_histogram(histograms[site], _LEAST_SQUARES, formats[site], limit))}
        for site, limits in options.items()
        for limit in limits
    ]
    errors = iter(compare([_probes(trial, formats) for trial in trials]))
    chosen = {}
    for site, limits in options.items():
        own = list(itertools.islice(errors, len(limits)))
        if (limit := limits[own.index(min(own))]) is not None:
            chosen[site] = limit
    return chosen


def best_ranges(
    samples: Mapping[str, Sample],
    by_channel: Mapping[str, Choice],
    formats: Mapping[str, Format],
    may_float: Collection[str],
    compare: Compare,
    differentiate: Differentiate,
) -> dict[str, Choice]:
    """The ranges that change the model's output least, with a few sites of `may_float` left in float.

    Args:
        samples: the histogram of each site.
        by_channel: the sites that have a scale for each channel, and need no search.
    """

    def searched(span: Search, found: Mapping[str, Sample] = samples) -> dict[str, Choice]:
        return {
            site: by_channel.get(site) or Choice(torch.cat(span(sample, formats[site])))
            for site, sample in found.items()
        }

    plain = searched(least_error_span)
    roundings = {site: x.rounding(formats[site]) for site, x in plain.items() if x.span.any()}
    seen = differentiate(
        {s: functools.partial(sensitivity.observed, x) for s, x in roundings.items()}
    )
    if not seen:  # the model has no gradients
        trials = [plain, *(searched(scales.span) for scales in _PERCENTILES if scales.span)]
        errors = compare([_probes(trial, formats) for trial in trials])
        return trials[errors.index(min(errors))]

    weighted = {site: _weighted(sample, seen.get(site)) for site, sample in samples.items()}
    best = searched(least_error_span, weighted)
    changes = {site: sensitivity.squared_change(x) for site, x in seen.items() if site in may_float}
    for site in changes.keys() - by_channel.keys():
        before = _error(weighted[site], roundings[site])
        changes[site] *= _error(weighted[site], best[site].rounding(formats[site])) / (
            before or 1.0
        )
    floats = {s: Choice(torch.zeros_like(plain[s].span)) for s in _too_sensitive(changes, samples)}
    plain, best = plain | floats, best | floats
    # Gradients can miss the harm of clipping a value far, so the model has the last word.
    errors = compare([_probes(plain, formats), _probes(best, formats)])
    return plain if _CLEARLY * errors[0] < errors[1] else best


def _weighted(sample: Sample, observation: Tensor | None) -> Sample:
    if observation is None or sample.counts is None:
        return sample
    return sample._replace(
        counts=sample.counts * sensitivity.importance(observation, sample.values)
    )


def _error(sample: Sample, rounding: Activation) -> float:
    return float(((rounding(sample.values) - sample.values).square() * sample.counts).sum())  # type: ignore[operator]


def _too_sensitive(changes: Mapping[str, float], samples: Mapping[str, Sample]) -> list[str]:
    """The few sites that cannot take their format. Layers that read one activation go together."""
    readers: dict[tuple[float, ...], list[str]] = {}
    for site in changes:
        values, _, low, high, counts = samples[site]
        moment = 0.0 if counts is None else float(values.double() @ counts.double())
        readers.setdefault((float(low), float(high), moment), []).append(site)
    costs = [(sum(map(changes.__getitem__, sites)), sites) for sites in readers.values()]
    costs.sort(reverse=True)
    found: list[str] = []
    for at, (cost, sites) in enumerate(costs[:-1][: math.ceil(_MOST_IN_FLOAT * len(costs))]):
        others = [other for other, _ in costs[at + 1 :]]
        if cost < max(_TOLERATED, _OF_MEDIAN * statistics.median(others), _OF_TOTAL * sum(others)):
            break
        found += sites
    return found


def _probes(choices: Mapping[str, Choice], formats: Mapping[str, Format]) -> dict[str, Probe]:
    return {
        site: _rounding(choice.rounding(formats[site]), formats[site])
        for site, choice in choices.items()
        if choice.span.any()
    }


def _rounding(rounding: Activation, format: Format) -> Probe:
    return lambda values: (format.round(values, rounding.grid), None)
