"""The quantizing link: weights rounded in the forward pass, and static scales for their inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.core.compressed import Compressed
from sparsefn.core.formats import Grid, Integer, round_activations, wide_dtype
from sparsefn.core.layout import Layout
from sparsefn.core.link import QUANTIZED, Probe, counter
from sparsefn.core.schedules import require_count
from sparsefn.core.selectors import Selector, options_of, partition, select_weights
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, listing, mismatch
from sparsefn.quantization import ranges


def quantize(
    where: Selector,
    format: Integer | Mapping[Selector, Integer],
    *,
    activations: Integer | None = None,
    start: int = 0,
) -> Transform:
    """Train through rounded weights, with straight-through gradients (Bengio et al., 2013).

    Scales follow the weights and the observed inputs, until `sf.oneshot` fixes them.

    Args:
        where: the leaves to quantize, usually `sf.weights(model)`.
        format: such as `sf.formats.integer(8)`, or a mapping from selector to format.
        activations: a format for the input of each selected layer, with one static scale.
        start: the applied updates before rounding begins. Inputs are observed from the first.

    >>> tx, params = sf.quantize("w", sf.formats.integer(3)), {"w": torch.tensor([[3.0, 1.2, -0.8]])}
    >>> tx.view(params, tx.init(params))
    {'w': tensor([[ 3.,  1., -1.]])}
    """
    formats = options_of(format)
    for given in [*formats, *([] if activations is None else [activations])]:
        if not isinstance(given, Integer):
            raise TypeError(f"a format is a value such as sf.formats.integer(8), not {given!r}")
    if activations and activations.group:
        raise ValueError("activations have one static scale per layer: leave group= out of theirs")
    require_count("start", start)

    def plan(params: Leaves, state: State | None) -> dict[str, tuple[Integer, Layout]]:
        layouts = select_weights(where, params, None if state is None else state["weights"])
        parts = partition(format, {name: params[name] for name in layouts})
        return {name: (chosen, layouts[name]) for part, chosen in parts for name in part}

    def started(state: State) -> Tensor:
        return torch.logical_or(state["step"] >= start, state["fixed"])

    def encoded(
        name: str, weight: Tensor, state: State, chosen: Integer, layout: Layout
    ) -> tuple[Tensor, Grid]:
        """A weight's tiled codes and their grid. Training and shipping both come through here."""
        tiles, stored = layout.tile(weight, chosen.block), state["weights"][name][chosen.name]
        grid = {k: torch.where(state["fixed"], stored[k], v) for k, v in chosen.fit(tiles).items()}
        return chosen.encode(tiles, grid), grid

    def init(params: Leaves, step: int) -> State:
        # The format's name is a key, so that scales fixed for one format never serve another.
        grids = {
            name: {chosen.name: _blank_grid(name, params[name], chosen, layout)}
            for name, (chosen, layout) in plan(params, None).items()
        }
        state = {"step": counter(step), "fixed": torch.tensor(False), "weights": grids}
        if activations:
            state["inputs"] = {name: _unseen(params[name].device) for name in grids}
        return state

    def check(params: Leaves, state: State) -> str | None:
        keys = ("step", "fixed", "weights", *(["inputs"] if activations else []))
        if problem := mismatch(state, dict.fromkeys(keys)):
            return problem
        planned = plan(params, state)
        if problem := mismatch(state["weights"], planned):
            return problem
        for name, (chosen, layout) in planned.items():
            grid = state["weights"][name].get(chosen.name)
            if grid is None or grid["scale"].shape != layout.block_grid(
                params[name].shape, chosen.block
            ):
                return f"has scales for {name!r} in another format or shape than {chosen.name}"
        return None

    def view(params: Leaves, state: State) -> Leaves:
        viewed = {}
        for name, (chosen, layout) in plan(params, state).items():
            weight, value = params[name], params[name].detach()
            codes, grid = encoded(name, value, state, chosen, layout)
            rounded = layout.untile(chosen.decode(codes, grid, weight.dtype), weight.shape)
            if start:
                rounded = torch.where(started(state), rounded, value)
            viewed[name] = rounded + (weight - value)  # exact, unlike weight + (rounded - value)
        return viewed

    def probes(params: Leaves, state: State) -> dict[str, Probe]:
        return {
            name: functools.partial(_probe, activations, known, started(state))
            for name, known in state["inputs"].items()
            if activations is not None
        }

    def observe(state: State, seen: Leaves) -> State:
        inputs = {
            name: {**known, "pending": ranges.union(known["pending"], seen[name])}
            if name in seen
            else known
            for name, known in state["inputs"].items()
        }
        return {**state, "inputs": inputs}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        after = {**state, "step": state["step"] + 1}
        if activations is not None:
            after["inputs"] = {
                n: _tracked(known, state["fixed"]) for n, known in state["inputs"].items()
            }
        return updates, after

    def oneshot(params: Leaves, state: State, observe: Callable[..., Leaves]) -> State:
        grids = {
            name: {chosen.name: _finite(name, chosen.fit(layout.tile(params[name], chosen.block)))}
            for name, (chosen, layout) in plan(params, state).items()
        }
        state = {**state, "fixed": torch.tensor(True), "weights": grids}
        if activations:
            watch = dict.fromkeys(grids, lambda values: (values, ranges.observe(values)))
            seen = observe({**params, **view(params, state)}, watch, ranges.union)
            state["inputs"] = {
                name: _tracked(
                    {**known, "pending": seen.get(name, known["pending"])}, torch.tensor(False)
                )
                for name, known in state["inputs"].items()
            }
            _require_seen(state, "Calibrate on batches that reach them")
        return state

    def finalize(leaves: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        if not started(state):
            if partial:
                return {}
            raise ValueError(
                f"quantizing {listing(state['weights'])} has not started: {int(state['step'])} of "
                f"{start} updates are done. Train on, call sf.oneshot, or pass partial=True."
            )
        if not partial:
            _require_seen(state, "Pass partial=True to ship them with float inputs")
        weights = {n: leaf.dense() if leaf.format else leaf.values for n, leaf in leaves.items()}
        shipped = {}
        for name, (chosen, layout) in plan(weights, state).items():
            weight = _finite(name, {"weight": weights[name]})["weight"]
            codes, grid = encoded(name, weight, state, chosen, layout)
            codes = layout.untile(codes.to(chosen.code_dtype), weight.shape)
            leaf = dataclasses.replace(leaves[name], format=chosen, layout=layout, grid=grid)
            if activations and state["inputs"][name]["seen"]:
                grid = activations.cover(*state["inputs"][name]["range"])
                leaf = dataclasses.replace(leaf, input_format=activations, input_grid=grid)
            shipped[name] = dataclasses.replace(leaf, values=codes)
        return shipped

    return Transform(
        init,
        update,
        name="quantize",
        stage="quantize",
        check=check,
        claims=lambda state: dict.fromkeys(state["weights"], QUANTIZED),
        view=view,
        probes=probes if activations else None,
        merge=ranges.union,
        observe=observe if activations else None,
        metrics=lambda state: {"step": state["step"], "active": started(state)},
        oneshot=oneshot,
        finalize=finalize,
    )


def _blank_grid(name: str, weight: Tensor, format: Integer, layout: Layout) -> Grid:
    if weight.ndim < 2:
        raise ValueError(f"{name!r} has no output and input axes. Leave it out of the selector.")
    shape = layout.block_grid(weight.shape, format.block)
    return {
        key: torch.ones(shape, dtype=wide_dtype(weight), device=weight.device)
        for key in format.grid_keys
    }


def _probe(
    format: Integer, known: Leaves, started: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    rounded = round_activations(values, format, format.cover(*known["range"].unbind()))
    return torch.where(started & known["seen"], rounded, values), ranges.observe(values)


def _unseen(device: torch.device) -> Leaves:
    span = torch.zeros(2, dtype=torch.float32, device=device)
    return {"range": span, "pending": span.clone(), "seen": torch.tensor(False, device=device)}


def _tracked(known: Leaves, fixed: Tensor) -> Leaves:
    """The range after an update. What is `pending` was observed since the last one."""
    ran = (known["pending"] != 0).any()
    span = torch.where(ran & ~fixed, ranges.track(known["range"], known["pending"]), known["range"])
    return {"range": span, "pending": torch.zeros_like(span), "seen": known["seen"] | ran}


def _finite(name: str, values: Leaves) -> Leaves:
    if not all(value.isfinite().all() for value in values.values()):
        raise ValueError(
            f"{name!r} holds NaN or infinity, so it has no scale. Training has diverged or the "
            "checkpoint is damaged: lower the learning rate, or go back to an earlier one."
        )
    return values


def _require_seen(state: State, fix: str) -> None:
    if unseen := [name for name, known in state.get("inputs", {}).items() if not known["seen"]]:
        raise ValueError(
            f"the inputs of {listing(unseen)} were never seen: those layers did not run, got only "
            f"zeros, or are no linear or convolution layers. {fix}, or leave them out with "
            f"sf.weights(model, exclude={unseen[0]!r})."
        )
