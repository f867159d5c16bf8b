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
from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import ROUNDED_ACTIVATIONS, Probe
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.formats.format import Format
from sparsefn.models.site_selection import SiteSelection, Survey, require_seen
from sparsefn.models.sites import split_site, with_activations
from sparsefn.quantization import channel_scales, ranges
from sparsefn.quantization.calibrating import CalibrationRuns, calibrated_ranges
from sparsefn.quantization.range_search import Compare, Differentiate, Site
from sparsefn.quantization.scales import Scales, least_squares, min_max
from sparsefn.quantization.timing import Timing, with_learned_scale
from sparsefn.quantization.weights import require_finite

_MIN_MAX, _LEAST_SQUARES = min_max(), least_squares()


@dataclass(frozen=True)
class ActivationQuantizer:
    """The hooks of one `sf.quantize_activations`, over its settings.

    A static site keeps the state that `ranges` describes, and a dynamic one keeps nothing. `outputs`
    holds the range of each channel that comes out of a convolution. Calibration may add `channels`,
    each channel's share of a site's scale, and `by_token`, the sites that it has made dynamic.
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
        problem = self.timing.describe_keys(
            state, "sites", optional=["outputs", "channels", "by_token"]
        )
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
        probes: dict[str, Probe] = {
            site: functools.partial(probe, rounding, state["sites"][site])
            for site, rounding in self._roundings(params, state).items()
        }
        return probes | _output_probes(params, state, ranges.by_channel)

    def observe(self, state: State, seen: Leaves) -> State:
        sites = {
            site: ranges.observe(tracked, seen[site]) if site in seen else tracked
            for site, tracked in state["sites"].items()
        }
        outputs = {
            name: ranges.followed(span, seen.get(f"{name}:output", span))
            for name, span in state.get("outputs", {}).items()
        }
        return {**state, "sites": sites} | ({"outputs": outputs} if outputs else {})

    def update(self, updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        learning = self.timing.started(state) & self.timing.learns
        static = {site: tracked for site, tracked in state["sites"].items() if tracked}
        moved = ranges.update(static, self.scales, state["step"], state["fixed"], learning)
        after = {**self.timing.advanced(state), "sites": {**state["sites"], **moved}}
        return updates, after

    def oneshot(
        self,
        params: Leaves,
        state: State,
        observe: Callable[..., Leaves],
        compare: Compare,
        differentiate: Differentiate,
    ) -> State:
        state = {**state, "fixed": torch.tensor(True)}
        axes = self.selection.token_axes(params, state["sites"])
        static = {
            site: self._site(site, format, axes[site], params, state)
            for site, format in self.selection.settings(params, state["sites"]).items()
            if state["sites"][site]
        }
        if not static:
            return state
        runs = CalibrationRuns(observe, compare, differentiate)
        probes = _output_probes(params, state, ranges.finite_by_channel)
        choices, outputs = calibrated_ranges(runs, params, static, self.scales, probes)
        state["sites"] = dict(state["sites"])
        for site, choice in choices.items():
            device = state["sites"][site]["range"].device
            state["sites"][site] = ranges.calibrated(choice.span.to(device))
            if choice.factors is not None:
                state["channels"] = {**state.get("channels", {}), site: choice.factors.to(device)}
            if choice.by_token:
                state["by_token"] = {
                    **state.get("by_token", {}),
                    site: torch.tensor(True, device=device),
                }
        if "outputs" in state:
            state["outputs"] = {
                name: outputs.get(f"{name}:output", torch.zeros_like(old)).to(old.device)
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
            if span.any():
                shipped[name] = replace(shipped.get(name, leaves[name]), output_range=span.clone())
        return shipped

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

    def _site(
        self, site: str, format: Format, axes: tuple[int, ...], params: Leaves, state: State
    ) -> Site:
        # Whoever rounds more than the inputs has a runtime that takes nothing else.
        is_flexible = self.selection.at == ("inputs",) and (format.integer_bits or 0) >= 8
        # The layer is depthwise if its input turns out to have as many channels.
        reads_one = site in state.get("outputs", ()) and params[site].shape[1] == 1
        by_channel = is_flexible and reads_one and format.has_free_scale
        return Site(format, axes, is_flexible, len(params[site]) if by_channel else None)

    def _is_static(self, format: Format) -> bool:
        return not self.dynamic and format.group is None and bool(format.grid_keys)

    def _roundings(self, params: Leaves, state: State) -> dict[str, Activation]:
        roundings = {}
        axes = self.selection.token_axes(params, state["sites"])
        for site, format in self.selection.settings(params, state["sites"]).items():
            if site in state.get("by_token", ()):
                roundings[site] = Activation(format=format, dynamic=axes[site])
            elif tracked := state["sites"][site]:
                grid = format.cover(*tracked["range"].unbind())
                grid = with_learned_scale(grid, format, state, _learned_key(site))
                if (factors := state.get("channels", {}).get(site)) is not None:
                    grid = channel_scales.scaled(grid, factors, len(axes[site]) - 1)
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


def _output_probes(
    params: Leaves, state: State, by_channel: Callable[[Tensor, int], Tensor]
) -> dict[str, Probe]:
    def extremes(spatial: int, channels: int, values: Tensor) -> tuple[Tensor, Tensor | None]:
        if not values.numel() or values.shape[-1 - spatial] != channels or is_sharded(values):
            return values, None
        return values, by_channel(values, spatial)

    return {
        f"{name}:output": functools.partial(extremes, params[name].ndim - 2, span.shape[1])
        for name, span in state.get("outputs", {}).items()
    }


def _learned_key(site: str) -> str:
    return f"{site}:activation_scale"
