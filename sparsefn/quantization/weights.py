"""The link that rounds weights in the forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.branching import any_member, compute_if, where_tree
from sparsefn.base.fused import fused_groups
from sparsefn.base.layout import Layout
from sparsefn.base.norms import all_finite
from sparsefn.base.selectors import Selector, partition, select_weights, setting_values
from sparsefn.base.sharding import gather_full, is_sharded, shard_like
from sparsefn.base.straight_through import straight_through
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.link import QUANTIZED
from sparsefn.formats.activation import fake_quantize
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.formats.format import Format, Grid, require_fit, require_zero
from sparsefn.models.weight_norm import fold_norms
from sparsefn.quantization import sharded
from sparsefn.quantization.fitting import fit_grid, shared_tensor_scales
from sparsefn.quantization.scales import Scales, min_max
from sparsefn.quantization.target import GridTarget
from sparsefn.quantization.timing import Timing, with_learned_scale

Selection = dict[str, tuple[Format, Layout]]


@dataclass(frozen=True)
class WeightQuantizer:
    """The hooks of one `sf.quantize`, as methods over its settings.

    The state keeps each grid under its format's name, so that it never serves another format.
    With `given` grids, none is ever fitted.
    """

    where: Selector
    format: Format | Mapping[Selector, Format | None]
    scales: Scales | None
    timing: Timing
    given: Mapping[str, Grid] | None = None

    def selected(self, params: Leaves, state: State | None) -> Selection:
        """The format and the layout of each leaf to quantize."""
        earlier = None if state is None else [*state["weights"], *state.get("float", ())]
        layouts = select_weights(self.where, params, earlier)
        parts = partition(self.format, {name: params[name] for name in layouts})
        chosen = {
            name: (format, layouts[name]) for part, format in parts if format for name in part
        }
        for name, (format, layout) in chosen.items():
            if params[name].ndim > 1:
                require_fit(format, name, params[name].shape, layout)
        return chosen

    def init(self, params: Leaves, step: int, viewed: Callable[[], Leaves]) -> State:
        selection = self.selected(params, None)
        if not selection:
            raise ValueError("every selected leaf has the format None. Give some a format.")
        if flat := [name for name in selection if params[name].ndim < 2]:
            raise ValueError(
                f"{flat[0]!r} has no output and input axes. Leave it out of the selector."
            )
        is_used = self.timing.learns or self._averages or self.timing.freeze is not None
        state = {**self.timing.first(step), "weights": self._fitted(selection, viewed(), is_used)}
        if self.timing.freeze is not None:
            state["fixed"] = state["step"] >= self.timing.freeze
        if unchanged := [
            name for name in select_weights(self.where, params) if name not in selection
        ]:
            state["float"] = {name: {} for name in unchanged}
        if self.timing.learns:
            state["learned"] = {
                f"{name}:scale": torch.zeros_like(state["weights"][name][format.name]["scale"])
                for name, (format, _) in selection.items()
                if format.grid_keys
            }
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        if problem := self.timing.describe_keys(state, "weights", optional=["float"]):
            return problem
        selection = self.selected(params, state)
        if problem := describe_mismatch(state["weights"], selection):
            return problem
        for name, (format, layout) in selection.items():
            grid = state["weights"][name].get(format.name)
            blocks = layout.block_grid(params[name].shape, format.block)
            if grid is None or (grid and grid["scale"].shape != blocks):
                return f"has scales for {name!r} in another format or shape than {format.name}"
        return None

    def claims(self, state: State) -> dict[str, str]:
        return dict.fromkeys(state["weights"], QUANTIZED)

    def view(self, params: Leaves, state: State) -> Leaves:
        timing = self.timing
        may_skip = timing.start and not (timing.learns or torch.compiler.is_compiling())
        if may_skip and not any_member(timing.started(state)):
            return {}
        viewed, selection = {}, self.selected(params, state)
        shared = self._shared(selection, params.__getitem__, state)
        for name, (format, layout) in selection.items():
            # Learned scales need the gradient of `fake_quantize`. Other gradients pass straight.
            weight = params[name] if timing.learns else params[name].detach()
            grid = self.grid(name, weight.detach(), state, format, layout, shared.get(name))
            if timing.learns:
                tiles = fake_quantize(layout.tile(weight, format.block), format, grid)
                rounded = layout.untile(tiles, weight.shape)
            elif is_sharded(weight):
                rounded = sharded.rounded(weight, format, layout, grid)
            else:
                tiles = format.round(layout.tile(weight, format.block), grid)
                rounded = layout.untile(tiles, weight.shape)
            if timing.start:
                rounded = rounded.where(timing.started(state), weight)
            viewed[name] = rounded if timing.learns else straight_through(params[name], rounded)
        return viewed

    def grid(
        self,
        name: str,
        weight: Tensor,
        state: State,
        format: Format,
        layout: Layout,
        shared: Tensor | None,
    ) -> Grid:
        """The grid in force. Training and shipping both come through here."""
        stored: Grid = state["weights"][name][format.name]
        if self.timing.learns or self._averages:
            return with_learned_scale(stored, format, state, f"{name}:scale")
        if not self._refits(state):
            return stored
        fresh = fit_grid(weight, format, layout, self.scales, lasting=False, tensor_scale=shared)
        grid: Grid = where_tree(state["fixed"], stored, fresh)
        return grid

    def update(
        self,
        updates: Leaves,
        state: State,
        params: Leaves,
        viewed: Callable[[], Leaves],
        masks: Leaves,
    ) -> tuple[Leaves, State]:
        if masks and self._may_lose_zeros:  # now, and not when a long run has pruned something
            for name, (format, _) in self.selected(params, state).items():
                if name in masks:
                    require_zero(format, repr(name))
        after = self.timing.advanced(state)

        def fitted() -> State:
            return self._fitted(self.selected(params, state), viewed())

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
        selection = self.selected(params, state)
        return {
            name: GridTarget(format, layout, scales, (self.given or {}).get(name))
            for name, (format, layout) in selection.items()
        }

    def oneshot(
        self, params: Leaves, state: State, solved: Mapping[str, Grid], masks: Leaves
    ) -> State:
        if self.given:
            return state
        grids, selection = {}, self.selected(params, state)
        shared = shared_tensor_scales(selection, params.__getitem__)
        for group in fused_groups(shared):  # a layer that was not solved follows one that was
            if first := next((solved[name] for name in group if solved.get(name)), None):
                shared |= dict.fromkeys(group, first["tensor_scale"])
        for name, (format, layout) in selection.items():
            require_finite(name, params[name])
            _require_zeros_kept(name, format, masks.get(name))
            grid = solved.get(name) or fit_grid(
                params[name], format, layout, self.scales, tensor_scale=shared.get(name)
            )
            grids[name] = {format.name: grid}
        return {**state, "fixed": torch.tensor(True), "weights": grids}

    def finalize(
        self, leaves: dict[str, Compressed], state: State, partial: bool
    ) -> dict[str, Any]:
        if not self.timing.ships(state, state["weights"], partial):
            return {}
        shipped, selection = {}, self.selected(meta_leaves(leaves), state)
        shared = self._shared(selection, lambda name: leaves[name].values, state)
        for name, (format, layout) in selection.items():
            weight = leaves[name].values
            _require_zeros_kept(name, format, leaves[name].mask)
            grid = self.grid(name, weight, state, format, layout, shared.get(name))
            require_finite(name, weight, *grid.values())
            copy = {key: part.clone() for key, part in grid.items()}
            shipped[name] = leaves[name].encoded(format, layout, copy)
        return shipped

    @property
    def _averages(self) -> bool:
        return self.scales is not None and self.scales.rate is not None

    @property
    def _may_lose_zeros(self) -> bool:
        return any(x and not (x.has_zero or x.masks_zeros) for x in setting_values(self.format))

    def _refits(self, state: State) -> bool:
        """Whether grids may still be fitted anew at each step."""
        if self.timing.learns or self._averages:
            return False
        return torch.compiler.is_compiling() or any_member(~state["fixed"])

    def _shared(self, selection: Selection, load: Callable[[str], Tensor], state: State) -> Leaves:
        is_coupled = any("tensor_scale" in format.grid_keys for format, _ in selection.values())
        return shared_tensor_scales(selection, load) if is_coupled and self._refits(state) else {}

    def _fitted(self, selection: Selection, params: Leaves, is_used: bool = True) -> State:
        """Grids for the state. One that only holds a place there is not worth a GGUF type's search."""
        if given := self.given:
            return {
                name: {format.name: _placed(name, given[name], params[name], format, layout)}
                for name, (format, layout) in selection.items()
            }
        params = fold_norms(params)
        shared, grids = shared_tensor_scales(selection, params.__getitem__), {}
        for name, (format, layout) in selection.items():
            scales = self.scales if is_used or not format.overrides("fit_blocks") else min_max()
            grid = fit_grid(params[name], format, layout, scales, tensor_scale=shared.get(name))
            grids[name] = {format.name: grid}
        return grids


