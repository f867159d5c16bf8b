"""The pruning link: when masks are chosen, and the state that holds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.branching import when
from sparsefn.core.compressed import Compressed
from sparsefn.core.link import counter
from sparsefn.core.masks import zeroed
from sparsefn.core.schedules import Number, as_float64, require_count, require_within
from sparsefn.core.selectors import Selector, partition, select_weights
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, Tree, listing, mismatch
from sparsefn.pruning import budgets, patterns, ramps, scores
from sparsefn.pruning.choice import Choice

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
    score: scores.Score = _MAGNITUDE,
    pattern: patterns.Pattern = _UNSTRUCTURED,
    budget: budgets.Budget = _UNIFORM,
) -> Transform:
    """Set the least important weights to zero, and keep them there.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, or a mapping from selector to share.
        start: the applied updates before pruning begins. With no `end` it all happens then.
        end: once this many updates are done, the target holds.
        every: updates between new masks. By default a twentieth of the ramp, and at most 100.

    >>> params = {"w": torch.tensor([[-9.0, 1.0], [0.5, 4.0]])}
    >>> sf.oneshot(sf.prune("w", 0.5), params)[0]
    {'w': tensor([[-9.,  0.],
            [ 0.,  4.]])}
    """
    for share in sparsity.values() if isinstance(sparsity, Mapping) else [sparsity]:
        if callable(share):
            raise TypeError("a sparsity is a number: shape its course with start, end and ramp")
        require_within("sparsity", share, 0, 1)
    for role, value, kind in [
        ("score", score, scores.Score),
        ("pattern", pattern, patterns.Pattern),
        ("budget", budget, budgets.Budget),
    ]:
        if not isinstance(value, kind):
            raise TypeError(
                f"{role} must be the result of calling one of sf.{role}s, not {value!r}"
            )
    progress_at = _progress(start, end, every)
    gradual = end is not None and end > start
    choice = Choice(score, pattern, budget)

    def choose(
        params: Leaves, state: State, masks: Leaves, level: Callable[[Number], Tensor] | None
    ) -> Leaves:
        layouts = select_weights(where, params, state["mask"])
        weights = {n: zeroed(params[n], masks[n]) if n in masks else params[n] for n in layouts}
        chosen: Leaves = {}
        for part, target in partition(sparsity, weights):
            chosen.update(choice.masks(part, layouts, target, level))
        return {name: chosen[name] for name in state["mask"]}

    def init(params: Leaves, step: int) -> State:
        layouts = select_weights(where, params)
        weights = {name: params[name] for name in layouts}
        for part, target in partition(sparsity, weights):
            choice.validate(part, layouts, target)
        masks = {
            n: torch.ones(w.shape, dtype=torch.bool, device=w.device) for n, w in weights.items()
        }
        return {"step": counter(step), "progress": _stored(-1.0), "mask": masks}

    def check(params: Leaves, state: State) -> str | None:
        return mismatch(state, dict.fromkeys(("step", "progress", "mask"))) or mismatch(
            state["mask"], {n: params[n] for n in select_weights(where, params, state["mask"])}
        )

    def update(
        updates: Leaves, state: State, params: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        done = state["step"] + 1
        progress = progress_at(done)

        def level(target: Number) -> Tensor:
            reached = as_float64(target)
            return torch.where(progress < 1, ramp(progress.clamp(min=0), reached), reached)

        def refreshed() -> Leaves:
            weights = {name: leaf.detach() for name, leaf in params.items()}
            return choose(weights, state, masks, level if gradual else None)

        # Comparing with what the mask has reached, not with the clock, also serves a run that
        # starts late and one that `oneshot` has already taken to the end.
        reached = _stored(progress).maximum(state["progress"])
        mask = when(reached > state["progress"], refreshed, state["mask"])
        return updates, {"step": done, "progress": reached, "mask": mask}

    def oneshot(params: Leaves, state: State) -> State:
        return {**state, "progress": _stored(1.0), "mask": choose(params, state, {}, None)}

    def finalize(leaves: dict[str, Any], state: State, partial: bool) -> dict[str, Any]:
        if not partial and state["progress"] < 1:
            done = int(state["step"])
            raise ValueError(
                f"pruning of {listing(state['mask'])} has not finished: {done} of "
                f"{max(end or start, done + 1)} updates are done. Train on, call sf.oneshot, "
                "or pass partial=True to ship it as it is."
            )
        return {}

    return Transform(
        init,
        update,
        name="prune",
        stage="prune",
        check=check,
        masks=lambda state: state["mask"],
        oneshot=oneshot,
        finalize=finalize,
    )


def _progress(start: int, end: int | None, every: int | None) -> Callable[[Tensor], Tensor]:
    """From updates done to the ramp's progress at its latest refresh: -1 before it, then 0 to 1."""
    require_count("start", start)
    last = start if end is None else end
    require_count("end", last, least=start)
    period = max(1, min(100, (last - start) // 20)) if every is None else every
    require_count("every", period, least=1)
    start, last, period = int(start), int(last), int(period)

    def progress(done: Tensor) -> Tensor:
        ramped = as_float64((done - start) // period * period) / max(1, last - start)
        return torch.where(done >= last, 1.0, torch.where(done >= start, ramped, -1.0))

    return progress


def _stored(progress: Number) -> Tensor:
    # Dynamo takes a float64 scalar among its inputs for a Python float, and traces twice.
    return as_float64(progress).float()


def sparsity(params: Tree, where: Selector = "*") -> float:
    """The share of zeros among the selected leaves, which may be compressed."""
    leaves = {
        name: leaf.dense() if isinstance(leaf, Compressed) else leaf
        for name, leaf in trees.named(params).items()
        if isinstance(leaf, Tensor | Compressed)
    }
    chosen = [leaves[name] for name in select_weights(where, leaves)]
    total = sum(leaf.numel() for leaf in chosen)
    return (total - sum(int(leaf.count_nonzero()) for leaf in chosen)) / total
