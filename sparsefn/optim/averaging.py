"""An exponential moving average (EMA) of the weights, which keeps their sparsity."""

from __future__ import annotations

import torch

from sparsefn.base import trees
from sparsefn.base.branching import where_tree
from sparsefn.base.dtypes import to_device, upcast
from sparsefn.base.masks import fast_where
from sparsefn.base.schedules import Number, Schedule, as_float64, materialize, value_at
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import describe_mismatch, require_within
from sparsefn.core.link import counter
from sparsefn.core.phases import add_updates
from sparsefn.core.transform import Transform


def average(decay: Number | Schedule = 0.999) -> Transform:
    """Keeps an exponential moving average (EMA) of the weights. `sf.averaged` reads it.

    The average starts as the weights after the first update, as in `torch.optim.swa_utils`. After
    each later update, `average = decay * average + (1 - decay) * weight`. Pruned weights are zero
    in the average too. Only parameters are averaged: buffers and learned scales are not.

    Args:
        decay: from 0 to 1, or a schedule. The average spans about `1 / (1 - decay)` updates, which
            should be well under the length of the run.

    Returns:
        A link that goes last in a chain. It keeps a copy of the parameters in at least float32.

    >>> tx, params = sf.chain(sf.sgd(1.0), sf.average(0.5)), {"w": torch.zeros(1)}
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update({"w": torch.ones(1)}, state, params)
    ...     params = sf.apply_updates(params, updates)
    >>> params["w"], sf.averaged(params, state)["w"]
    (tensor([-2.]), tensor([-1.5000]))
    """
    require_within("decay", decay, 0, 1)

    def init(params: Leaves, step: int) -> State:
        means = {name: upcast(leaf) for name, leaf in _floating(params).items()}
        return {"step": counter(step), "count": counter(0), "weights": means}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(state["weights"], _floating(params))

    def update(
        updates: Leaves, state: State, params: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        rate = torch.where(state["count"] == 0, 1.0, 1 - as_float64(value_at(decay, state["step"])))
        (rate,) = materialize(rate)
        weights, means = {**params, **add_updates(params, updates)}, {}
        for name, mean in state["weights"].items():
            mean = mean.lerp(weights[name].to(mean.dtype), to_device(rate, mean.device, mean.dtype))
            means[name] = (
                fast_where(masks[name], mean, mean.new_zeros(())) if name in masks else mean
            )
        return updates, {"step": state["step"] + 1, "count": state["count"] + 1, "weights": means}

    return Transform(init, update, name="average", stage="average", check=check)


def averaged(params: Tree, state: State, link: str = "average") -> Tree:
    """Reads the weights that `sf.average` has kept, to evaluate them or to finalize them.

    Args:
        params: the current parameters. They give the result its structure, dtypes and devices.
        state: the state of a chain that ends in `sf.average`.
        link: the key of that link in the state.

    Returns:
        A copy of `params` that holds the averages, or their own values before the first update.

    >>> tx = sf.chain(sf.sgd(0.1), sf.prune("w", 0.5), sf.average(0.99))
    >>> params, state = sf.oneshot(tx, {"w": torch.randn(4, 4)})
    >>> sf.sparsity(sf.finalize(tx, sf.averaged(params, state), state))
    0.5
    """
    if link not in state:
        raise ValueError(f"the state has no {link!r}. End the chain with sf.average().")
    means, leaves = state[link]["weights"], trees.tensors(params)
    if problem := describe_mismatch(means, _floating(leaves)):
        raise ValueError(
            f"the average is of other parameters: it {problem}. "
            "Pass the tree that was given to tx.init, with the same names."
        )
    # Until the first update the stored values date from `init`, and may be out of date.
    started = state[link]["count"] > 0
    means = {name: mean.to(leaves[name]) for name, mean in means.items()}
    chosen = where_tree(started, means, {name: leaves[name] for name in means})
    return trees.map_tensors(torch.clone, trees.replace(params, chosen))


def _floating(params: Leaves) -> Leaves:
    return {name: leaf for name, leaf in params.items() if trees.is_trainable(leaf)}
