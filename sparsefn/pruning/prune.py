"""`prune`: its options, checked."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, get_args

from torch import Tensor

from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.validation import format_names, require_within, takes_arguments
from sparsefn.core.link import without_extras
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.pruning import budgets, hidden, patterns, ramps, scores
from sparsefn.pruning.allocation import allocation_for
from sparsefn.pruning.channels import coupled
from sparsefn.pruning.groups import Together
from sparsefn.pruning.masking import MaskRule
from sparsefn.pruning.pruner import Pruner
from sparsefn.pruning.scores import Score
from sparsefn.pruning.timeline import Sparsity, timeline

Sparsities: TypeAlias = "Number | Schedule | Mapping[Selector, Number | Schedule]"
_AnyPattern: TypeAlias = "patterns.Pattern | patterns.MaskFunction"

_MAGNITUDE, _UNSTRUCTURED = scores.magnitude(), patterns.unstructured()
_UNIFORM, _CUBIC = budgets.uniform(), ramps.cubic()


def prune(
    where: Selector,
    sparsity: Sparsities,
    *,
    start: int = 0,
    end: int | None = None,
    every: int | None = None,
    ramp: ramps.Ramp = _CUBIC,
    initial: Number | None = 0.0,
    phased: bool = False,
    release: int | None = None,
    score: Score = _MAGNITUDE,
    pattern: _AnyPattern | Mapping[Selector, _AnyPattern] = _UNSTRUCTURED,
    together: Together = (),
    budget: budgets.Budget = _UNIFORM,
    regrow: Score | None = None,
    turnover: Number = 0.3,
    behind: hidden.Behind = "zero",
    decay: Number | Schedule = 0.0,
    name: str = "prune",
) -> Transform:
    """Sets the least important weights to zero, and keeps them there.

    Masks are chosen at refreshes, from `start` to `end`. At each, `score` ranks the units that
    `pattern` defines, and each leaf loses the share that `budget` gives it. A sparsity `s` over `n`
    units prunes exactly `round(s * n)`. The link goes after the optimizer and before any quantizer.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`, or the groups of `sf.channels`.
        sparsity: the share to remove, or a mapping from selector to share. A share may be a
            schedule, which is read at each refresh with the number of updates done. Its value at
            `end` is final.
        start: the applied updates before pruning begins. With no `end` it all happens then.
        end: once this many updates are done, the final sparsity holds and the masks are fixed.
        every: updates between refreshes. By default a twentieth of the ramp, and at most 100.
        ramp: how the sparsity rises from `initial` to its final value, one of `sf.ramps`.
        initial: the sparsity at `start`. With None it is the final sparsity throughout.
        phased: before `end`, every second period between refreshes is dense.
        release: once this many updates are done, the mask lets every weight back.
        score: how important a weight is, one of `sf.scores`. By default its magnitude.
        pattern: which weights go together, one of `sf.patterns`, or a mapping from selector to
            pattern. A plain function `(scores, sparsity) -> mask` is a pattern too.
        together: leaves that share one mask: a list with a selector for each group, or a function
            from a leaf's name to its group's, or to None.
        budget: how much each leaf loses, one of `sf.budgets`. By default all lose the same share.
        regrow: a score by which pruned weights come back at each refresh, in exchange for others.
        turnover: with `regrow`, the share of the kept units that is exchanged. It falls to zero at
            `end` along a cosine.
        behind: what a pruned weight comes back as: "zero", its "initial" or its "last" value, or
            "trained", where it goes on taking updates and competes for a place at each refresh.
        decay: with `behind="trained"`, the share of itself that a pruned weight loses at each step.
        name: the link's key in the state.

    Returns:
        An `sf.Transform`.

    >>> params = {"w": torch.tensor([[-9.0, 1.0], [0.5, 4.0]])}
    >>> sf.oneshot(sf.prune("w", 0.5), params)[0]
    {'w': tensor([[-9.,  0.],
            [ 0.,  4.]])}
    """
    _require_sparsity(sparsity)
    for given in [score] if regrow is None else [score, regrow]:
        if not isinstance(given, Score):
            raise TypeError(
                "a score is the result of calling one of sf.scores, or sf.scores.Score(fn) for a "
                f"function of your own, not {given!r}"
            )
    if not isinstance(budget, budgets.Budget):
        raise TypeError(f"expected the result of calling one of sf.budgets, not {budget!r}")
    if not callable(ramp) or not inspect.signature(ramp).parameters:
        raise TypeError(f"ramp must be the result of calling one of sf.ramps, not {ramp!r}")
    _require_course(setting_values(sparsity), end, ramp, initial)
    require_within("turnover", turnover, 0, 1)
    require_within("decay", decay, 0, 1)
    if behind not in get_args(hidden.Behind):
        raise ValueError(
            f"behind must be one of {format_names(get_args(hidden.Behind))}, not {behind!r}"
        )
    if isinstance(together, str):
        raise TypeError(f"together is a list with a selector for each group: [{together!r}]")
    times = timeline(start, end, every, ramp, initial, phased, release)
    targets = _map_setting(lambda s: times.scheduled(s) if callable(s) else Sparsity(s), sparsity)
    checked = _map_setting(patterns.require_pattern, pattern)
    groups = coupled(where, checked, together)
    allocation = allocation_for(budget, where, groups, targets)
    pruner = Pruner(
        where,
        times,
        MaskRule(targets, checked, budget, together, groups, allocation),
        {"score": score} if regrow is None else {"score": score, "regrow": regrow},
        _fingerprint(targets, checked, budget),
        turnover,
        behind,
        decay,
    )
    levels = tuple(functools.partial(times.level_after, one) for one in setting_values(targets))
    return Transform(
        pruner.init,
        pruner.update if pruner.needs_gradients else without_extras(pruner.update, grads={}),
        name=name,
        stage="prune",
        traits=Traits(passes_updates=not pruner.moves_weights, sparsity_schedules=levels),
        check=pruner.check,
        claims=pruner.claims,
        masks=pruner.masks,
        oneshot=pruner.oneshot,
        problem=pruner.problem,
        finalize=pruner.finalize,
        metrics=pruner.metrics,
    )


def _require_sparsity(sparsity: Sparsities) -> None:
    for share in setting_values(sparsity):
        if isinstance(share, (list, tuple)) or (callable(share) and not takes_arguments(share, 1)):
            raise ValueError(
                f"sparsity is a number, a schedule (step) -> share such as sf.schedules.join(...), or "
                f"a mapping from selectors to these, not {share!r}. One of sf.ramps goes in ramp=."
            )
    require_within("sparsity", sparsity, 0, 1)


def _require_course(
    sparsities: list[Number | Schedule], end: int | None, ramp: ramps.Ramp, initial: Number | None
) -> None:
    """Raises if the options that lead to the final sparsity contradict each other."""
    ramped = [share for share in sparsities if not callable(share)]
    if len(ramped) < len(sparsities) and end is None:
        raise ValueError(
            "a sparsity that is a schedule needs end=, the number of updates after which it is final"
        )
    if not ramped and (ramp is not _CUBIC or isinstance(initial, Tensor) or initial):
        raise ValueError(
            "a schedule gives the sparsity at every step: leave ramp= and initial= out"
        )
    swept = any(isinstance(share, Tensor) for share in [initial, *ramped])
    if ramped and not swept and (initial or 0) > max(ramped):
        raise ValueError(f"initial={initial} must be at most the sparsity, {max(ramped)}")


def _map_setting(fn: Callable[[Any], Any], setting: object) -> Any:
    """`fn` of the one value, or of each value in a mapping from selectors."""
    if isinstance(setting, Mapping):
        return {where: fn(value) for where, value in setting.items()}
    return fn(setting)


def _fingerprint(targets: object, pattern: object, budget: budgets.Budget) -> tuple[Number, ...]:
    """The final sparsities and a checksum of the rest. If a state's differs, masks are chosen anew."""
    described = budget.name + repr(
        [(each.name, each.keep, each.multiple) for each in setting_values(pattern)]
    )
    finals = (target.final for target in setting_values(targets))
    return *finals, float(zlib.crc32(described.encode()) % 2**24)
