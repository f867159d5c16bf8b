"""Choosing ranges from calibration's histograms, by what they do to the model's output.

A histogram cannot tell a stray value from one that the model relies on, such as a transformer's
massive activations (Sun et al., 2024). So candidates are tried on the model itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.core.link import Probe
from sparsefn.formats.activation import Activation
from sparsefn.formats.format import Format, Span
from sparsefn.quantization import channel_scales, histogram, ranges, sensitivity
from sparsefn.quantization.scales import Sample, least_error_span, least_squares, percentile
from sparsefn.quantization.sensitive_sites import Harm, beyond_one_scale

Compare: TypeAlias = Callable[[list[dict[str, Probe]]], list[float]]
Differentiate: TypeAlias = Callable[[dict[str, Callable[[Tensor, Tensor], Tensor]]], Leaves]

Search: TypeAlias = Callable[[Sample, Format], Span]

_CLEARLY = 1.5  # closer errors on so few samples may be chance
_LEAST_SQUARES = least_squares()
_PERCENTILES = (percentile(99.999), percentile(99.99))


class Site(NamedTuple):
    """What calibration is told of one static activation.

    Attributes:
        axes: those of its features and pixels, from the end.
        is_flexible: it may be left in float, or take a scale for each token, if it must.
        channels: if it has so many channels, each takes a scale of its own.
    """

    format: Format
    axes: tuple[int, ...]
    is_flexible: bool = False
    channels: int | None = None

    @property
    def may_go_by_token(self) -> bool:
        """No runtime has a dynamic convolution."""
        return self.is_flexible and len(self.axes) == 1


class Choice(NamedTuple):
    """How one site is rounded. An empty `span` leaves it in float.

    Attributes:
        factors: for the input of a depthwise convolution, each channel's share of `span`.
        by_token: each token gets a scale as the model runs.
    """

    span: Tensor
    factors: Tensor | None = None
    by_token: bool = False

    def rounding(self, site: Site) -> Activation:
        if self.by_token:
            return Activation(format=site.format, dynamic=site.axes)
        grid = site.format.cover(*self.span.unbind())
        if self.factors is not None:
            grid = channel_scales.scaled(grid, self.factors, len(site.axes) - 1)
        return Activation(format=site.format, grid=grid)


def outlier_limits(
    histograms: Leaves, sites: Mapping[str, Site], compare: Compare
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
        {
            site: Choice(
                ranges.of_histogram(histograms[site], _LEAST_SQUARES, sites[site].format, limit)
            )
        }
        for site, limits in options.items()
        for limit in limits
    ]
    errors = iter(compare([_probes(trial, sites) for trial in trials]))
    chosen = {}
    for site, limits in options.items():
        own = list(itertools.islice(errors, len(limits)))
        if (limit := limits[own.index(min(own))]) is not None:
            chosen[site] = limit
    return chosen


def best_ranges(
    sites: Mapping[str, Site],
    histograms: Leaves,
    limits: Mapping[str, float],
    by_channel: Mapping[str, Choice],
    compare: Compare,
    differentiate: Differentiate,
) -> dict[str, Choice]:
    """The roundings that change the model's output least.

    Args:
        limits: for some sites, the magnitude above which a static scale clips.
        by_channel: the sites that have a scale for each channel, and need no search.
    """
    samples = {name: ranges.sample_of(x, limits.get(name)) for name, x in histograms.items()}
    identities = {name: _identity(x) for name, x in histograms.items()}

    def searched(span: Search, found: Mapping[str, Sample] = samples) -> dict[str, Choice]:
        return {
            name: by_channel.get(name) or Choice(torch.cat(span(sample, sites[name].format)))
            for name, sample in found.items()
        }

    plain = searched(least_error_span)
    roundings = {name: [x.rounding(sites[name])] for name, x in plain.items() if x.span.any()}
    for name, tried in roundings.items():
        if sites[name].may_go_by_token:
            tried.append(plain[name]._replace(by_token=True).rounding(sites[name]))
    seen = differentiate(
        {n: functools.partial(sensitivity.observed, x) for n, x in roundings.items()}
    )
    if not seen:  # the model has no gradients
        trials = [plain, *(searched(scales.span) for scales in _PERCENTILES if scales.span)]
        errors = compare([_probes(trial, sites) for trial in trials])
        return trials[errors.index(min(errors))]

    weighted = {name: _weighted(sample, seen.get(name)) for name, sample in samples.items()}
    best, harms = searched(least_error_span, weighted), {}
    for name in (name for name in seen if sites[name].is_flexible):
        (change, *dynamic), noise = sensitivity.squared_changes(seen[name]), 0.0
        if name not in by_channel:
            noise = _noise(weighted[name], best[name].rounding(sites[name]))
            change *= (noise / (_noise(weighted[name], roundings[name][0]) or 1.0)) ** 2
        harms[name] = Harm(identities[name], noise, change, *dynamic)
    by_token, in_float = beyond_one_scale(harms)
    exceptions = {name: best[name]._replace(by_token=True) for name in by_token}
    exceptions |= {name: Choice(torch.zeros_like(best[name].span)) for name in in_float}
    plain, best = plain | exceptions, best | exceptions
    # Gradients can miss the harm of clipping a value far, so the model has the last word.
    clipped = {identities[name] for name in limits}
    unclipped = {
        name: best[name]._replace(by_token=True)
        for name in seen
        if identities[name] in clipped and sites[name].may_go_by_token and name not in exceptions
    }
    trials = [best, plain, *([best | unclipped] if unclipped else [])]
    errors = compare([_probes(trial, sites) for trial in trials])
    chosen = 0
    for at, error in enumerate(errors):
        chosen = at if _CLEARLY * error < errors[chosen] else chosen
    return trials[chosen]


def _weighted(sample: Sample, observation: Tensor | None) -> Sample:
    if observation is None or sample.counts is None:
        return sample
    return sample._replace(
        counts=sample.counts * sensitivity.importance(observation, sample.values)
    )


def _noise(sample: Sample, rounding: Activation) -> float:
    """The root mean square error of the values that are not zero, over their mean magnitude."""
    values, counts = sample.values, (sample.values != 0) * sample.counts  # type: ignore[operator]
    shares, size = counts / counts.sum(), values.abs().amax()
    error = ((rounding(values) - values) / size).square() @ shares
    return float((error.sqrt() / ((values.abs() / size) @ shares)).nan_to_num(0.0))


def _identity(counted: Tensor) -> tuple[float, ...]:
    """What is the same for all layers that read one activation."""
    sample = ranges.sample_of(counted)
    return float(sample.low), float(sample.high), float(sample.values.sum())


def _probes(choices: Mapping[str, Choice], sites: Mapping[str, Site]) -> dict[str, Probe]:
    return {name: _probe(x.rounding(sites[name])) for name, x in choices.items() if x.span.any()}


def _probe(rounding: Activation) -> Probe:
    return lambda values: (rounding(values), None)
