"""The link that rounds weights in the forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.branching import any_member, compute_if, where_tree
from sparsefn.base.layout import Layout
from sparsefn.base.norms import all_finite
from sparsefn.base.selectors import Selector, partition, select_weights
from sparsefn.base.sharding import is_sharded
from sparsefn.base.straight_through import straight_through
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.link import QUANTIZED
from sparsefn.formats.activation import fake_quantize
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.formats.format import Format, Grid
from sparsefn.quantization import sharded
from sparsefn.quantization.fitting import fit_grid
from sparsefn.quantization.scales import Scales
from sparsefn.quantization.target import GridTarget
from sparsefn.quantization.timing import Timing, with_learned_scale

Plan = dict[str, tuple[Format, Layout]]


@dataclass(frozen=True)
class WeightQuantizer:
    """The hooks of one `sf.quantize`, as methods over its settings.

    The state keeps each grid under its format's name, so that it never serves another format.
    """

    where: Selector
    format: Format | Mapping[Selector, Format | None]
    scales: Scales | None
    timing: Timing

    def plan(self, params: Leaves, state: State | None) -> Plan:
        """The format and the layout of each leaf to quantize."""
        earlier = None if state is None else [*state["weights"], *state.get("float", ())]
        layouts = select_weights(self.where, params, earlier)
        parts = partition(self.format, {name: params[name] for name in layouts})
        return {name: (chosen, layouts[name]) for part, chosen in parts if chosen for name in part}

    def init(self, params: Leaves, step: int, viewed: Callable[[], Leaves]) -> State:
        plan = self.plan(params, None)
        if not plan:
            raise ValueError("every selected leaf has the format None. Give some a format.")
        if flat := [name for name in plan if params[name].ndim < 2]:
            raise ValueError(
                f"{flat[0]!r} has no output and input axes. Leave it out of the selector."
            )
        state = {**self.timing.first(step), "weights": self._fitted(plan, viewed())}
        if self.timing.freeze is not None:
            state["fixed"] = state["step"] >= self.timing.freeze
        if unchanged := [name for name in select_weights(self.where, params) if name not in plan]:
            state["float"] = {name: {} for name in unchanged}
        if self.timing.learns:
            state["learned"] = {
                f"{name}:scale": torch.zeros_like(state["weights"][name][chosen.name]["scale"])
                for name, (chosen, _) in plan.items()
                if chosen.grid_keys
            }
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        keys = ("step", "fixed", "weights", *(["learned"] if self.timing.learns else []))
        if problem := describe_mismatch(
            {key: None for key in state if key != "float"}, dict.fromkeys(keys)
        ):
            return problem
        plan = self.plan(params, state)
        if problem := describe_mismatch(state["weights"], plan):
            return problem
        for name, (chosen, layout) in plan.items():
            grid, shape = state["weights"][name].get(chosen.name), params[name].shape
            if grid is None or (
                grid and grid["scale"].shape != layout.block_grid(shape, chosen.block)
            ):
                return f"has scales for {name!r} in another format or shape than {chosen.name}"
        return None

    def claims(self, state: State) -> dict[str, str]:
        return dict.fromkeys(state["weights"], QUANTIZED)

    def view(self, params: Leaves, state: State) -> Leaves:
        if not self.timing.learns:
            return {
                n: straight_through(params[n], x) for n, x in self.rounded(params, state).items()
            }
        viewed = {}
        for name, (chosen, layout) in self.plan(params, state).items():
            weight = params[name]
            grid = self.grid(name, weight.detach(), state, chosen, layout)
            tiles = fake_quantize(layout.tile(weight, chosen.block), chosen, grid)
            viewed[name] = self._once_started(layout.untile(tiles, weight.shape), weight, state)
        return viewed

    def rounded(self, params: Leaves, state: State) -> Leaves:
        """The values of the view, with no gradients."""
        if (
            self.timing.start
            and not torch.compiler.is_compiling()
            and not any_member(self.timing.started(state))
        ):
            return {}
        found = {}
        for name, (chosen, layout) in self.plan(params, state).items():
            weight = params[name].detach()
            grid = self.grid(name, weight, state, chosen, layout)
            if is_sharded(weight):
                rounded = sharded.rounded(weight, chosen, layout, grid)
            else:
                rounded = layout.untile(
                    chosen.round(layout.tile(weight, chosen.block), grid), weight.shape
                )
            found[name] = self._once_started(rounded, weight, state)
        return found

    def _once_started(self, rounded: Tensor, weight: Tensor, state: State) -> Tensor:
        return rounded.where(self.timing.started(state), weight) if self.timing.start else rounded

    def grid(self, name: str, weight: Tensor, state: State, format: Format, layout: Layout) -> Grid:
        """The grid in force. Training and shipping both come through here."""
        stored: Grid = state["weights"][name][format.name]
        if self.timing.learns or self._averages:
            return with_learned_scale(stored, format, state, f"{name}:scale")
        if not torch.compiler.is_compiling() and not any_member(~state["fixed"]):
            return stored
        chosen: Grid = where_tree(
            state["fixed"], stored, fit_grid(weight, format, layout, self.scales, lasting=False)
        )
        return chosen

    def update(
        self, updates: Leaves, state: State, params: Leaves, viewed: Callable[[], Leaves]
    ) -> tuple[Leaves, State]:
        after = self.timing.advanced(state)

        def fitted() -> State:
            return self._fitted(self.plan(params, state), viewed())

        def averaged() -> State:
            rate, grids = self.scales and self.scales.rate, fitted()
            for name, by_format in grids.items():
                for format_name, new in by_format.items():
                    old = state["weights"][name][format_name]
                    new.update({key: old[key].lerp(part, rate) for key, part in new.items()})
            return grids

        if self._averages:
            after["weights"] = compute_if(~state["fixed"], averaged, state["weights"])
        elif self.timing.learns and self.timing.start:  # learning begins from a fresh fit
            due = (after["step"] == self.timing.start) & ~state["fixed"]
            after["weights"] = compute_if(due, fitted, state["weights"])
        elif not self.timing.learns and self.timing.freeze is not None:
            due = after["fixed"] & ~state["fixed"]
            after["weights"] = compute_if(due, fitted, state["weights"])
        return updates, after

    def problem(self, params: Leaves, state: State | None) -> dict[str, GridTarget]:
        # Scales that only training can choose leave their start to the solver.
        scales = None if self.timing.learns or self._averages else self.scales
        plan = self.plan(params, state)
        return {name: GridTarget(format, layout, scales) for name, (format, layout) in plan.items()}

    def oneshot(self, params: Leaves, state: State, solved: Mapping[str, Grid]) -> State:
        grids = {}
        for name, (chosen, layout) in self.plan(params, state).items():
            require_finite(name, params[name])
            grid = (
                solved[name]
                if name in solved
                else fit_grid(params[name], chosen, layout, self.scales)
            )
            grids[name] = {chosen.name: grid}
        return {**state, "fixed": torch.tensor(True), "weights": grids}

    def finalize(
        self, leaves: dict[str, Compressed], state: State, partial: bool
    ) -> dict[str, Any]:
        if not self.timing.ships(state, state["weights"], partial):
            return {}
        weights, shipped = {name: leaf.values for name, leaf in leaves.items()}, {}
        for name, (chosen, layout) in self.plan(meta_leaves(leaves), state).items():
            grid = {
                k: v.clone()
                for k, v in self.grid(name, weights[name], state, chosen, layout).items()
            }
            require_finite(name, weights[name], *grid.values())
            shipped[name] = leaves[name].encoded(chosen, layout, grid)
        return shipped

    @property
    def _averages(self) -> bool:
        return self.scales is not None and self.scales.rate is not None

    def _fitted(self, plan: Plan, params: Leaves) -> State:
        return {
            name: {chosen.name: fit_grid(params[name], chosen, layout, self.scales)}
            for name, (chosen, layout) in plan.items()
        }


def require_finite(name: str, *values: Tensor) -> None:
    if not all(
        all_finite(x) if is_sharded(x) else torch.stack(x.aminmax()).isfinite().all()
        for x in values
    ):
        raise ValueError(
            f"{name!r} holds NaN or infinity, so it has no scale. Training has diverged or the "
            "checkpoint is damaged: lower the learning rate, or go back to an earlier one."
        )
