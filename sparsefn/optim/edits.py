"""Links that overrule the optimizer for some leaves. They go after it, and before any pruner."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.base.schedules import Number, Schedule, as_float64, in_range, value_at
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves, State, is_trainable
from sparsefn.base.validation import describe_mismatch, require_count, require_range
from sparsefn.core.link import SET, counter
from sparsefn.core.transform import Transform


def freeze(where: Selector, start: int = 0, end: int | None = None) -> Transform:
    """Hold the selected leaves still from `start` applied updates until `end`."""
    require_range(start, end)
    return _edit("freeze", where, lambda step: in_range(step, start, end), None)


def assign(
    where: Selector, value: Number | Schedule, start: int = 0, end: int | None = None
) -> Transform:
    """Set the selected leaves to `value` in each update from `start` applied updates until `end`.

    A schedule counts the updates since `start`, this one included. A tensor broadcasts.
    """
    require_range(start, end)

    def goal(weight: Tensor, step: Tensor, kept: Tensor) -> Tensor:
        now = value_at(value, (step + 1 - start).clamp(min=0))
        return to_device(
            now if isinstance(now, Tensor) else as_float64(now), weight.device, weight.dtype
        )

    return _edit("assign", where, lambda step: in_range(step, start, end), goal)


def rewind(where: Selector, *, every: int, end: int, to: int = 0) -> Transform:
    """Every `every` updates up to `end`, go back to the weights as they were after `to` updates.

    With `sf.prune(..., every=every, end=end)` after it, which ranks the trained weights, this finds
    a lottery ticket (Frankle and Carbin, 2019). It costs a copy of the selected leaves.
    """
    require_count("to", to)
    require_count("every", every, least=to + 1)
    require_count("end", end, least=every)

    def due(step: Tensor) -> Tensor:
        return (((step + 1) % every == 0) & (step < end)) | (step + 1 == end)

    return _edit("rewind", where, due, lambda weight, step, kept: kept, keep_at=to)


def _edit(
    name: str,
    where: Selector,
    due: Callable[[Tensor], Tensor],
    goal: Callable[[Tensor, Tensor, Tensor], Tensor] | None,
    keep_at: int | None = None,
) -> Transform:
    """When `due(step)`, move each leaf to `goal(weight, step, its copy from keep_at)`, or not at all."""

    def chosen(params: Leaves, state: State | None) -> Leaves:
        names = select(where, params, earlier=None if state is None else state["kept"])
        return {leaf: params[leaf] for leaf in names if is_trainable(params[leaf])}

    def init(params: Leaves, step: int) -> State:
        if goal is not None and keep_at is None:
            for leaf in select(where, params):
                _require_fit(leaf, params[leaf], goal(params[leaf], counter(step), params[leaf]))
        kept = {
            n: p.new_empty(0) if keep_at is None else p for n, p in chosen(params, None).items()
        }
        return {"step": counter(step), "kept": kept}

    def check(params: Leaves, state: State) -> str | None:
        leaves = chosen(params, state)
        return describe_mismatch(
            state["kept"], dict.fromkeys(leaves) if keep_at is None else leaves
        )

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        step, kept, updates = state["step"], state["kept"], dict(updates)
        if keep_at is not None:
            kept = {n: torch.where(step == keep_at, params[n], copy) for n, copy in kept.items()}
        for leaf, copy in kept.items():
            if goal is not None:
                target, weight = goal(params[leaf], step, copy), params[leaf]
                # In double precision, so that adding the difference lands on the value exactly.
                change = target - weight.to(torch.promote_types(weight.dtype, torch.float64))
                change = torch.where((target == weight) & weight.isinf(), 0.0, change)
                updates[leaf] = torch.where(due(step), change, updates.get(leaf, 0.0))
            elif leaf in updates:
                updates[leaf] = torch.where(due(step), 0.0, updates[leaf])
        return updates, {"step": step + 1, "kept": kept}

    def claims(state: State) -> dict[str, str]:
        return {} if goal is None else dict.fromkeys(state["kept"], SET)

    return Transform(init, update, name=name, stage="weights", check=check, claims=claims)


def _require_fit(name: str, leaf: Tensor, value: Tensor) -> None:
    sizes = zip(reversed(value.shape), reversed(leaf.shape), strict=False)
    if not is_trainable(leaf) or value.ndim > leaf.ndim or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"{name!r}, a {leaf.dtype} of shape {tuple(leaf.shape)}, cannot take a value of shape "
            f"{tuple(value.shape)}. Select floating leaves, and give a value that broadcasts to them."
        )
