"""The passes over the calibration data that give each static activation its range."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.core.link import Probe
from sparsefn.formats.activation import within_sample
from sparsefn.models.site_selection import require_seen
from sparsefn.quantization import channel_scales, histogram, range_search, ranges
from sparsefn.quantization.range_search import Choice, Compare, Differentiate, Site
from sparsefn.quantization.scales import Sample, Scales

_LEAST_PER_CHANNEL = 256  # with fewer values, a channel's extremes say too little of new data


class CalibrationRuns(NamedTuple):
    """The ways to run the model that a `oneshot` hook is given."""

    observe: Callable[..., Leaves]
    compare: Compare
    differentiate: Differentiate


def calibrated_ranges(
    runs: CalibrationRuns,
    params: Leaves,
    sites: Mapping[str, Site],
    scales: Scales | None,
    output_probes: Mapping[str, Probe],
) -> tuple[dict[str, Choice], Leaves]:
    """Chooses how to round each site.

    Returns:
        The choices, and what `output_probes` saw in the same pass, where it holds for them.
    """
    probes: dict[str, Probe] = {
        name: _extremes
        if scales and not scales.span
        else functools.partial(_histogram, site, not scales)
        for name, site in sites.items()
    }
    formats = {name: site.format for name, site in sites.items()}
    seen = runs.observe({**probes, **output_probes}, _merged)
    unseen = [site for site in formats if site not in seen or _is_empty(seen[site])]
    require_seen(unseen, params, "Calibrate on batches that reach them")
    if scales is not None:
        spans = {
            site: ranges.of_histogram(seen[site], scales, format) if scales.span else seen[site]
            for site, format in formats.items()
        }
        return {site: Choice(span) for site, span in spans.items()}, seen

    limits = {site: limit for site in formats if (limit := histogram.stray_limit(seen[site]))}
    if limits:  # they will be clipped, so later layers must not make room for their effects
        probes |= {site: _zeroing_above(probes[site], limit) for site, limit in limits.items()}
        seen |= runs.observe({**probes, **output_probes}, _merged)
    histograms = {site: seen[site] for site in formats}
    limits |= range_search.outlier_limits(histograms, sites, runs.compare)
    samples = {site: ranges.sample_of(x, limits.get(site)) for site, x in histograms.items()}
    by_channel = {
        name: Choice(*channel_scales.fit(extremes, site.format))
        for name, site in sites.items()
        if (extremes := _channel_extremes(histograms[name], samples[name])) is not None
    }
    choices = range_search.best_ranges(
        sites, histograms, limits, by_channel, runs.compare, runs.differentiate
    )
    # An output's extremes hold for no input that is clipped, or that had only zeros.
    for site, sample in samples.items():
        if site in limits or not sample.values.any():
            seen.pop(f"{site}:output", None)
    return choices, seen


def _channel_extremes(counted: Tensor, sample: Sample) -> Tensor | None:
    extremes = histogram.channel_extremes(counted)
    if extremes is None or sample.counts is None:
        return None
    extremes = extremes.clamp(sample.low, sample.high)
    is_enough = sample.counts.sum() >= _LEAST_PER_CHANNEL * extremes.shape[1]
    return extremes if is_enough and extremes.any() else None


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, ranges.extremes(values)


def _histogram(site: Site, samples: bool, values: Tensor) -> tuple[Tensor, Tensor | None]:
    counted = histogram.of(values, within_sample(site.axes, values.ndim) or (-1,), samples=samples)
    if site.channels is None or values.shape[site.axes[0]] != site.channels:
        return values, counted
    if not values.numel():
        return values, None
    extremes = ranges.finite_by_channel(values, len(site.axes) - 1)
    return values, histogram.with_channels(counted, extremes)


def _zeroing_above(probe: Probe, limit: float) -> Probe:
    return lambda values: probe(values.masked_fill(values.abs() > limit, 0))


def _merged(first: Tensor, second: Tensor) -> Tensor:
    """Joins two of calibration's observations, which are ranges or histograms."""
    return ranges.union(first, second) if len(first) == 2 else histogram.merged(first, second)


def _is_empty(observed: Tensor) -> bool:
    return bool(observed[0] > observed[1]) if len(observed) == 2 else histogram.is_empty(observed)
