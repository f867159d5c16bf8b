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
from sparsefn.core.link import named_extras, require_arguments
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
    "unit_fisher",
]

_VALUE_EXTRAS, _UPDATE_EXTRAS = ("name", "grad", "state", "noise"), ("name", "pool")


def _zeros(weight: Tensor) -> Tensor:
    """Returns a score's default first state: zeros, in at least float32.

    Args:
        weight: the leaf, whose shape they take.
    """
    return torch.zeros_like(weight, dtype=compute_dtype(weight))


@dataclass(frozen=True)
class Score:
    """How important each weight of a leaf is, as pure functions. The lowest scores are pruned first.

    A function is also given those of its extras that its signature names.

    Attributes:
        value: `(weight) -> scores`, shaped like the weight. Extras: `name`, the leaf's; `grad`, the
            raw and dense gradient; `state`; `noise`, uniform between 0 and 1.
        update: `(state, weight, grad) -> state`, run at every step. Extras: `name`; `pool`, which
            replaces each entry of a tensor by the mean of its unit.
        init: `(weight) -> state`, a tensor or a dict of them. By default, zeros like the weight.
        correct: `(weight, mask, state) -> change` to add to the kept weights, to make up for the rest.
        absolute: rank by the absolute value, which saves a copy of the leaf. The score must then be
            zero exactly where the weight is.
        name: the key of its state, so that one score never reads another's.

    >>> importance = {"w": torch.tensor([10.0, 1.0])}
    >>> weighted = sf.scores.Score(lambda weight, name: weight.abs() * importance[name])
    >>> sf.oneshot(sf.prune("w", 0.5, score=weighted), {"w": torch.tensor([[1.0, 2.0]])})[0]
    {'w': tensor([[1., 0.]])}
    """

    value: Callable[..., Tensor]
    update: Callable[..., Any] | None = None
    init: Callable[[Tensor], Any] = _zeros
    correct: Callable[[Tensor, Tensor, Any], Tensor] | None = None
    absolute: bool = False
    name: str = "score"
    value_extras: tuple[str, ...] = field(init=False, repr=False)
    update_extras: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_arguments("a score's value", self.value, 1, _VALUE_EXTRAS)
        if self.update:
            require_arguments("a score's update", self.update, 3, _UPDATE_EXTRAS)
        of_value = named_extras(self.value, _VALUE_EXTRAS)
        of_update = named_extras(self.update, _UPDATE_EXTRAS) if self.update else ()
        if self.update is None and "state" in of_value:
            raise ValueError(
                "a score that reads a state needs update=(state, weight, grad) -> state"
            )
        object.__setattr__(self, "value_extras", of_value)
        object.__setattr__(self, "update_extras", of_update)

    @property
    def is_magnitude(self) -> bool:
        """Whether it is the default score, which a solver may replace by its own."""
        return self.value is _itself

    @property
    def needs_gradients(self) -> bool:
        """Whether it reads gradients, which only training has."""
        return self.update is not None or "grad" in self.value_extras


def magnitude() -> Score:
    """Ranks weights by their size, `|w|` (Han et al., 2015). This is the default.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, score=sf.scores.magnitude())
    """
    return Score(_itself, absolute=True, name="magnitude")


def random() -> Score:
    """Ranks weights by uniform noise, drawn anew at each refresh from the seed of `tx.init`.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, score=sf.scores.random())
    """
    return Score(lambda weight, noise: noise)


def gradient() -> Score:
    """Ranks weights by `|g|` on the batch of the refresh. RigL regrows weights by it.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.gradient())
    """
    return Score(lambda weight, grad: grad.abs())


def snip() -> Score:
    """Ranks weights by `|w * g|` on the batch of the refresh (SNIP; Lee et al., 2019).

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.snip())
    """
    return Score(lambda weight, grad: (weight * grad).abs())


def snip_momentum(decay: Number = 0.9) -> Score:
    """Ranks weights by a decaying sum of SNIP's score: `S = decay * S + |w * g|` at each step.

    Args:
        decay: the share of the sum that is kept at each step.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.snip_momentum())
    """
    require_within("decay", decay, 0, 1)
    return Score(
        _stored,
        lambda state, weight, grad: decay * state + (weight * grad).abs(),
        name="snip_momentum",
    )


def movement() -> Score:
    """Ranks weights by how far they have moved away from zero (Sanh et al., 2020).

    The score is the sum of `-w * g` over all steps.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.movement())
    """
    return Score(_stored, lambda state, weight, grad: state - weight * grad, name="movement")


def gradient_sensitivity(decay: Number = 1.0) -> Score:
    """Ranks units by the loss's slope in a gate on the whole unit (Michel et al., 2019).

    The score is the sum over all steps of `|mean of w * g over the unit|`. It suits attention heads.

    Args:
        decay: the share of the sum that is kept at each step.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.gradient_sensitivity())
    """
    require_within("decay", decay, 0, 1)
    return Score(
        _stored,
        lambda state, weight, grad, pool: decay * state + pool(weight * grad).abs(),
        name="gradient_sensitivity",
    )


def unit_fisher() -> Score:
    """Ranks units by the Fisher information of a gate on the whole unit (Kwon et al., 2022).

    The score is the sum over all steps of `(mean of w * g over the unit)^2`.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.unit_fisher())
    """
    return Score(
        _stored,
        lambda state, weight, grad, pool: state + pool(weight * grad).square(),
        name="unit_fisher",
    )


def fisher(decay: Number = 0.99) -> Score:
    """Ranks weights by the loss that removing them would add (LeCun et al., 1990).

    The score is `w^2 * F / 2`, where the diagonal Fisher matrix `F` is a running mean of `g^2`.

    Args:
        decay: the share of the running mean that is kept at each step.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.fisher())
    """
    require_within("decay", decay, 0, 1)
    return Score(
        lambda weight, state: upcast(weight).square() * state / 2,
        lambda state, weight, grad: state.lerp(grad * grad, 1 - decay),
        name="fisher",
    )


def obs(block: int = 16, *, decay: Number = 0.99, damping: Number = 0.1) -> Score:
    """Optimal Brain Surgeon on a block-diagonal Fisher matrix (Kurtic et al., 2022).

    The score is `w^2 / (2 * inverse(F)_ii)`, where `F` is a running mean of `g g^T`. The kept weights
    are corrected for those that are removed.

    Args:
        block: the consecutive weights in one block of `F`. The state has so many floats per weight.
        decay: the share of the running mean that is kept at each step.
        damping: added to the diagonal of `F`, as a share of the leaf's mean `g^2`.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.obs(block=8))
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
    """Optimal Brain Surgeon on each leaf's whole Fisher matrix (M-FAC; Frantar et al., 2021).

    The score and the correction are those of `obs`. `F` is the mean of `g g^T` over the last steps.

    Args:
        gradients: the steps that are remembered. The state has so many floats per weight.
        damping: added to the diagonal of `F`, as a share of the leaf's mean `g^2`.

    Returns:
        A score for `sf.prune`.

    >>> tx = sf.prune("*", 0.5, start=100, score=sf.scores.mfac(gradients=8))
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


def _itself(weight: Tensor) -> Tensor:
    return weight


def _stored(weight: Tensor, state: Tensor) -> Tensor:
    return state
