"""The solved layers of a run in memory. They wait as codes for as long as activations take the room."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.memory import release_free_memory
from sparsefn.formats.compressed import Compressed
from sparsefn.solving.problem import Goal, Solution

_WORTH_ENCODING = 2**16  # weights
_NIBBLE = 0b1111


class _Codes(NamedTuple):
    """A leaf whose codes share each byte in pairs, if there are few enough levels."""

    stored: Compressed
    shape: torch.Size
    lowest: int | None = None

    @staticmethod
    def of(leaf: Compressed) -> _Codes:
        codes, (lowest, highest) = leaf.values, map(int, leaf.values.aminmax())
        if highest - lowest > _NIBBLE or codes.numel() % 2 or codes.itemsize > 1:
            return _Codes(leaf, leaf.shape)
        low, high = (codes - lowest).reshape(2, -1)
        return _Codes(replace(leaf, values=low | high << 4), leaf.shape, lowest)

    def leaf(self) -> Compressed:
        if self.lowest is None:
            return self.stored
        codes = torch.stack([self.stored.values, self.stored.values >> 4]) & _NIBBLE
        return replace(self.stored, values=codes.add_(self.lowest).view(self.shape))


class Solutions:
    """By leaf, what the solver has found so far."""

    def __init__(self, goals: Mapping[str, Goal]) -> None:
        self._goals = goals
        self._solved: dict[str, Solution] = {}
        self._codes: dict[str, _Codes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._solved

    def add(self, name: str, solution: Solution) -> None:
        (weight, _, grid), goal = solution, self._goals[name]
        if goal.format and grid and weight.numel() >= _WORTH_ENCODING:
            leaf = Compressed(weight, weight.dtype).encoded(goal.format, goal.layout, grid)
            if torch.equal(leaf.dense(), weight):  # under a folded BatchNorm it is off its grid
                self._codes[name] = _Codes.of(leaf)
                solution = solution._replace(weight=weight.new_empty(0))
        self._solved[name] = solution

    def weight(self, name: str) -> Tensor:
        if name not in self._codes:
            return self._solved[name].weight
        return (
            self._codes[name].leaf().dense().add_(0.0)
        )  # which turns -0.0 into 0.0, as a solver's is

    def decoded(self) -> dict[str, Solution]:
        """All of them, with their weights as floats again."""
        for name in list(self._codes):
            self._solved[name] = self._solved[name]._replace(weight=self.weight(name))
            del self._codes[name]
        release_free_memory()
        return self._solved
