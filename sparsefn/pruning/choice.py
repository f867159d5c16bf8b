"""From weights to masks: a score, a pattern and a budget, then one exact selection."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsefn.core.layout import Layout
from sparsefn.core.schedules import Number, as_float64
from sparsefn.core.trees import Leaves
from sparsefn.pruning.budgets import Budget, Units
from sparsefn.pruning.patterns import Pattern
from sparsefn.pruning.scores import Score
from sparsefn.pruning.selection import keep_highest, keep_n_of_m


@dataclass(frozen=True)
class Choice:
    """How masks are chosen, apart from when."""

    score: Score
    pattern: Pattern
    budget: Budget

    def validate(self, weights: Leaves, layouts: dict[str, Layout], sparsity: Number) -> None:
        for name, weight in weights.items():
            if misfit := self.pattern.misfit(weight.shape, layouts[name]):
                raise ValueError(
                    f"{name!r} {misfit}, so the pattern does not fit it. "
                    f"Leave it out: sf.weights(model, exclude={name!r})."
                )
        if self.pattern.keep and not isinstance(sparsity, Tensor):
            n, m = self.pattern.keep
            if not math.isclose(sparsity, 1 - n / m, abs_tol=1e-3):
                raise ValueError(
                    f"keeping {n} of {m} makes {next(iter(weights))!r} {1 - n / m:.4g} sparse, "
                    f"not {sparsity}. Pass that sparsity, or choose another pattern."
                )
        self.budget.pools(self._units(weights, layouts), sparsity)

    def masks(
        self,
        weights: Leaves,
        layouts: dict[str, Layout],
        target: Number,
        on_the_way: Callable[[Number], Tensor] | None = None,
    ) -> Leaves:
        """Masks at `target`, or at `on_the_way(target)` during a ramp."""
        if self.pattern.keep:
            if on_the_way is None:
                return {n: self._n_of_m(n, w, layouts[n]) for n, w in weights.items()}
            target = 1 - self.pattern.keep[0] / self.pattern.keep[1]
        level = on_the_way(target) if on_the_way else as_float64(target)
        units = self._units(weights, layouts)
        masks = {}
        for limits, sparsity in self.budget.pools(units, level):
            kept = keep_highest(
                {name: self._unit_scores(name, weights[name], layouts[name]) for name in limits},
                as_float64(sparsity),
                absolute=self.score.absolute,
                sizes=[units[name].size for name in limits],
                limits=list(limits.values()),
            )
            for name, mask in kept.items():
                masks[name] = self.pattern.spread(mask, weights[name].shape, layouts[name])
        return masks

    def _units(self, weights: Leaves, layouts: dict[str, Layout]) -> dict[str, Units]:
        counts = {name: self.pattern.count(w.shape, layouts[name]) for name, w in weights.items()}
        return {
            n: Units(counts[n], w.numel() // counts[n], tuple(w.shape)) for n, w in weights.items()
        }

    def _unit_scores(self, name: str, weight: Tensor, layout: Layout) -> Tensor:
        scores = self.score.value(weight)
        if self.pattern.unit:
            scores = self.pattern.pool(scores.abs() if self.score.absolute else scores, layout)
        scores = self._zeros_first(scores, weight, layout)
        if self.pattern.keep:
            scores = scores.masked_fill(self._n_of_m(name, weight, layout), math.inf)
        return scores

    def _zeros_first(self, scores: Tensor, weight: Tensor, layout: Layout) -> Tensor:
        """Units that are already zero go first, whatever a score makes of them."""
        if self.score.absolute:
            return scores
        alive = Pattern(self.pattern.unit, "max").pool(weight.abs(), layout) != 0
        return torch.where(alive, scores, -math.inf)

    def _n_of_m(self, name: str, weight: Tensor, layout: Layout) -> Tensor:
        assert self.pattern.keep
        _, _, columns, kernel = layout.axes(weight.shape)
        stride = columns * kernel if layout.transposed else kernel
        scores = self._zeros_first(self.score.value(weight), weight, layout)
        return keep_n_of_m(name, scores, *self.pattern.keep, stride, self.score.absolute)
