"""The link that rounds activations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.branching import any_member
from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import ROUNDED_ACTIVATIONS, Probe
from sparsefn.formats.activation import Activation, within_sample
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.formats.format import Format
from sparsefn.models.site_selection import SiteSelection, Survey, require_seen
from sparsefn.models.sites import split_site, with_activations
from sparsefn.quantization import histogram, range_search, ranges
from sparsefn.quantization.scales import Scales, least_squares, min_max
from sparsefn.quantization.timing import Timing, with_learned_scale
from sparsefn.quantization.weights import require_finite

_MIN_MAX, _LEAST_SQUARES = min_max(), least_squares()


@dataclass(frozen=True)
class ActivationQuantizer:
    """The hooks of one `sf.quantize_activations`, over its settings.

    A static site keeps the state that `ranges` describes, and a dynamic one keeps nothing. `outputs`
    holds what calibration saw come out of each convolution, until an update makes it stale.
    """

    selection: SiteSelection
    dynamic: str | None
    scales: Scales | None
    timing: Timing

    def init(self, params: Leaves, step: int, survey: Survey) -> State:
        sites: State = {}
        for site, format in self.selection.settings(
            params, self.selection.find(params, survey)
        ).items():
            device = params[split_site(site, params)[0]].device
            sites[site] = ranges.initial(device) if self._is_static(format) else {}
        state = {**self.timing.first(step), "sites": sites}
        if outputs := self._convolutions(params, sites):
            state["outputs"] = outputs
        if self.timing.learns:
            state["learned"] = {
                _learned_key(site): tracked["range"].new_zeros(())
                for site, tracked in sites.items()
                if tracked
            }
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        problem = self.timing.describe_keys(state, "sites", optional="outputs")
        if problem := problem or self.selection.problem(params, state["sites"]):
            return problem
        for site, format in self.selection.settings(params, state["sites"]).items():
            if self._is_static(format) != (len(state["sites"][site]) > 0):
                return f"differs on whether the scale of {site!r} is static or dynamic"
        return None

    def claims(self, state: State) -> dict[str, str]:
        return dict.fromkeys(state["sites"], ROUNDED_ACTIVATIONS)

    def probes(self, params: Leaves, state: State) -> dict[str, Probe]:
        moves = ~state["fixed"]
        measures = not self.dynamic and (torch.compiler.is_compiling() or any_member(moves))
        probe = functools.partial(self._probe, self.timing.started(state), moves, measures)
        return {
            site: functools.partial(probe, rounding, state["sites"][site])
            for site, rounding in self._roundings(params, state).items()
        }

    def observe(self, state: State, seen: Leaves) -> State:
        sites = {
            site: ranges.observe(tracked, seen[site]) if site in seen else tracked
            for site, tracked in state["sites"].items()
        }
        return {**state, "sites": sites}

    def update(self, updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        learning = self.timing.started(state) & self.timing.learns
        static = {site: tracked for site, tracked in state["sites"].items() if tracked}
        moved = ranges.update(static, self.scales, state["step"], state["fixed"], learning)
        after = {**self.timing.advanced(state), "sites": {**state["sites"], **moved}}
        if "outputs" in state:
            after["outputs"] = {n: torch.zeros_like(span) for n, span in state["outputs"].items()}
        return updates, after

    def oneshot(
        self,
        params: Leaves,
        state: State,
        observe: Callable[..., Leaves],
        compare: range_search.Compare,
    ) -> State:
        state = {**state, "fixed": torch.tensor(True), "sites": dict(state["sites"])}
        static = [site for site, tracked in state["sites"].items() if tracked]
        if not static:
            return state
        formats = self.selection.settings(params, state["sites"])
        probes = self._calibration_probes(params, state, static)
        seen = observe(probes, _merged)
        unseen = [site for site in static if site not in seen or _is_empty(seen[site])]
        require_seen(unseen, params, "Calibrate on batches that reach them")

        spans = {site: seen[site] for site in static}
        limits: dict[str, float] = {}
        if self.scales is None:
            limits = {s: limit for s in static if (limit := histogram.stray_limit(seen[s]))}
            if limits:  # they will be clipped, so later layers must not make room for their effects
                probes |= {s: _zeroing_above(probes[s], limit) for s, limit in limits.items()}
                seen |= observe(probes, _merged)
            observed = {site: seen[site] for site in static}
            limits |= range_search.outlier_limits(observed, formats, compare)
            spans = range_search.best_ranges(observed, limits, formats, compare)
        elif self.scales.span is not None:
            spans = {s: ranges.of_histogram(seen[s], self.scales, formats[s]) for s in static}
        for site, span in spans.items():
            state["sites"][site] = ranges.calibrated(span.to(state["sites"][site]["range"].device))
        if "outputs" in state:
            # An output's extremes hold for no input that is clipped, or that is left in float.
            state["outputs"] = {
                name: seen[f"{name}:output"]
                if spans[name].any() and name not in limits
                else torch.zeros_like(old)
                for name, old in state["outputs"].items()
            }
        return state

    def finalize(
        self, leaves: dict[str, Compressed], state: State, partial: bool
    ) -> dict[str, Any]:
        sites = state["sites"]
        if not self.timing.ships(state, sites, partial):
            return {}
        if not partial:
            unseen = [s for s in sites if sites[s] and ranges.was_never_seen(sites[s])]
            require_seen(unseen, leaves, "Pass partial=True to ship them in float")
        roundings = {
            site: rounding
            for site, rounding in self._roundings(meta_leaves(leaves), state).items()
            if not sites[site] or sites[site]["range"].any()
        }
        for site, rounding in roundings.items():
            require_finite(site, *rounding.grid.values())
        shipped = with_activations(leaves, roundings)
        for name, span in state.get("outputs", {}).items():
            if span.any() and span.isfinite().all():
                shipped[name] = replace(shipped[name], output_range=span.clone())
        return shipped

    def _calibration_probes(
        self, params: Leaves, state: State, static: list[str]
    ) -> dict[str, Probe]:
        probes: dict[str, Probe]
        if self.scales is not None and self.scales.span is None:
            probes = dict.fromkeys(static, lambda values: (values, ranges.extremes(values)))
        else:
            axes = self.selection.token_axes(params, state["sites"])
            probes = {site: functools.partial(_histogram, axes[site]) for site in static}
        for name in state.get("outputs", ()):
            probes[f"{name}:output"] = functools.partial(_by_channel, params[name].ndim - 2)
        return probes

    def _convolutions(self, params: Leaves, sites: State) -> Leaves:
        """Blank ranges for the convolutions that a runtime could keep in int8 from end to end."""
        layouts = select_weights(self.selection.where, params)
        return {
            name: params[name].new_zeros(2, len(params[name]), dtype=torch.float32)
            for name, layout in layouts.items()
            if sites.get(name) and self.selection.at == ("inputs",)
            if params[name].ndim > 2
            and layout == Layout()
            and isinstance(self.selection.where, Weights)
        }

    def _is_static(self, format: Format) -> bool:
        return not self.dynamic and format.group is None and bool(format.grid_keys)

    def _roundings(self, params: Leaves, state: State) -> dict[str, Activation]:
        roundings = {}
        axes = self.selection.token_axes(params, state["sites"])
        for site, format in self.selection.settings(params, state["sites"]).items():
            if tracked := state["sites"][site]:
                grid = format.cover(*tracked["range"].unbind())
                grid = with_learned_scale(grid, format, state, _learned_key(site))
                roundings[site] = Activation(format=format, grid=grid)
            else:
                whole = self.dynamic != "token" and format.group is None
                roundings[site] = Activation(format=format, dynamic=() if whole else axes[site])
        return roundings

    def _probe(
        self,
        started: Tensor,
        moves: Tensor,
        measures: bool,
        rounding: Activation,
        tracked: Leaves,
        values: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        rounded = rounding(values)
        if not tracked or rounding.format is None:
            return torch.where(started, rounded, values) if self.timing.start else rounded, None
        rounded = torch.where(started & ranges.has_range(tracked), rounded, values)
        if values.numel() == 0:
            return rounded, ranges.empty(values.device)
        # Once ranges are fixed, all that is left to observe is that the layer ran.
        ran = torch.zeros(2, dtype=torch.float32, device=values.device)
        if not (torch.compiler.is_compiling() or measures):
            return rounded, ran
        scales = self.scales or (_MIN_MAX if rounding.format.bits >= 8 else _LEAST_SQUARES)
        return rounded, torch.where(moves, ranges.of_values(values, scales, rounding.format), ran)


def _histogram(token_axes: tuple[int, ...], values: Tensor) -> tuple[Tensor, Tensor]:
    return values, histogram.of(values, within_sample(token_axes, values.ndim) or (-1,))


def _zeroing_above(probe: Probe, limit: float) -> Probe:
    return lambda values: probe(values.masked_fill(values.abs() > limit, 0))


def _by_channel(spatial: int, values: Tensor) -> tuple[Tensor, Tensor | None]:
    return values, ranges.by_channel(values, spatial) if values.numel() else None


def _merged(first: Tensor, second: Tensor) -> Tensor:
    """Joins two of calibration's observations, which are ranges or histograms."""
    return ranges.union(first, second) if len(first) == 2 else histogram.merged(first, second)


def _is_empty(observed: Tensor) -> bool:
    return bool(observed[0] > observed[1]) if len(observed) == 2 else histogram.is_empty(observed)


def _learned_key(site: str) -> str:
    return f"{site}:activation_scale"
