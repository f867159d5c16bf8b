"""Scores: how important each weight is. The lowest are pruned first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.dtypes import compute_dtype, upcast
from sparsefn.base.schedules import Number
from sparsefn.base.validation import require_count, require_within
from sparsefn.core.link import named_extras
from sparsefn.pruning import curvature

__all__ = [
    "Score",
    "fisher",
    "gradient",
    "gradient_sensitivity",
    "magnitude",
    "mfac",
    "movement",
    "obs",
    "random",
    "snip",
    "snip_momentum",
]


def _zeros(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight, dtype=compute_dtype(weight))


@dataclass(frozen=True)
class Score:
    """Pure functions of one leaf. Each is given the extras that it names.

    Attributes:
        value: `(weight) -> scores`, shaped like the weight. Extras: `grad`, raw and dense; `state`;
            `noise`, uniform between 0 and 1.
        update: `(state, weight, grad) -> state`, run at every step. Extra: `pool`, which replaces
            each entry of a tensor by the mean of its unit.
        init: `(weight) -> state`, a tensor or a dict of them. By default, zeros like the weight.
        correct: `(weight, mask, state) -> change` that makes up, in the survivors, for the rest.
        absolute: rank by the absolute value, which must be zero just where the weight is. The sign
            is then dropped piece by piece, with no copy of the leaf.
        name: the key of its state, so that one score never reads another's.

    >>> travel = sf.scores.Score(lambda weight, state: state, lambda state, w, g: state + g.abs())
    """

    value: Callable[..., Tensor]
    update: Callable[..., Any] | None = None
    init: Callable[[Tensor], Any] = _zeros
    correct: Callable[[Tensor, Tensor, Any], Tensor] | None = None
    absolute: bool = False
    name: str = "score"
    asks_for: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        extras = named_extras(self.value, ("grad", "state", "noise"))
        if self.update is not None:
            extras += named_extras(self.update, ("pool",))
        elif "state" in extras:
            raise ValueError(
                "a score that reads a state needs update=(state, weight, grad) -> state"
            )
        object.__setattr__(self, "asks_for", extras)

    @property
    def needs_gradients(self) -> bool:
        return self.update is not None or "grad" in self.asks_for


def magnitude() -> Score:
    """`|w|` (Han et al., 2015)."""
    return Score(lambda weight: weight, absolute=True, name="magnitude")


def random() -> Score:
    """New uniform noise at each refresh, from the seed given to `tx.init`."""
    return Score(lambda weight, noise: noise)


def gradient() -> Score:
    """`|g|` on the batch of the refresh. RigL regrows by it."""
    return Score(lambda weight, grad: grad.abs())


def snip() -> Score:
    """`|w * g|` on the batch of the refresh (Lee et al., 2019)."""
    return Score(lambda weight, grad: (weight * grad).abs())


def snip_momentum(decay: Number = 0.9) -> Score:
    """`S = decay * S + |w * g|`."""
    require_within("decay", decay, 0, 1)
    return Score(
        _stored,
        lambda state, weight, grad: decay * state + (weight * grad).abs(),
        name="snip_momentum",
    )


def movement() -> Score:
    """The running sum of `-w * g`: how far a weight has moved away from zero (Sanh et al., 2020)."""
    return Score(_stored, lambda state, weight, grad: state - weight * grad, name="movement")


def gradient_sensitivity() -> Score:
    """The running sum of `|mean of w * g over the unit|` (Michel et al., 2019).

    That is the loss's slope in a gate on the whole unit, such as an attention head.
    """
    return Score(
        _stored,
        lambda state, weight, grad, pool: state + pool(weight * grad).abs(),
        name="gradient_sensitivity",
    )


def fisher(decay: Number = 0.99) -> Score:
    """`w^2 * F / 2`, where `F` is a running mean of `g^2` (LeCun et al., 1990)."""
    require_within("decay", decay, 0, 1)
    return Score(
        lambda weight, state: upcast(weight).square() * state / 2,
        lambda state, weight, grad: state.lerp(grad * grad, 1 - decay),
        name="fisher",
    )


def obs(block: int = 16, *, decay: Number = 0.99, damping: Number = 0.1) -> Score:
    """Optimal Brain Surgeon on a block-diagonal Fisher matrix (Kurtic et al., 2022).

    The score is `w^2 / (2 * inverse(F)_ii)`, and survivors are corrected for what is removed.
    `F` is a running mean of `g g^T` over each `block` consecutive weights, plus `damping` times the
    leaf's mean `g^2` on the diagonal. It costs `block` floats for each weight.
    """
    require_count("block", block, least=1)
    require_within("decay", decay, 0, 1)
    require_within("damping", damping, 1e-5)
    return Score(
        lambda weight, state: curvature.block_saliency(weight, state, damping),
        lambda state, weight, grad: state.lerp(curvature.block_outer(grad, block), 1 - decay),
        lambda weight: curvature.block_outer(_zeros(weight), block),
        lambda weight, mask, state: curvature.block_correction(weight, mask, state, damping),
        name=f"obs_{block}",
    )


def mfac(gradients: int = 32, *, damping: Number = 0.1) -> Score:
    """As `obs`, with each leaf's whole Fisher matrix held as its last `gradients` gradients.

    M-FAC (Frantar et al., 2021). It costs `gradients` floats for each weight.
    """
    require_count("gradients", gradients, least=1)
    require_within("damping", damping, 1e-5)
    return Score(
        lambda weight, state: curvature.window_saliency(weight, state, damping),
        lambda state, weight, grad: torch.cat([state[1:], grad.reshape(1, -1)]),
        lambda weight: _zeros(weight).reshape(1, -1).repeat(gradients, 1),
        lambda weight, mask, state: curvature.window_correction(weight, mask, state, damping),
        name=f"mfac_{gradients}",
    )


def _stored(weight: Tensor, state: Tensor) -> Tensor:
    return state
