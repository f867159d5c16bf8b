"""The stage before solving: other weights for the same function, which are easier to compress."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.models.graph import Operation
from sparsefn.models.outputs import main_output
from sparsefn.models.parametrized import parametrized_weights
from sparsefn.models.runner import Runner
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.structure import UNCHANGED
from sparsefn.solving.problem import Goal, Statistics


class _Junction(NamedTuple):
    """Layers that alone read an activation, and the leaves that scale each feature of it."""

    readers: list[str]
    sources: list[str]


def rescale_inputs(
    factors_for: Callable[[list[Tensor], Statistics, list[Goal]], Tensor],
    params: Leaves,
    goals: Mapping[str, Goal],
    data: Calibration,
) -> tuple[Leaves, Calibration]:
    """Divides the inputs of layers by factors, and multiplies their weights by the same.

    Returns:
        The new parameters, and `data` with those as its dense model.
    """
    computed = parametrized_weights(data.model)  # their layers would undo the factors
    goals = {name: goal for name, goal in goals.items() if name not in computed}
    junctions = {j.readers[0]: j for j in _junctions(data.operations, params, goals)}
    if not junctions:
        raise ValueError(
            "no selected layers have an input that can be rescaled: one that only they read, from a "
            "norm's weight or a gated product. Leave smoothquant or awq out."
        )
    result = dict(params)
    firsts = {name: goals[name] for name in junctions}
    layers = layer_statistics(data, firsts, data.runner(), sizes=True)
    for first, _, statistics in progress(layers, "Rescaling inputs", len(junctions)):
        readers, sources = junctions[first.name]
        chosen = [replace(goals[name], pattern=None, held=None) for name in readers]
        weights = [goal.matrices(upcast(result[goal.name]).to(data.device)) for goal in chosen]
        factors = factors_for(weights, statistics, chosen).to(params[first.name].device)
        for goal in chosen:
            leaf = result[goal.name]
            result[goal.name] = downcast(goal.leaf(goal.matrices(leaf) * factors), leaf.dtype)
        for name in sources:
            leaf = result[name]
            by_row = leaf.ndim == 2 and not goals[name].layout.transposed
            result[name] = downcast(leaf / (factors[:, None] if by_row else factors), leaf.dtype)
    rescaled = replace(data, dense=data.loader(result))
    if changes_output(data, result, rescaled.runner()):
        raise ValueError(
            "rescaling inputs against their weights changes this model's output, so some leaf has "
            "a use that could not be followed. Leave smoothquant or awq out."
        )
    return result, rescaled


def changes_output(data: Calibration, params: Leaves, changed: Runner) -> bool:
    """Whether `changed` differs from the dense model by more than the dtypes of `params` explain."""
    before, after = (main_output(runner.run(data.calls[0])) for runner in (data.runner(), changed))
    if before is None or after is None:
        return False
    eps = max(torch.finfo(leaf.dtype).eps for leaf in params.values() if leaf.is_floating_point())
    return bool(upcast(after - before).norm() > max(0.01, eps**0.5) * upcast(before).norm())


def _junctions(
    operations: list[Operation], params: Leaves, goals: Mapping[str, Goal]
) -> Iterator[_Junction]:
    uses = Counter(leaf for operation in operations for leaf in _leaves(operation))
    for operation in operations:
        readers = _readers(operation, goals)
        sources = _sources(operation, goals) if readers else []
        features = operation.shapes[-1][-1:]
        if (
            sources
            and all(uses[name] == 1 and name in params for name in [*readers, *sources])
            and all(name in goals or params[name].shape == features for name in sources)
            and all(goals[n].layout.features(goals[n].shape)[1:] == features for n in readers)
        ):
            yield _Junction(readers, sources)


def _leaves(operation: Operation) -> list[str]:
    return [operand for operand in operation.operands if isinstance(operand, str)]


def _readers(operation: Operation, goals: Mapping[str, Goal]) -> list[str]:
    """The selected linear layers that read this result, or none if anything else does."""
    found = []
    for user in operation.users:
        if user is not None and user.kind == "output" and user.name in ("linear", "addmm"):
            more = [user.weight] if user.weight in goals else []
        else:
            more = _readers(user, goals) if user is not None and user.name in UNCHANGED else []
        if not more:
            return []
        found += more
    return found


def _sources(operation: Operation, goals: Mapping[str, Goal]) -> list[str]:
    """The leaves that scale each feature of this result: a norm's, a gain, or a linear layer's."""
    leaves = _leaves(operation)
    if operation.name in ("layer_norm", "rms_norm"):  # unless its gain is worked out, as 1 + weight
        return leaves if len(leaves) == len(operation.operands) - 1 else []
    if operation.name not in ("mul", "__mul__", "__rmul__"):
        return []
    for side in () if leaves else operation.operands:  # a gated MLP scales with its ungated layer
        if (
            isinstance(side, Operation)
            and side.name == "linear"
            and side.weight in goals
            and len(side.users) == 1
            and side.shapes[-1] == operation.shapes[-1]
        ):
            return _leaves(side)
    return leaves[:1]
