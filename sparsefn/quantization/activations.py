"""The link that rounds activations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.link import ROUNDED_ACTIVATIONS, Probe
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.formats.format import Format
from sparsefn.models.site_selection import SiteSelection, Survey, require_seen
from sparsefn.models.sites import split_site, with_activations
from sparsefn.quantization import histogram, ranges
from sparsefn.quantization.scales import Scales, least_squares, min_max, percentile
from sparsefn.quantization.timing import Timing, with_learned_scale
from sparsefn.quantization.weights import require_finite

_MIN_MAX, _LEAST_SQUARES = min_max(), least_squares()
# Least squares keeps every large outlier. In some models they matter, and in others they only cost levels.
_CANDIDATES = (_LEAST_SQUARES, percentile(99.999), percentile(99.99))


@dataclass(frozen=True)
class ActivationQuantizer:
    """The functions of one `sf.quantize_activations`, over its settings.

    A static site keeps its `range`, the range `pending` since the last update, and whether it has
    been `seen`. A dynamic one keeps nothing. `outputs` holds what calibration saw come out of each
    convolution, until an update makes it stale.
    """

    places: SiteSelection
    dynamic: str | None
    scales: Scales | None
    timing: Timing

    def init(self, params: Leaves, step: int, survey: Survey) -> State:
        sites: State = {}
        for site, format in self.places.settings(params, self.places.find(params, survey)).items():
            device = params[split_site(site, params)[0]].device
            sites[site] = ranges.unseen(device) if self._is_static(format) else {}
        state = {**self.timing.first(step), "sites": sites}
        if outputs := self._convolutions(params, sites):
            state["outputs"] = outputs
        if self.timing.learns:
            state["learned"] = {
                _key(site): known["range"].new_zeros(()) for site, known in sites.items() if known
            }
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        keys = ("step", "fixed", "sites", *(["learned"] if self.timing.learns else []))
        if problem := describe_mismatch(
            dict.fromkeys(state.keys() - {"outputs"}), dict.fromkeys(keys)
        ) or self.places.problem(params, state["sites"]):
            return problem
        for site, format in self.places.settings(params, state["sites"]).items():
            if self._is_static(format) != (len(state["sites"][site]) > 0):
                return f"differs on whether the scale of {site!r} is static or dynamic"
        return None

    def claims(self, state: State) -> dict[str, str]:
        return dict.fromkeys(state["sites"], ROUNDED_ACTIVATIONS)

    def probes(self, params: Leaves, state: State) -> dict[str, Probe]:
        started = self.timing.started(state)
        return {
            site: functools.partial(self._probe, rounding, state["sites"][site], started)
            for site, rounding in self._roundings(params, state).items()
        }

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        return ranges.union(first, second)

    def observe(self, state: State, seen: Leaves) -> State:
        sites = {
            site: {**known, "pending": ranges.union(known["pending"], seen[site])}
            if site in seen
            else known
            for site, known in state["sites"].items()
        }
        return {**state, "sites": sites}

    def update(self, updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        held = self.timing.started(state) if self.timing.learns else state["fixed"]
        rate = self.scales.rate if self.scales else None
        sites = {
            s: ranges.tracked(known, held, rate) if known else {}
            for s, known in state["sites"].items()
        }
        after = {**self.timing.advanced(state), "sites": sites}
        if "outputs" in state:
            after["outputs"] = {n: torch.zeros_like(span) for n, span in state["outputs"].items()}
        return updates, after

    def oneshot(
        self,
        params: Leaves,
        state: State,
        observe: Callable[..., Leaves],
        compare: Callable[..., list[float]],
    ) -> State:
        sites = dict(state["sites"])
        static = {s: f for s, f in self.places.settings(params, sites).items() if sites[s]}
        if static:
            extremes = self.scales is not None and self.scales.span is None
            watch = ranges.extremes if extremes else histogram.of
            probes = dict.fromkeys(static, lambda values: (values, watch(values)))
            outputs = {f"{name}:output": name for name in state.get("outputs", ())}
            probes |= {
                s: functools.partial(_by_channel, params[n].ndim - 2) for s, n in outputs.items()
            }
            seen = observe(probes, _merged)
            require_seen(
                [s for s in static if s not in seen], params, "Calibrate on batches that reach them"
            )
            if outputs:
                state = {**state, "outputs": {name: seen[site] for site, name in outputs.items()}}
            choices = [
                {
                    site: ranges.calibrated(seen[site], scales, format)
                    for site, format in static.items()
                }
                for scales in ([self.scales] if self.scales else _CANDIDATES)
            ]
            if len(choices) > 1:
                errors = compare(
                    [{s: _rounding(static[s], span) for s, span in c.items()} for c in choices]
                )
                choices = [choices[errors.index(min(errors))]]
            for site, span in choices[0].items():
                sites[site] = ranges.settled(span.to(sites[site]["range"].device))
        return {**state, "fixed": torch.tensor(True), "sites": sites}

    def finalize(
        self, leaves: dict[str, Compressed], state: State, partial: bool
    ) -> dict[str, Any]:
        if not self.timing.ships(state, state["sites"], partial):
            return {}
        unseen = [site for site, known in state["sites"].items() if known and not known["seen"]]
        require_seen([] if partial else unseen, leaves, "Pass partial=True to ship them in float")
        roundings = {
            s: r for s, r in self._roundings(meta_leaves(leaves), state).items() if s not in unseen
        }
        for site, rounding in roundings.items():
            require_finite(site, *rounding.grid.values())
        shipped = with_activations(leaves, roundings)
        for name, span in state.get("outputs", {}).items():
            if span.any() and span.isfinite().all():
                shipped[name] = replace(shipped[name], output_range=span.clone())
        return shipped

    def _convolutions(self, params: Leaves, sites: State) -> Leaves:
        """Blank ranges for the convolutions that a runtime could keep in int8 from end to end."""
        layouts = select_weights(self.places.where, params)
        return {
            name: params[name].new_zeros(2, len(params[name]), dtype=torch.float32)
            for name, layout in layouts.items()
            if sites.get(name) and self.places.at == ("inputs",)
            if params[name].ndim > 2
            and layout == Layout()
            and isinstance(self.places.where, Weights)
        }

    def _is_static(self, format: Format) -> bool:
        return not self.dynamic and format.group is None and bool(format.grid_keys)

    def _roundings(self, params: Leaves, state: State) -> dict[str, Activation]:
        roundings = {}
        axes = self.places.token_axes(params, state["sites"])
        for site, format in self.places.settings(params, state["sites"]).items():
            if known := state["sites"][site]:
                grid = with_learned_scale(
                    format.cover(*known["range"].unbind()), format, state, _key(site)
                )
                roundings[site] = Activation(format=format, grid=grid)
            else:
                whole = self.dynamic != "token" and format.group is None
                roundings[site] = Activation(format=format, dynamic=() if whole else axes[site])
        return roundings

    def _probe(
        self, rounding: Activation, known: Leaves, started: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        rounded = rounding(values)
        if not known or rounding.format is None:
            return torch.where(started, rounded, values) if self.timing.start else rounded, None
        scales = self.scales or (_MIN_MAX if rounding.format.bits == 8 else _LEAST_SQUARES)
        span = ranges.observed(values, scales, rounding.format)
        return torch.where(started & known["seen"], rounded, values), span


def _by_channel(spatial: int, values: Tensor) -> tuple[Tensor, Tensor]:
    return values, ranges.by_channel(values, spatial)


def _merged(first: Tensor, second: Tensor) -> Tensor:
    return ranges.union(first, second) if len(first) == 2 else histogram.merged(first, second)


def _rounding(format: Format, span: Tensor) -> Probe:
    grid = format.cover(*span.unbind())
    return lambda values: (format.round(values, grid), None)


def _key(site: str) -> str:
    return f"{site}:activation_scale"
