"""Named methods, each a choice of `prune`'s options. Further keywords go to `prune`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector
from sparsefn.core.transform import Transform
from sparsefn.pruning import scores
from sparsefn.pruning.prune import prune

Sparsity: TypeAlias = "Number | Mapping[Selector, Number]"


def rigl(
    where: Selector, sparsity: Sparsity, *, end: int, every: int = 100, **options: Any
) -> Transform:
    """Sparse from the first update: swap small weights for large gradients (Evci et al., 2020)."""
    options = {"initial": None, "regrow": scores.gradient(), "name": "rigl", **options}
    return prune(where, sparsity, end=end, every=every, **options)


def sparse_evolution(
    where: Selector, sparsity: Sparsity, *, end: int, every: int = 100, **options: Any
) -> Transform:
    """SET: as `rigl`, but weights regrow at random (Mocanu et al., 2018)."""
    options = {"regrow": scores.random(), "name": "sparse_evolution", **options}
    return rigl(where, sparsity, end=end, every=every, **options)


def acdc(
    where: Selector, sparsity: Sparsity, *, end: int, every: int, start: int = 0, **options: Any
) -> Transform:
    """Dense and sparse by turns, starting dense and ending sparse (Peste et al., 2021)."""
    options = {"start": min(start + every, end), "name": "acdc", **options}
    return prune(
        where, sparsity, end=end, every=every, **{"initial": None, "phased": True, **options}
    )


def straight_through(
    where: Selector,
    sparsity: Sparsity,
    *,
    end: int,
    every: int = 1,
    decay: Number | Schedule = 0.0,
    **options: Any,
) -> Transform:
    """Train dense weights behind a top-k mask that is chosen anew until `end`.

    With `decay` this is SR-STE (Zhou et al., 2021), whose `lambda` times the learning rate it is.
    """
    options = {"initial": None, "behind": "trained", "name": "straight_through", **options}
    return prune(where, sparsity, end=end, every=every, decay=decay, **options)
