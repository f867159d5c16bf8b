"""torchopt's transforms as links."""

from __future__ import annotations

from typing import Any

import torch

from sparsefn.base import trees
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.link import Stage
from sparsefn.core.transform import Transform
from sparsefn.torch_compat.tracing import is_traced


def from_torchopt(
    transform: Any, *, name: str = "torchopt", stage: Stage = "optimizer"
) -> Transform:
    """A link that runs a torchopt transform, such as `torchopt.rmsprop(1e-3)`, out of place.

    torchopt branches on its tensors, so this link raises under `vmap`, `grad` and `torch.compile`,
    and `make_step` runs it eagerly. Pass `stage="gradient"` for one that is no optimizer.
    """

    def init(params: Leaves, trainable: Leaves) -> State:
        return {
            "leaves": {n: {} for n in trainable},
            "state": trees.tensors(transform.init(trainable)),
        }

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        if is_traced():
            raise ValueError(
                f"{name} cannot run under vmap, grad or torch.compile. Use sf.sgd or sf.adamw."
            )
        learning = {leaf: params[leaf] for leaf in updates}
        # Its own containers are not stored. They are made again, around tensors with no memory.
        outline = transform.init(
            {n: torch.empty_like(p, device="meta") for n, p in learning.items()}
        )
        problem = describe_mismatch(state["leaves"], learning) or describe_mismatch(
            state["state"], trees.tensors(outline)
        )
        if problem:
            raise ValueError(
                f"state[{name!r}] is from another model, chain or trainable=: it {problem}. "
                "Make it with tx.init(params)."
            )
        theirs = trees.replace(outline, state["state"])
        stepped, theirs = transform.update(dict(updates), theirs, params=learning, inplace=False)
        return dict(stepped), {**state, "state": trees.tensors(theirs)}

    return Transform(init, update, name=name, stage=stage)
