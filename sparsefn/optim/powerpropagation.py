"""Powerpropagation: training a root of each weight, so that small weights stay small."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.schedules import in_range
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, require_range, require_within
from sparsefn.core.link import count_step, counter
from sparsefn.core.transform import Transform


def powerpropagation(
    where: Selector, power: float = 2.0, *, start: int = 0, end: int | None = None
) -> Transform:
    """Trains weights so that many end near zero, ahead of pruning (Schwarz et al., 2021).

    The optimizer works on `v`, where `w = v * |v|^(power - 1)`: it gets the gradient in `v`, and its
    update is added to `v`. The parameters hold `w` throughout, so the model is never converted. For
    that reason the optimizer's weight decay is in proportion to `w`, and not to `v`.

    Args:
        where: the leaves to train in this way, usually `sf.weights(model)`.
        power: the exponent, 1 or more. With 1 nothing changes.
        start: the applied updates before it begins.
        end: the applied updates after which training is as usual. None is never.

    Returns:
        A link that goes after the optimizer and before any pruner.

    >>> tx = sf.chain(sf.sgd(0.1), sf.powerpropagation("*"), sf.prune("*", 0.9, start=900))
    """
    require_within("power", power, 1)
    require_range(start, end)

    def init(params: Leaves, step: int) -> State:
        return {
            "step": counter(step),
            "leaves": {n: {} for n in select_weights(where, params, None)},
        }

    def check(params: Leaves, state: State) -> str | None:
        if problem := describe_mismatch(state, dict.fromkeys(["step", "leaves"])):
            return problem
        names = select_weights(where, params, state["leaves"])
        return describe_mismatch(dict.fromkeys(state["leaves"]), dict.fromkeys(names))

    def view(params: Leaves, state: State) -> Leaves:
        """The same values, with the chain rule's factor on their gradients."""
        active, viewed = in_range(state["step"], start, end), {}
        for name in state["leaves"]:
            fixed = params[name].detach()
            slope = torch.where(active, power * upcast(fixed).abs() ** (1 - 1 / power), 1.0)
            viewed[name] = fixed + (params[name] - fixed) * slope.to(fixed.dtype)
        return viewed

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        active, updates = in_range(state["step"], start, end), dict(updates)
        for name in state["leaves"].keys() & updates.keys():
            root = _signed_power(upcast(params[name].detach()), 1 / power)
            # Not less `w` itself: rounding would then move a weight that has no update.
            change = _signed_power(root + updates[name], power) - _signed_power(root, power)
            updates[name] = torch.where(active, change, updates[name])
        return count_step(updates, state, params)

    return Transform(
        init,
        update,
        name="powerpropagation",
        stage="weights",
        check=check,
        view=view,
        finalize=lambda leaves, state, partial: {},
    )


def _signed_power(values: Tensor, exponent: float) -> Tensor:
    return values.sign() * values.abs() ** exponent
