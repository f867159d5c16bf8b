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
    """Wraps a torchopt transform as a link, for an optimizer that sparsefn lacks.

    torchopt branches on the values of tensors, so this link raises under `vmap`, `grad` and
    `torch.compile`, and `sf.make_step` runs it eagerly. It works in the dtype of the parameters,
    with no float32 master copy.

    Args:
        transform: anything with torchopt's `init(params)` and `update(updates, state, params=...,
            inplace=False)`, such as `torchopt.rmsprop(1e-3)`.
        name: the link's key in the state.
        stage: its place in a chain. Pass `"gradient"` for a transform that is not an optimizer.

    Returns:
        A link.

    >>> import torchopt
    >>> tx, params = sf.from_torchopt(torchopt.sgd(0.5)), {"w": torch.ones(1)}
    >>> tx.update(params, tx.init(params), params)[0]
    {'w': tensor([-0.5000])}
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
        trainable = {leaf: params[leaf] for leaf in updates}
        # Our state holds only torchopt's tensors. An init on the meta device rebuilds its containers.
        template = transform.init(
            {n: torch.empty_like(p, device="meta") for n, p in trainable.items()}
        )
        problem = describe_mismatch(state["leaves"], trainable) or describe_mismatch(
            state["state"], trees.tensors(template)
        )
        if problem:
            raise ValueError(
                f"state[{name!r}] is from another model, chain or trainable=: it {problem}. "
                "Make it with tx.init(params)."
            )
        inner_state = trees.replace(template, state["state"])
        stepped, inner_state = transform.update(
            dict(updates), inner_state, params=trainable, inplace=False
        )
        return dict(stepped), {**state, "state": trees.tensors(inner_state)}

    return Transform(init, update, name=name, stage=stage)
