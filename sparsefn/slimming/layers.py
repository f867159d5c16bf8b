"""Choosing the layers whose removal changes the model's output least."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from sparsefn.base.progress import progress
from sparsefn.base.validation import format_names
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner
from sparsefn.oneshot.calibration import Calibration
from sparsefn.pruning.depth import remove_layers
from sparsefn.slimming.blueprints import blueprint, is_described, twin
from sparsefn.slimming.divergence import SAME, divergence
from sparsefn.slimming.probes import probes
from sparsefn.slimming.removal import count_of
from sparsefn.slimming.stacks import Skipper, tried

Run = tuple[str, ...]
"""Neighbouring layers that go together."""
Accepts = Callable[[nn.Module], bool]

_HEATS = (256, 256, 512, 1024)  # tokens. After each, the worse half of the candidates drops out.
_FINALISTS, _SHORTLIST = 3, 8
_LATER_HEATS = 3  # once the first race has made a shortlist
_CLEAR_LEAD = 2.0


def without_layers(
    data: Calibration, amount: float, accepts: Accepts | None = None
) -> tuple[nn.Module, list[str]]:
    """The model without so many of its layers, and the paths of those.

    They go one at a time. Each time the output is measured without each candidate and all that have
    gone, on more and more data for fewer and fewer candidates. Where the config, or `accepts`, needs
    the kinds of layers in a pattern, a candidate is the shortest run that keeps it.
    """
    heats = probes(data, _HEATS)
    skipper = Skipper(replace(data.runner(), rough=True), heats[0][0])
    count = _checked_count(data.model, skipper, amount)
    fits = _fitting(data.model, skipper, accepts)
    gone: list[str] = []
    costs: dict[Run, float] = {}
    for done in progress(range(count), "Choosing layers"):
        if len(gone) > done:
            continue
        runs = _candidates(skipper, gone, count - len(gone), fits)
        if not runs:
            raise ValueError(
                f"only {len(gone)} layers of {type(data.model).__name__} can go, as its config cannot "
                "describe the layers that would be left after one more. Remove another number."
            )
        known = sorted(filter(costs.__contains__, runs), key=costs.__getitem__)
        runs = [*known[:_SHORTLIST], *(run for run in runs if run not in costs)]
        best, measured = _race(skipper, gone, runs, heats[:_LATER_HEATS] if gone else heats)
        costs |= measured
        gone += best
    gone = [path for path in skipper.layers if path in gone]
    smaller = _without(data.model, gone)
    _require_as_skipped(smaller, skipper, gone, heats[0][0])
    return smaller, gone


def _checked_count(model: nn.Module, skipper: Skipper, amount: float) -> int:
    if not skipper.stacks:
        raise ValueError(
            f"{type(model).__name__} has no layers that could go. They must be blocks in a ModuleList "
            "or a Sequential, each of which runs once and keeps the shape of its input."
        )
    count = count_of(amount, len(skipper.layers), "layers")
    most = sum(min(len(own), _length(model, stack) - 1) for stack, own in skipper.stacks.items())
    if count > most:
        raise ValueError(
            f"{count} layers cannot go, as at most {most} of {format_names(skipper.stacks)} can. "
            "The number says how many to remove, and not how many stay."
        )
    return count


def _length(model: nn.Module, stack: str) -> int:
    return len(list(model.get_submodule(stack).children()))


def _without(model: nn.Module, paths: Sequence[str]) -> nn.Module:
    smaller = twin(model)
    remove_layers(smaller, paths)
    return smaller


def _fitting(model: nn.Module, skipper: Skipper, accepts: Accepts | None) -> Callable[[Run], bool]:
    """Tells whether some layers can go. The answer depends only on the kinds of those that stay."""
    stacks = list(skipper.stacks)
    has_config = is_described(model, stacks)
    numbers: dict[object, int] = {}
    kinds = {
        path: numbers.setdefault((stack, blueprint(model.get_submodule(path))), len(numbers))
        for stack, paths in skipper.stacks.items()
        for path in paths
    }
    answers: dict[tuple[int, ...], bool] = {}

    def fits(gone: Run) -> bool:
        left = tuple(kind for path, kind in kinds.items() if path not in gone)
        if left not in answers:
            smaller = _without(model, [path for path in kinds if path in gone])
            answers[left] = (
                all(_length(smaller, stack) for stack in stacks)
                and (not has_config or is_described(smaller, stacks))
                and (accepts is None or accepts(smaller))
            )
        return answers[left]

    return fits


def _candidates(
    skipper: Skipper, gone: list[str], most: int, fits: Callable[[Run], bool]
) -> list[Run]:
    found: list[Run] = []
    for paths in skipper.stacks.values():
        left = [path for path in paths if path not in gone]
        for start in range(len(left)):
            ends = range(start + 1, min(len(left), start + most) + 1)
            runs = (tuple(left[start:end]) for end in ends)
            found += itertools.islice((run for run in runs if fits((*gone, *run))), 1)
    return found


def _race(
    skipper: Skipper, gone: list[str], runs: list[Run], heats: list[list[Call]]
) -> tuple[Run, dict[Run, float]]:
    """The run that adds least divergence for each layer, and what each one added in the first heat."""
    totals, first = dict.fromkeys(runs, 0.0), dict[Run, float]()
    for number, calls in enumerate(heats):
        for call in calls if len(totals) > 1 else ():
            for run, cost in _added_divergences(skipper, gone, list(totals), call).items():
                totals[run] += cost / len(run)
        first = first or dict(totals)
        ranked = sorted(totals, key=totals.__getitem__)[: max(_FINALISTS, len(totals) // 2)]
        least = totals[ranked[0]]
        bound = _CLEAR_LEAD * least if number and least > 0 else math.inf
        totals = {run: totals[run] for run in ranked if totals[run] <= bound}
    return next(iter(totals)), first


def _added_divergences(
    skipper: Skipper, gone: list[str], runs: list[Run], call: Call
) -> dict[Run, float]:
    out, outputs = skipper.outputs(call, gone)
    wanted = skipper.run(call, ()) if gone else out
    order, now = list(outputs), divergence(out, wanted)

    def without(run: Run) -> float:
        earlier = order[: order.index(run[0])] if skipper.can_repeat else []
        known = {path: outputs[path] for path in earlier}
        return divergence(skipper.run(call, [*gone, *run], known), wanted) - now

    return {run: tried(functools.partial(without, run)) for run in runs}


def _require_as_skipped(smaller: nn.Module, skipper: Skipper, gone: list[str], call: Call) -> None:
    runner = replace(Runner.of(smaller), rough=skipper.runner.rough)
    difference = tried(lambda: divergence(runner.run(call), skipper.run(call, gone)))
    if not difference < SAME:
        raise ValueError(
            f"{type(smaller).__name__} does not run without {format_names(gone)} as it does when "
            "they are skipped, so something outside its layers depends on their number or their "
            "places. Remove channels instead."
        )
