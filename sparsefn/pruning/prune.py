"""`prune`: its options, checked."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Mapping
from typing import get_args

from torch import Tensor

from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.validation import format_names, require_within
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.pruning import budgets, hidden, patterns, ramps, scores
from sparsefn.pruning.channels import coupled
from sparsefn.pruning.choice import Choice
from sparsefn.pruning.groups import Together
from sparsefn.pruning.pruner import Pruner
from sparsefn.pruning.scores import Score
from sparsefn.pruning.timeline import timeline

_MAGNITUDE, _UNSTRUCTURED = scores.magnitude(), patterns.unstructured()
_UNIFORM, _CUBIC = budgets.uniform(), ramps.cubic()


def prune(
    where: Selector,
    sparsity: Number | Mapping[Selector, Number],
    *,
    start: int = 0,
    end: int | None = None,
    every: int | None = None,
    ramp: ramps.Ramp = _CUBIC,
    initial: Number | None = 0.0,
    phased: bool = False,
    release: int | None = None,
    score: Score = _MAGNITUDE,
    pattern: patterns.Pattern | Mapping[Selector, patterns.Pattern] = _UNSTRUCTURED,
    together: Together = (),
    budget: budgets.Budget = _UNIFORM,
    regrow: Score | None = None,
    turnover: Number = 0.3,
    behind: hidden.Behind = "zero",
    decay: Number | Schedule = 0.0,
    name: str = "prune",
) -> Transform:
    """Set the least important weights to zero, and keep them there.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`, or the groups of `sf.channels`.
        sparsity: the share to remove, or a mapping from selector to share.
        start: the applied updates before pruning begins. With no `end` it all happens then.
        end: once this many updates are done, the target holds.
        every: updates between new masks. By default a twentieth of the ramp, and at most 100.
        initial: the sparsity at `start`. None is the target itself.
        phased: before `end`, every second period is dense.
        release: once this many updates are done, the mask lets every weight back.
        together: leaves that share one mask: a list with a selector for each group, or a function
            from a leaf's name to its group's, or to None.
        regrow: at each refresh, drop a further `turnover` of what stays and bring back as many by
            this score. The turnover falls to zero along a cosine at `end`.
        behind: what a pruned weight comes back as: "zero", its "initial" or its "last" value, or
            "trained": it goes on taking updates out of sight, shrinks by `decay` of itself at each,
            and competes for a place at each refresh.

    >>> params = {"w": torch.tensor([[-9.0, 1.0], [0.5, 4.0]])}
    >>> sf.oneshot(sf.prune("w", 0.5), params)[0]
    {'w': tensor([[-9.,  0.],
            [ 0.,  4.]])}
    """
    for share in setting_values(sparsity):
        if callable(share):
            raise TypeError("a sparsity is a number: shape its course with start, end and ramp")
        require_within("sparsity", share, 0, 1)
    _require_kind("scores", Score, score, *([] if regrow is None else [regrow]))
    _require_kind("patterns", patterns.Pattern, *setting_values(pattern))
    _require_kind("budgets", budgets.Budget, budget)
    if not callable(ramp) or not inspect.signature(ramp).parameters:
        raise TypeError(f"ramp must be the result of calling one of sf.ramps, not {ramp!r}")
    shares = setting_values(sparsity)
    if not any(isinstance(share, Tensor) for share in [initial, *shares]) and (initial or 0) > max(
        shares
    ):
        raise ValueError(f"initial={initial} must be at most the sparsity, {max(shares)}")
    require_within("turnover", turnover, 0, 1)
    require_within("decay", decay, 0, 1)
    if behind not in get_args(hidden.Behind):
        raise ValueError(
            f"behind must be one of {format_names(get_args(hidden.Behind))}, not {behind!r}"
        )
    if isinstance(together, str):
        raise TypeError(f"together is a list with a selector for each group: [{together!r}]")
    pruner = Pruner(
        where,
        timeline(start, end, every, ramp, initial, phased, release),
        Choice(sparsity, pattern, budget, together, coupled(where, pattern, together)),
        {"score": score} if regrow is None else {"score": score, "regrow": regrow},
        _goal(sparsity, pattern, budget),
        turnover,
        behind,
        decay,
    )
    levels = tuple(functools.partial(pruner.timeline.level_after, share) for share in shares)
    return Transform(
        pruner.init,
        pruner.update,
        name=name,
        stage="prune",
        traits=Traits(passes_updates=not pruner.moves_weights, sparsity_schedules=levels),
        check=pruner.check,
        claims=pruner.claims,
        masks=pruner.masks,
        oneshot=pruner.oneshot,
        finalize=pruner.finalize,
        metrics=pruner.metrics,
        spec=pruner,
    )


def _goal(sparsity: object, pattern: object, budget: budgets.Budget) -> tuple[Number, ...]:
    """The targets and a checksum of the rest. A state with another goal has its masks chosen anew."""
    described = budget.name + repr(
        [(each.name, each.keep, each.multiple) for each in setting_values(pattern)]
    )
    return *setting_values(sparsity), float(zlib.crc32(described.encode()) % 2**24)


def _require_kind(namespace: str, kind: type, *values: object) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"expected the result of calling one of sf.{namespace}, not {value!r}")
