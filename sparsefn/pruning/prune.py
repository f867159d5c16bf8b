"""The pruning link: the state that holds masks and scores, and what each update does to it."""

from __future__ import annotations

import functools
import inspect
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from sparsefn.core import noise
from sparsefn.core.branching import when
from sparsefn.core.formats import widened
from sparsefn.core.layout import Layout
from sparsefn.core.link import counter
from sparsefn.core.masks import zeroed
from sparsefn.core.schedules import Number, Schedule, as_float64, at, require_within
from sparsefn.core.selectors import Selector, partition, select_weights
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, listing, mismatch
from sparsefn.pruning import budgets, hidden, patterns, ramps, scores
from sparsefn.pruning.choice import Choice, Ranking, Turnover
from sparsefn.pruning.groups import Together
from sparsefn.pruning.measuring import changed_share, pruned_share
from sparsefn.pruning.scores import Score
from sparsefn.pruning.timeline import NEVER, Timeline, timeline

_MAGNITUDE, _UNSTRUCTURED = scores.magnitude(), patterns.unstructured()
_UNIFORM, _CUBIC = budgets.uniform(), ramps.cubic()


def prune(
    where: Selector,
    sparsity: Number | Mapping[Selector, Number],
    *,
    start: int = 0,
    end: int | None = None,
    every: int | None = None,
    ramp: ramps.Ramp = _CUBIC,
    initial: Number | None = 0.0,
    phased: bool = False,
    release: int | None = None,
    score: Score = _MAGNITUDE,
    pattern: patterns.Pattern | Mapping[Selector, patterns.Pattern] = _UNSTRUCTURED,
    together: Together = (),
    budget: budgets.Budget = _UNIFORM,
    regrow: Score | None = None,
    turnover: Number = 0.3,
    behind: hidden.Behind = "zero",
    decay: Number | Schedule = 0.0,
    name: str = "prune",
) -> Transform:
    """Set the least important weights to zero, and keep them there.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, or a mapping from selector to share.
        start: the applied updates before pruning begins. With no `end` it all happens then.
        end: once this many updates are done, the target holds.
        every: updates between new masks. By default a twentieth of the ramp, and at most 100.
        initial: the sparsity at `start`. None is the target itself.
        phased: before `end`, every second period is dense.
        release: once this many updates are done, the mask lets every weight back.
        together: leaves that share one mask: a list with a selector for each group, or a function
            from a leaf's name to its group's.
        regrow: at each refresh, drop a further `turnover` of what stays and bring back as many by
            this score. The turnover falls to zero along a cosine at `end`.
        behind: what a pruned weight comes back as: "zero", its "initial" or its "last" value, or
            "trained": it goes on taking updates out of sight, shrinks by `decay` of itself at each,
            and competes for a place at each refresh.

    >>> params = {"w": torch.tensor([[-9.0, 1.0], [0.5, 4.0]])}
    >>> sf.oneshot(sf.prune("w", 0.5), params)[0]
    {'w': tensor([[-9.,  0.],
            [ 0.,  4.]])}
    """
    for share in _values(sparsity):
        if callable(share):
            raise TypeError("a sparsity is a number: shape its course with start, end and ramp")
        require_within("sparsity", share, 0, 1)
    _require_kind("scores", Score, score, *([] if regrow is None else [regrow]))
    _require_kind("patterns", patterns.Pattern, *_values(pattern))
    _require_kind("budgets", budgets.Budget, budget)
    if not callable(ramp) or not inspect.signature(ramp).parameters:
        raise TypeError(f"ramp must be the result of calling one of sf.ramps, not {ramp!r}")
    require_within("turnover", turnover, 0, 1)
    require_within("decay", decay, 0, 1)
    if behind not in get_args(hidden.Behind):
        raise ValueError(
            f"behind must be one of {listing(get_args(hidden.Behind))}, not {behind!r}"
        )
    if isinstance(together, str):
        raise TypeError(f"together is a list with a selector for each group: [{together!r}]")
    pruner = _Pruner(
        where,
        timeline(start, end, every, ramp, initial, phased, release),
        Choice(sparsity, pattern, budget, together),
        {"score": score} if regrow is None else {"score": score, "regrow": regrow},
        _goal(sparsity, pattern),
        turnover,
        behind,
        decay,
    )
    hooks = ("check", "masks", "oneshot", "finalize", "metrics")
    fields = {hook: getattr(pruner, hook) for hook in hooks}
    return Transform(pruner.init, pruner.update, name=name, stage="prune", **fields)


