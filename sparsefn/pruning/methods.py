"""Named methods, each a choice of `prune`'s options. Further keywords go to `prune`."""

from __future__ import annotations

from typing import Any

from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector
from sparsefn.core.transform import Transform
from sparsefn.pruning import scores
from sparsefn.pruning.prune import Sparsities, prune


def rigl(
    where: Selector, sparsity: Sparsities, *, end: int, every: int = 100, **options: Any
) -> Transform:
    """Trains sparse from the first update, and moves the mask by gradients (RigL; Evci et al., 2020).

    Each refresh drops the smallest kept weights, and regrows as many where `|g|` is largest.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, in any form that `sf.prune` takes.
        end: once this many updates are done, the masks are fixed.
        every: updates between new masks.
        **options: further keywords of `sf.prune`.

    Returns:
        An `sf.Transform`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.rigl("*", 0.9, end=750))
    """
    options = {"initial": None, "regrow": scores.gradient(), "name": "rigl", **options}
    return prune(where, sparsity, end=end, every=every, **options)


def sparse_evolution(
    where: Selector, sparsity: Sparsities, *, end: int, every: int = 100, **options: Any
) -> Transform:
    """Trains sparse from the first update, and moves the mask at random (SET; Mocanu et al., 2018).

    Each refresh drops the smallest kept weights, and regrows as many at random.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, in any form that `sf.prune` takes.
        end: once this many updates are done, the masks are fixed.
        every: updates between new masks.
        **options: further keywords of `sf.prune`.

    Returns:
        An `sf.Transform`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.sparse_evolution("*", 0.9, end=750))
    """
    options = {"regrow": scores.random(), "name": "sparse_evolution", **options}
    return rigl(where, sparsity, end=end, every=every, **options)


def acdc(
    where: Selector, sparsity: Sparsities, *, end: int, every: int, start: int = 0, **options: Any
) -> Transform:
    """Trains dense and sparse by turns, starting dense and ending sparse (Peste et al., 2021).

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, in any form that `sf.prune` takes.
        end: once this many updates are done, the masks are fixed.
        every: the updates in each dense or sparse phase.
        start: the applied updates before the first dense phase begins.
        **options: further keywords of `sf.prune`.

    Returns:
        An `sf.Transform`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.acdc("*", 0.9, end=900, every=100))
    """
    options = {"initial": None, "phased": True, "name": "acdc", **options}
    return prune(where, sparsity, start=min(start + every, end), end=end, every=every, **options)


def straight_through(
    where: Selector,
    sparsity: Sparsities,
    *,
    end: int,
    every: int = 1,
    decay: Number | Schedule = 0.0,
    **options: Any,
) -> Transform:
    """Trains dense weights behind a top-k mask, by the straight-through estimator.

    With `decay` this is SR-STE (Zhou et al., 2021).

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share to remove, in any form that `sf.prune` takes.
        end: once this many updates are done, the masks are fixed.
        every: updates between new masks.
        decay: the share of itself that a pruned weight loses at each step. It is SR-STE's `lambda`
            times the learning rate.
        **options: further keywords of `sf.prune`.

    Returns:
        An `sf.Transform`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.straight_through("*", 0.9, end=900, decay=2e-5))
    """
    options = {"initial": None, "behind": "trained", "name": "straight_through", **options}
    return prune(where, sparsity, end=end, every=every, decay=decay, **options)
