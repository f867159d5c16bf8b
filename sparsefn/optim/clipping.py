"""Clipping and normalising gradients, real or complex."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import WITHIN_BLOCK, Layout
from sparsefn.base.norms import global_norm
from sparsefn.base.schedules import Number, Schedule, materialize, value_at
from sparsefn.base.selectors import Weights
from sparsefn.base.sharding import gather_full, shard_like
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.link import start_count
from sparsefn.core.transform import Transform

_OUTPUT = (1, None, None)


def clip_by_global_norm(max_norm: Number | Schedule) -> Transform:
    """Scale all gradients by one factor, so that their global norm is at most `max_norm`."""
    require_within("max_norm", max_norm, 0)

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        (factor,) = materialize(_shrinking(global_norm(updates), value_at(max_norm, state["step"])))
        clipped = {name: (grad * factor).to(grad.dtype) for name, grad in updates.items()}
        return clipped, {"step": state["step"] + 1}

    return Transform(start_count, update, name="clip_by_global_norm", stage="gradient")


def clip_by_unit_norm(
    ratio: Number | Schedule, *, eps: Number = 1e-3, layouts: Weights | None = None
) -> Transform:
    """Hold each output's gradient to `ratio` times the norm of its weights (Brock et al., 2021).

    A norm counts as at least `eps`, and a vector is one unit. `layouts=sf.weights(model)` finds the
    outputs of transposed layers.
    """
    require_within("ratio", ratio, 0)

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        clipped = {}
        for name, grad in updates.items():
            units, weights = (_by_output(leaf, name, layouts) for leaf in (grad, params[name]))
            limit = value_at(ratio, state["step"]) * _norms(weights).clamp(min=eps)
            clipped[name] = _as_leaf(units * _shrinking(_norms(units), limit), grad)
        return clipped, {"step": state["step"] + 1}

    return Transform(start_count, update, name="clip_by_unit_norm", stage="gradient")


def normalize_gradients(
    *, by_channel: bool = False, eps: Number = 1e-8, layouts: Weights | None = None
) -> Transform:
    """Divide each gradient by its standard deviation plus `eps`: over the leaf, or for each output.

    Two values or fewer say too little about their spread, and are left as they are.
    """

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        normalized = dict(updates)
        for name, grad in updates.items():
            units = _by_output(grad if by_channel else gather_full(grad).flatten(), name, layouts)
            if units.shape[2] * units.shape[4] * units.shape[6] > 2:
                spread = units.std(WITHIN_BLOCK, keepdim=True) + eps
                normalized[name] = _as_leaf(units / spread, grad)
        return normalized, state

    return Transform(lambda params: {}, update, name="normalize_gradients", stage="gradient")


def _as_leaf(units: Tensor, grad: Tensor) -> Tensor:
    return shard_like(units.reshape(grad.shape).to(grad.dtype), grad)


def _by_output(leaf: Tensor, name: str, layouts: Weights | None) -> Tensor:
    leaf = gather_full(leaf)
    if leaf.ndim < 2:
        return Layout().tile(upcast(leaf).reshape(1, -1), _OUTPUT)
    layout = Layout() if layouts is None else layouts.layout_of(name)
    return layout.tile(upcast(leaf), _OUTPUT)


def _norms(units: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(units, dim=WITHIN_BLOCK, keepdim=True)
    return norms


def _shrinking(norm: Tensor, limit: Number) -> Tensor:
    return (limit / norm.clamp(min=1e-18)).clamp(max=1).to(norm.dtype)
