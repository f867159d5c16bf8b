"""Clipping and normalising gradients, real or complex."""

from __future__ import annotations

import math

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
from sparsefn.core.link import count_step, start_count
from sparsefn.core.transform import Transform

_ONE_OUTPUT = (1, None, None)


def clip_by_global_norm(max_norm: Number | Schedule) -> Transform:
    """Scales all gradients by one factor, so that their joint L2 norm is at most `max_norm`.

    Each gradient is multiplied by `min(1, max_norm / norm)`, as `clip_grad_norm_` does
    (Pascanu et al., 2013, arXiv:1211.5063).

    Args:
        max_norm: the largest norm, or a schedule of it.

    Returns:
        A link that goes before the optimizer.

    >>> tx, grads = sf.clip_by_global_norm(1.0), {"w": torch.tensor([3.0, 4.0])}
    >>> tx.update(grads, tx.init(grads), grads)[0]
    {'w': tensor([0.6000, 0.8000])}
    """
    require_within("max_norm", max_norm, 0)

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        (factor,) = materialize(
            _clip_factor(global_norm(updates), value_at(max_norm, state["step"]))
        )
        clipped = {name: (grad * factor).to(grad.dtype) for name, grad in updates.items()}
        return count_step(clipped, state, params)

    return Transform(start_count, update, name="clip_by_global_norm", stage="gradient")


def clip_by_unit_norm(
    ratio: Number | Schedule, *, eps: Number = 1e-3, layouts: Weights | None = None
) -> Transform:
    """Clips the gradient of each output unit relative to the norm of that unit's weights.

    This is adaptive gradient clipping (Brock et al., 2021, arXiv:2102.06171). A unit's gradient `g`
    is multiplied by `min(1, ratio * max(|w|, eps) / |g|)`. A vector, such as a bias, is one unit.

    Args:
        ratio: the largest ratio of a gradient's norm to its weights' norm, or a schedule of it.
        eps: the least norm that weights count as having, so that zero weights can still train.
        layouts: `sf.weights(model)`, which knows the output axis of transposed layers. By default
            outputs lie along the first axis.

    Returns:
        A link that goes before the optimizer.

    >>> tx, params = sf.clip_by_unit_norm(0.5), {"w": torch.tensor([[1.0], [4.0]])}
    >>> tx.update({"w": torch.ones(2, 1)}, tx.init(params), params)[0]["w"].tolist()
    [[0.5], [1.0]]
    """
    require_within("ratio", ratio, 0)
    require_within("eps", eps, 0)

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        clipped = {}
        for name, grad in updates.items():
            units, weights = (_tile_by_output(leaf, name, layouts) for leaf in (grad, params[name]))
            limit = value_at(ratio, state["step"]) * _unit_norms(weights).clamp(min=eps)
            clipped[name] = _untile_like(units * _clip_factor(_unit_norms(units), limit), grad)
        return count_step(clipped, state, params)

    return Transform(start_count, update, name="clip_by_unit_norm", stage="gradient")


def normalize_gradients(
    *, by_channel: bool = False, eps: Number = 1e-8, layouts: Weights | None = None
) -> Transform:
    """Divides each gradient by its standard deviation: `g / (std(g) + eps)`.

    A leaf or channel of one or two values has no useful deviation, and is left as it is.

    Args:
        by_channel: take the deviation of each output channel, and not of the whole leaf.
        eps: added to the deviation, to avoid a division by zero.
        layouts: `sf.weights(model)`, which knows the output axis of transposed layers. By default
            outputs lie along the first axis.

    Returns:
        A link that goes before the optimizer.

    >>> tx, grads = sf.normalize_gradients(), {"w": torch.tensor([2.0, 4.0, 6.0])}
    >>> tx.update(grads, tx.init(grads), grads)[0]
    {'w': tensor([1., 2., 3.])}
    """
    require_within("eps", eps, 0)

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        normalized = dict(updates)
        for name, grad in updates.items():
            units = _tile_by_output(
                grad if by_channel else gather_full(grad).flatten(), name, layouts
            )
            if math.prod([units.shape[axis] for axis in WITHIN_BLOCK]) > 2:
                std = units.std(WITHIN_BLOCK, keepdim=True) + eps
                normalized[name] = _untile_like(units / std, grad)
        return normalized, state

    return Transform(lambda params: {}, update, name="normalize_gradients", stage="gradient")


def _untile_like(units: Tensor, grad: Tensor) -> Tensor:
    """The inverse of `_tile_by_output`: `units` with the shape, dtype and sharding of `grad`."""
    return shard_like(units.reshape(grad.shape).to(grad.dtype), grad)


def _tile_by_output(leaf: Tensor, name: str, layouts: Weights | None) -> Tensor:
    """The whole leaf, tiled with one block for each output unit. A vector is a single block."""
    leaf = gather_full(leaf)
    if leaf.ndim < 2:
        return Layout().tile(upcast(leaf).reshape(1, -1), _ONE_OUTPUT)
    layout = Layout() if layouts is None else layouts.layout_of(name)
    return layout.tile(upcast(leaf), _ONE_OUTPUT)


def _unit_norms(units: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(units, dim=WITHIN_BLOCK, keepdim=True)
    return norms


def _clip_factor(norm: Tensor, limit: Number) -> Tensor:
    return (limit / norm.clamp(min=1e-18)).clamp(max=1).to(norm.dtype)
