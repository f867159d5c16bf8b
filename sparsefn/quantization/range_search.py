"""Choosing ranges from calibration's histograms, by what they do to the model's output.

A histogram cannot tell a stray value from one that the model relies on, such as a transformer's
massive activations (Sun et al., 2024). So candidates are tried on the model itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.core.link import Probe
from sparsefn.formats.format import Format
from sparsefn.quantization import histogram, ranges
from sparsefn.quantization.scales import least_squares, percentile

Compare: TypeAlias = Callable[[list[dict[str, Probe]]], list[float]]

_LEAST_SQUARES = least_squares()
_CANDIDATES = (_LEAST_SQUARES, percentile(99.999), percentile(99.99))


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
        {site: ranges.of_histogram(histograms[site], _LEAST_SQUARES, formats[site], limit)}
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
    histograms: Leaves, limits: Mapping[str, float], formats: Mapping[str, Format], compare: Compare
) -> Leaves:
    """The ranges of least squares or of a high percentile, whichever changes the output least."""
    trials = [
        {
            site: ranges.of_histogram(counted, scales, formats[site], limits.get(site))
            for site, counted in histograms.items()
        }
        for scales in _CANDIDATES
    ]
    errors = compare([_probes(trial, formats) for trial in trials])
    return trials[errors.index(min(errors))]


def _probes(spans: Leaves, formats: Mapping[str, Format]) -> dict[str, Probe]:
    return {site: _rounding(formats[site], span) for site, span in spans.items() if span.any()}


def _rounding(format: Format, span: Tensor) -> Probe:
    grid = format.cover(*span.unbind())
    return lambda values: (format.round(values, grid), None)
