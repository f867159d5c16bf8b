"""When a quantizer rounds, and when its scales stand still."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.link import counter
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

    def advanced(self, state: State) -> State:
        step = state["step"] + 1
        fixed = state["fixed"] if self.freeze is None else state["fixed"] | (step >= self.freeze)
        return {**state, "step": step, "fixed": fixed}

    def started(self, state: State) -> Tensor:
        return torch.logical_or(state["step"] >= self.start, state["fixed"])

    def learn(self, state: State, updates: Leaves) -> State:
        learned = {}
        for name, old in state["learned"].items():
            new = old + updates[name]
            learned[name] = (
                new if self.freeze is None else new.where(state["step"] <= self.freeze, old)
            )
        return {**state, "learned": learned}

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
