"""Clipping gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core.formats import widened
from sparsefn.core.link import counter
from sparsefn.core.schedules import Number, Schedule, at, computed_once, require_within
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, Tree, tensors


def global_norm(tree: Tree) -> Tensor:
    """The L2 norm of all leaves as one vector, in at least single precision."""
    norms = [torch.linalg.vector_norm(widened(leaf)) for leaf in tensors(tree).values()]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def clip_by_global_norm(max_norm: Number | Schedule) -> Transform:
    """Scale all gradients by one factor, so that their global norm is at most `max_norm`."""
    require_within("max_norm", max_norm, 0)

    def init(params: Leaves, step: int) -> State:
        return {"step": counter(step)}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        norm = global_norm(updates)
        limit = at(max_norm, state["step"])
        factor = (limit / norm.clamp(min=torch.finfo(norm.dtype).tiny)).clamp(max=1).to(norm.dtype)
        (factor,) = computed_once(factor)
        clipped = {name: (grad * factor).to(grad.dtype) for name, grad in updates.items()}
        return clipped, {"step": state["step"] + 1}

    return Transform(init, update, name="clip_by_global_norm", stage="gradient")
