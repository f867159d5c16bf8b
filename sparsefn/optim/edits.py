"""Links that override the optimizer's updates to some leaves: freeze, assign and rewind."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.base.schedules import Number, Schedule, as_float64, in_range, value_at
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves, State, is_trainable
from sparsefn.base.validation import describe_mismatch, require_count, require_range
from sparsefn.core.link import SET, count_step, counter
from sparsefn.core.transform import Transform


def freeze(where: Selector, start: int = 0, end: int | None = None) -> Transform:
    """Cancels the optimizer's updates to some leaves over a range of steps.

    Their gradients and moments are still computed, and a later pruner still prunes them. To freeze
    leaves for the whole run and save that work, leave them out of `tx.init(params, trainable=...)`.

    Args:
        where: the leaves to freeze.
        start: the applied updates before they are frozen.
        end: the applied updates after which they train again. None is never.

    Returns:
        A link that goes after the optimizer and before any pruner.

    >>> tx = sf.chain(sf.sgd(1.0), sf.freeze("bias", end=100))
    >>> params = {"weight": torch.ones(1), "bias": torch.ones(1)}
    >>> tx.update(params, tx.init(params), params)[0]
    {'weight': tensor([-1.]), 'bias': tensor([0.])}
    """
    require_range(start, end)

    def init(params: Leaves, step: int) -> State:
        return {"step": counter(step), "kept": _placeholders(_selected(where, params))}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        active = in_range(state["step"], start, end)
        cancelled = {n: torch.where(active, 0.0, updates[n]) for n in state["kept"] if n in updates}
        return count_step({**updates, **cancelled}, state, params)

    check = functools.partial(_check_names, where)
    return Transform(init, update, name="freeze", stage="weights", check=check)


def assign(
    where: Selector, value: Number | Schedule, start: int = 0, end: int | None = None
) -> Transform:
    """Sets some leaves to a value at each update in a range of steps, whatever the optimizer says.

    Args:
        where: the leaves to set. They must be floating.
        value: a number, a tensor that broadcasts to each leaf, or a schedule. A schedule is given
            the number of updates since `start`, the current one included.
        start: the applied updates before the first assignment.
        end: the applied updates after which the leaves train again. None is never.

    Returns:
        A link that goes after the optimizer and before any pruner.

    >>> tx, params = sf.chain(sf.sgd(1.0), sf.assign("gain", 5.0)), {"gain": torch.ones(2)}
    >>> sf.apply_updates(params, tx.update(params, tx.init(params), params)[0])
    {'gain': tensor([5., 5.])}
    """
    require_range(start, end)

    def target(weight: Tensor, step: Tensor) -> Tensor:
        now = value_at(value, (step + 1 - start).clamp(min=0))
        tensor = now if isinstance(now, Tensor) else as_float64(now)
        return to_device(tensor, weight.device, weight.dtype)

    def init(params: Leaves, step: int) -> State:
        for name in select(where, params):
            _require_assignable(name, params[name], target(params[name], counter(step)))
        return {"step": counter(step), "kept": _placeholders(_selected(where, params))}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        targets = {name: target(params[name], state["step"]) for name in state["kept"]}
        active = in_range(state["step"], start, end)
        return count_step(_overwrite(active, targets, updates, params), state, params)

    check = functools.partial(_check_names, where)
    return Transform(init, update, name="assign", stage="weights", check=check, claims=_claims)


def rewind(where: Selector, *, every: int, end: int, to: int = 0) -> Transform:
    """Resets some leaves to their values from early in training, at regular intervals.

    Followed by `sf.prune(..., every=every, end=end)`, which ranks the weights as they were before the
    reset, this is the iterative magnitude pruning that finds lottery tickets (Frankle and Carbin,
    2019, arXiv:1803.03635). The optimizer's moments and schedule are not reset.

    Args:
        where: the leaves to reset. The state keeps a copy of them.
        every: the applied updates from one reset to the next.
        end: the update that makes the last reset.
        to: go back to the values after this many updates. 0 is the initialisation.

    Returns:
        A link that goes after the optimizer and before any pruner.

    >>> tx, params = sf.chain(sf.sgd(1.0), sf.rewind("w", every=2, end=2)), {"w": torch.zeros(())}
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     updates, state = tx.update({"w": torch.ones(())}, state, params)
    ...     params = sf.apply_updates(params, updates)
    ...     print(params["w"])
    tensor(-1.)
    tensor(0.)
    tensor(-1.)
    """
    require_count("to", to)
    require_count("every", every, least=to + 1)
    require_count("end", end, least=every)

    def init(params: Leaves, step: int) -> State:
        return {"step": counter(step), "kept": _selected(where, params)}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(state["kept"], _selected(where, params, state["kept"]))

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        step = state["step"]
        copies = {n: torch.where(step == to, params[n], old) for n, old in state["kept"].items()}
        active = (((step + 1) % every == 0) & (step < end)) | (step + 1 == end)
        return _overwrite(active, copies, updates, params), {"step": step + 1, "kept": copies}

    return Transform(init, update, name="rewind", stage="weights", check=check, claims=_claims)


def _selected(where: Selector, params: Leaves, earlier: Leaves | None = None) -> Leaves:
    names = select(where, params, earlier=earlier)
    return {name: params[name] for name in names if is_trainable(params[name])}


def _placeholders(leaves: Leaves) -> Leaves:
    """An empty tensor for each leaf, by which a state records the names and no values."""
    return {name: leaf.new_empty(0) for name, leaf in leaves.items()}


def _check_names(where: Selector, params: Leaves, state: State) -> str | None:
    return describe_mismatch(state["kept"], dict.fromkeys(_selected(where, params, state["kept"])))


def _claims(state: State) -> dict[str, str]:
    return dict.fromkeys(state["kept"], SET)


def _overwrite(active: Tensor, targets: Leaves, updates: Leaves, params: Leaves) -> Leaves:
    """`updates`, changed if `active` so that applying them sets these leaves to `targets`."""
    updates = dict(updates)
    for name, target in targets.items():
        weight = params[name]
        # In double precision, so that adding the difference gives exactly the target.
        change = target - weight.to(torch.promote_types(weight.dtype, torch.float64))
        change = torch.where((target == weight) & weight.isinf(), 0.0, change)  # inf - inf is NaN
        updates[name] = torch.where(active, change, updates.get(name, 0.0))
    return updates


def _require_assignable(name: str, leaf: Tensor, value: Tensor) -> None:
    sizes = zip(reversed(value.shape), reversed(leaf.shape), strict=False)
    if not is_trainable(leaf) or value.ndim > leaf.ndim or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"{name!r}, a {leaf.dtype} of shape {tuple(leaf.shape)}, cannot take a value of shape "
            f"{tuple(value.shape)}. Select floating leaves, and give a value that broadcasts to them."
        )
