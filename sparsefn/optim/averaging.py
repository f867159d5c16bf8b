"""A running average of the weights that is as sparse as they are."""

from __future__ import annotations

import torch

from sparsefn.base import trees
from sparsefn.base.dtypes import to_device, upcast
from sparsefn.base.masks import fast_where
from sparsefn.base.schedules import Number, Schedule, as_float64, materialize, value_at
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import describe_mismatch, require_within
from sparsefn.core.link import counter
from sparsefn.core.phases import add_updates
from sparsefn.core.transform import Transform


def average(decay: Number | Schedule = 0.999) -> Transform:
    """Keep `a = decay * a + (1 - decay) * w`, from the first update. It goes last in a chain."""
    require_within("decay", decay, 0, 1)

    def init(params: Leaves, step: int) -> State:
        means = {name: upcast(leaf) for name, leaf in params.items() if trees.is_trainable(leaf)}
        return {"step": counter(step), "count": counter(0), "weights": means}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(
            state["weights"], {n: p for n, p in params.items() if trees.is_trainable(p)}
        )

    def update(
        updates: Leaves, state: State, params: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        pull = torch.where(state["count"] == 0, 1.0, 1 - as_float64(value_at(decay, state["step"])))
        (pull,) = materialize(pull)
        weights, means = {**params, **add_updates(params, updates)}, {}
        for name, mean in state["weights"].items():
            mean = mean.lerp(weights[name].to(mean.dtype), to_device(pull, mean.device, mean.dtype))
            means[name] = (
                fast_where(masks[name], mean, mean.new_zeros(())) if name in masks else mean
            )
        return updates, {"step": state["step"] + 1, "count": state["count"] + 1, "weights": means}

    return Transform(init, update, name="average", stage="average", check=check)


def averaged(params: Tree, state: State, link: str = "average") -> Tree:
    """`params` with the averaged weights in their place, to evaluate or to finalize."""
    if link not in state:
        raise ValueError(f"the state has no {link!r}. End the chain with sf.average().")
    means = state[link]["weights"]
    return trees.map_named(
        lambda name, leaf: (
            means.get(name, leaf).to(leaf, copy=True) if torch.is_tensor(leaf) else leaf
        ),
        params,
    )