def _placed(name: str, grid: Grid, weight: Tensor, format: Format, layout: Layout) -> Grid:
    """A copy of a given grid, on the device of `weight` and sharded as a fitted one would be."""
    if grid and grid["scale"].shape != layout.block_grid(weight.shape, format.block):
        raise ValueError(
            f"the scales of {name!r} do not fit its shape {tuple(weight.shape)}. Use the model that "
            "the compressed tree was made from."
        )
    if not is_sharded(weight):
        return {key: part.to(weight.device, copy=True) for key, part in grid.items()}
    like = fit_grid(weight, format, layout, None)
    return {
        key: shard_like(part.to(weight.device, copy=True), like[key]) for key, part in grid.items()
    }


def _require_zeros_kept(name: str, format: Format, mask: Tensor | None) -> None:
    if mask is not None and not format.has_zero and not gather_full(mask).all():
        require_zero(format, repr(name))


def require_finite(name: str, *values: Tensor) -> None:
    ends = (x if is_sharded(x) else torch.stack(x.aminmax()) for x in values)
    if not all(map(all_finite, ends)):
        raise ValueError(
            f"{name!r} holds NaN or infinity, so it has no scale. Training has diverged or the "
            "checkpoint is damaged: lower the learning rate, or go back to an earlier one."
        )
