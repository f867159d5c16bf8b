"""When a quantizer rounds, and when its scales stand still."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.base.branching import where_tree
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.link import add_learned, counter
from sparsefn.formats.format import Format, Grid


@dataclass(frozen=True)
class Timing:
    """A quantizer's `start` and `freeze`, and whether it `learns` its scales.

    It owns two keys of the state: `step`, and `fixed`, which `freeze` or `sf.oneshot` sets.
    """

    start: int
    freeze: int | None
    learns: bool

    def first(self, step: int | Tensor) -> State:
        return {"step": counter(step), "fixed": torch.tensor(False)}

    def describe_keys(self, state: State, own: str, optional: Collection[str]) -> str | None:
        """How the keys of `state` differ from these two, its quantizer's `own`, and any learned."""
        keys = ["step", "fixed", own, *(["learned"] if self.learns else [])]
        return describe_mismatch({k: None for k in state if k not in optional}, dict.fromkeys(keys))

    def advanced(self, state: State) -> State:
        step = state["step"] + 1
        fixed = state["fixed"] if self.freeze is None else state["fixed"] | (step >= self.freeze)
        return {**state, "step": step, "fixed": fixed}

    def started(self, state: State) -> Tensor:
        return torch.logical_or(state["step"] >= self.start, state["fixed"])

    def learn(self, state: State, updates: Leaves) -> State:
        after = add_learned(state, updates)
        if self.freeze is not None:
            moves = state["step"] <= self.freeze
            after["learned"] = where_tree(moves, after["learned"], state["learned"])
        return after

    def metrics(self, state: State) -> Leaves:
        return {"step": state["step"], "active": self.started(state)}

    def ships(self, state: State, names: Collection[str], partial: bool) -> bool:
        """Whether to ship `names` quantized. Before `start` that is an error, unless `partial`."""
        if not partial and not self.started(state):
            raise ValueError(
                f"quantizing {format_names(names)} has not started: {int(state['step'])} of "
                f"{self.start} updates are done. Train on, call sf.oneshot, or pass partial=True."
            )
        return bool(self.started(state))


def with_learned_scale(grid: Grid, format: Format, state: State, key: str) -> Grid:
    """`grid`, with its scale times the factor that has been learned for it, if any."""
    if key in state.get("learned", {}):
        grid = {**grid, "scale": grid["scale"] * state["learned"][key].exp()}
    return format.snap(grid)
