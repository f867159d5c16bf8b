"""Refitting the layers that stay to what the original model computes, by least squares."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import nn

from sparsefn.base.trees import Leaves
from sparsefn.models.graph import Operation
from sparsefn.models.language_model import router_names
from sparsefn.models.state import copy_with
from sparsefn.models.weights import all_weights, embedding_names, product_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.original import Origin
from sparsefn.oneshot.solve_layers import solved_layers
from sparsefn.oneshot.structure import UNCHANGED, residual_partners, running_times
from sparsefn.slimming.divergence import mean_divergences
from sparsefn.slimming.probes import probes
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import refit

_TOKENS_TO_COMPARE = 1024


def origins_without(model: nn.Module, smaller: nn.Module, gone: Sequence[str]) -> dict[str, Origin]:
    """For each leaf of `smaller`, which is `model` without the layers that are `gone`, its old name."""
    inside = tuple(f"{path}." for path in gone)
    old, new = (one.named_parameters(remove_duplicate=False) for one in (model, smaller))
    kept = (name for name, _ in old if not name.startswith(inside))
    return {name: Origin(before) for (name, _), before in zip(new, kept, strict=True)}


def refitted(
    data: Calibration, whole: Calibration, gone: Sequence[str], changed: Collection[str]
) -> Calibration:
    """`data` with a model whose linear layers make up for what was cut from the one of `whole`.

    It is `data` itself unless that brings the output closer.

    Args:
        gone: the layers that were removed.
        changed: other modules that compute something else now.
    """
    assert data.original is not None
    origins = dict(data.original.origins)
    old_names = {origin.name: name for name, origin in origins.items()}
    leaves: Leaves = {name: leaf.detach() for name, leaf in data.model.named_parameters()}
    for before, after in _bridges(whole, gone).items():
        name = old_names[before]
        origins[name] = Origin(after)
        leaves |= {name: whole.dense(after)} if leaves[name].ndim == 1 else {}
    bridged = replace(data, original=replace(data.original, origins=origins))
    bridged = replace(bridged, dense=data.loader(dict(leaves)))
    goals = _goals(bridged, whole, (*gone, *changed))
    runner = data.runner(lambda name: leaves[name] if name in leaves else data.dense(name))
    # The outputs' Hessians only steer rounding and masks, of which there are none.
    solver = replace(refit(), weighs_outputs=0)
    for name, solution in solved_layers(solver, goals, bridged, runner, {}, partly=True):
        leaves[name] = solution.weight
    calls = probes(data, (_TOKENS_TO_COMPARE,))[0]
    error, plain_error = mean_divergences([runner, data.runner()], whole.runner(), calls)
    return bridged.for_model(copy_with(data.model, leaves)) if error < plain_error else data


def _goals(data: Calibration, whole: Calibration, cut: Sequence[str]) -> dict[str, Goal]:
    """The layers whose origins run after the first thing that was cut, but for experts and routers."""
    assert data.original is not None
    model, origins, times = data.model, data.original.origins, running_times(whole.operations)
    inside = tuple(f"{path}." for path in cut)
    first = min((own[0] for name, own in times.items() if name.startswith(inside)), default=0)
    names = product_names(model) - embedding_names(model) - router_names(model)
    runs = {name: times.get(origin.name, []) for name, origin in origins.items() if name in names}
    return {
        name: Goal(name, tuple(model.get_parameter(name).shape), layout)
        for name, layout in all_weights(model).items()
        if len(runs.get(name, [])) == 1 and runs[name][0] >= first and not layout.stack_axis
    }


def _bridges(whole: Calibration, gone: Sequence[str]) -> dict[str, str]:
    """The end of each layer before a gap, by leaf, with the end of the last layer in that gap.

    The last weight that writes to the residual stream is then fitted to give the stream as it was after
    the gap. A norm after that weight, as BERT's, is the one of the gap.
    """
    found: dict[str, str] = {}
    for stack, paths in itertools.groupby(gone, lambda path: path.rpartition(".")[0]):
        keys = [key for key, _ in whole.model.get_submodule(stack).named_children()]
        layers, own = [f"{stack}.{key}" if stack else key for key in keys], set(paths)
        runs = [list(run) for _, run in itertools.groupby(layers, own.__contains__)]
        for kept, gap in itertools.pairwise(runs):
            ends = (
                [_end_of(whole.operations, run[-1]) for run in (kept, gap)] if gap[0] in own else []
            )
            if ends and ends[0] == ends[1]:
                found |= {f"{kept[-1]}.{key}": f"{gap[-1]}.{key}" for key in ends[0]}
    return found


def _end_of(operations: list[Operation], layer: str) -> list[str]:
    """The last weight of `layer` if it completes the stream, and the leaves that run after that."""
    own = [one for one in operations if any(n.startswith(f"{layer}.") for n in one.leaves)]
    at = max((at for at, one in enumerate(own) if one.kind == "output"), default=None)
    if at is None or own[at].weight not in residual_partners([own[at]]):
        return []
    added = _next_step(own[at])
    if (following := added and _next_step(added)) and following.kind == "add":
        return []  # a parallel branch is still to join
    names = [own[at].weight, *(name for one in own[at + 1 :] for name in one.leaves)]
    return [name.removeprefix(f"{layer}.") for name in names]


def _next_step(operation: Operation) -> Operation | None:
    user = operation.only_user
    return _next_step(user) if user and user.name in UNCHANGED else user