@dataclass(frozen=True)
class _Pruner:
    where: Selector
    timeline: Timeline
    choice: Choice
    scores: dict[str, Score]  # by the key of their state
    goal: tuple[Number, ...]
    turnover: Number
    behind: hidden.Behind
    decay: Number | Schedule

    def init(self, params: Leaves, seed: int, step: int) -> State:
        weights, layouts = self._selected(params, None)
        self.choice.parts(weights, layouts)
        state = {
            "step": counter(step),
            "seed": counter(seed),
            "tick": counter(NEVER),
            "goal": self._goal(),
            "churn": torch.zeros(
                (), dtype=torch.float32, device=next(iter(weights.values())).device
            ),
            "mask": {
                n: torch.ones(w.shape, dtype=torch.bool, device=w.device)
                for n, w in weights.items()
            },
        }
        for role, score in self._stateful().items():
            state[role] = {name: score.init(weight) for name, weight in weights.items()}
        if self.behind != "zero":
            state["hidden"] = {name: hidden.first(self.behind, w) for name, w in weights.items()}
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        keys = ["step", "seed", "tick", "churn", "mask", *self._stateful()]
        keys += [] if self.behind == "zero" else ["hidden"]
        if problem := mismatch(state, dict.fromkeys([*keys, "goal"])):
            return problem
        if len(state["goal"]) != len(self.goal):
            return "was made for another number of sparsities"
        return mismatch(state["mask"], self._selected(params, state)[0])

    def masks(self, state: State) -> Leaves:
        return dict(state["mask"])

    def update(
        self, updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        weights, layouts = self._selected(params, state)
        weights = {name: weight.detach() for name, weight in weights.items()}
        if self.behind == "trained":
            weights = {
                name: weight + state["hidden"][name].detach() for name, weight in weights.items()
            }
        grads = self._gradients(grads, weights)
        done = state["step"] + 1
        # Comparing with what the mask has reached, not with the clock, also serves a run that
        # starts late and one that `oneshot` has already taken to the end.
        goal = self._goal()
        reached = torch.where((goal == state["goal"]).all(), state["tick"], NEVER)
        tick = self.timeline.tick(done).maximum(reached)
        after = {**state, **self._scored(state, weights, grads, layouts)}
        after.update(step=done, tick=tick, goal=goal)

        unchanged = {"mask": state["mask"], "churn": state["churn"]}
        if self.scores["score"].correct:
            unchanged["change"] = {
                name: widened(torch.zeros_like(w)) for name, w in weights.items()
            }
        refresh = functools.partial(self._refreshed, state, after, weights, grads, layouts, masks)
        fresh = when(tick > reached, refresh, unchanged)
        after.update(mask=fresh["mask"], churn=fresh["churn"])

        updates = {
            **updates,
            **{n: updates[n] + c for n, c in fresh.get("change", {}).items() if n in updates},
        }
        if self.behind != "zero":
            decay, after["hidden"] = at(self.decay, state["step"]), {}
            for name, kept in state["hidden"].items():
                update = updates[name] if name in updates else torch.zeros_like(kept)
                updates[name], after["hidden"][name] = hidden.step(
                    self.behind,
                    kept,
                    params[name],
                    update,
                    state["mask"][name],
                    after["mask"][name],
                    decay,
                )
        return updates, after

    def oneshot(self, params: Leaves, state: State) -> State:
        weights, layouts = self._selected(params, state)
        if self.scores["score"].needs_gradients:
            raise ValueError(
                f"the score of {listing(weights)} needs gradients, which sf.oneshot does not take. "
                "Run n steps with sf.sgd(0.0) and sf.prune(..., start=n), or prune by magnitude."
            )
        state = {**state, "tick": counter(self.timeline.end)}
        state["mask"] = self.choice.masks(
            weights, layouts, self._ranking("score", state, weights, {})
        )
        if self.behind in ("last", "trained"):
            state["hidden"] = {n: widened(zeroed(w, ~state["mask"][n])) for n, w in weights.items()}
        return state

    def finalize(self, leaves: dict[str, Any], state: State, partial: bool) -> dict[str, Any]:
        if not partial and not torch.equal(state["goal"], self._goal()):
            raise ValueError(
                f"the masks of {listing(state['mask'])} were chosen for another sparsity or pattern. "
                "Train on with this chain, or finalize with the one that made them."
            )
        if not partial and state["tick"] < self.timeline.end:
            done, end = int(state["step"]), self.timeline.end
            lack = (
                f"{done} of {end} updates are done" if done < end else "no update has chosen a mask"
            )
            raise ValueError(
                f"pruning of {listing(state['mask'])} has not finished: {lack}. Train on, call "
                "sf.oneshot, or pass partial=True to ship it as it is."
            )
        return {}

    def metrics(self, state: State) -> dict[str, Number]:
        # Masks are shaped like their leaves, so they can stand in for them.
        stand_ins = {n: torch.zeros(()).expand(mask.shape) for n, mask in state["mask"].items()}
        parts = partition(self.choice.sparsity, stand_ins)
        sizes = [sum(leaf.numel() for leaf in leaves.values()) for leaves, _ in parts]
        levels = [self.timeline.level(state["tick"], target) for _, target in parts]
        return {
            "step": state["step"],
            "target_sparsity": sum(n * level for n, level in zip(sizes, levels, strict=True))
            / sum(sizes),
            "sparsity": pruned_share(state["mask"]),
            "churn": state["churn"],
        }

    def _selected(self, params: Leaves, state: State | None) -> tuple[Leaves, dict[str, Layout]]:
        layouts = select_weights(self.where, params, None if state is None else state["mask"])
        # Ties between leaves go by the order at `init`, whatever order the parameters now have.
        order = layouts if state is None or set(state["mask"]) != set(layouts) else state["mask"]
        return {name: params[name] for name in order}, layouts

    def _goal(self) -> Tensor:
        return torch.stack([as_float64(part).detach() for part in self.goal]).float()

    def _stateful(self) -> dict[str, Score]:
        return {role: score for role, score in self.scores.items() if score.update is not None}

    def _gradients(self, grads: Leaves, weights: Leaves) -> Leaves:
        if not any(score.needs_gradients for score in self.scores.values()):
            return {}
        if frozen := [name for name in weights if name not in grads]:
            raise ValueError(
                f"{listing(frozen)} are frozen, but their score needs gradients. "
                "Make them trainable, or prune them by magnitude."
            )
        return {name: widened(grads[name].detach()) for name in weights}

    def _scored(
        self, state: State, weights: Leaves, grads: Leaves, layouts: dict[str, Layout]
    ) -> State:
        """The scores' own states, one step on."""
        after: State = {}
        for role, score in self._stateful().items():
            after[role] = {}
            tilings = self.choice.tilings(weights, layouts) if "pool" in score.asks_for else {}
            for name, weight in weights.items():
                extras = {"pool": functools.partial(_unit_means, tilings[name])} if tilings else {}
                if score.update is not None:
                    after[role][name] = score.update(
                        state[role][name], widened(weight), grads[name], **extras
                    )
        return after

    def _ranking(self, role: str, state: State, weights: Leaves, grads: Leaves) -> Ranking:
        score = self.scores[role]

        def of(name: str) -> Tensor:
            extras = {}
            if "grad" in score.asks_for:
                extras["grad"] = grads[name]
            if "state" in score.asks_for:
                extras["state"] = state[role][name]
            if "noise" in score.asks_for:
                extras["noise"] = noise.uniform(
                    weights[name], state["seed"], state["tick"], role, name
                )
            values = score.value(weights[name], **extras)
            if values.shape != weights[name].shape:
                raise ValueError(
                    f"the score of {name!r} has shape {tuple(values.shape)}: give it the leaf's"
                )
            return values

        return Ranking(of, score.absolute)

    def _refreshed(
        self,
        before: State,
        state: State,
        weights: Leaves,
        grads: Leaves,
        layouts: dict[str, Layout],
        earlier: Leaves,
    ) -> State:
        weights = {n: zeroed(w, earlier[n]) if n in earlier else w for n, w in weights.items()}
        level = functools.partial(self.timeline.level, state["tick"])
        turnover = None
        if "regrow" in self.scores:
            share = (
                self.turnover * (1 + (math.pi * self.timeline.progress(state["tick"])).cos()) / 2
            )
            settled = (before["tick"] == NEVER) | (state["tick"] >= self.timeline.end)
            growth = self._ranking("regrow", state, weights, grads)
            ranking = Ranking(functools.partial(_outside, earlier, growth), growth.absolute)
            turnover = Turnover(torch.where(settled, 0.0, share), ranking)
        masks = self.choice.masks(
            weights,
            layouts,
            self._ranking("score", state, weights, grads),
            None if self.timeline.is_one_jump else level,
            turnover,
        )
        fresh: State = {"mask": masks, "churn": changed_share(before["mask"], masks)}
        if correct := self.scores["score"].correct:
            kept = state.get("score", {})
            fresh["change"] = {
                n: widened(correct(w, masks[n], kept.get(n))) for n, w in weights.items()
            }
        return fresh


def _goal(sparsity: object, pattern: object) -> tuple[Number, ...]:
    """The targets and a checksum of the patterns. A state with another goal has its masks chosen anew."""
    described = repr([(each.name, each.keep, each.multiple) for each in _values(pattern)])
    return *_values(sparsity), float(zlib.crc32(described.encode()) % 2**24)


def _outside(earlier: Leaves, ranking: Ranking, name: str) -> Tensor:
    """Nothing regrows where an earlier pruner holds a zero."""
    if name not in earlier:
        return ranking.of(name)
    return torch.where(earlier[name], ranking.of(name), 0.0 if ranking.absolute else -1e30)


def _unit_means(tiling: patterns.Tiling, values: Tensor) -> Tensor:
    return tiling.spread(tiling.pool(values, "mean"))


def _values(given: Any) -> list[Any]:
    return list(given.values()) if isinstance(given, Mapping) else [given]


def _require_kind(namespace: str, kind: type, *values: object) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"expected the result of calling one of sf.{namespace}, not {value!r}")
