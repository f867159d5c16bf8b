"""The float model to compare a compressed one with, folded, rotated and rescaled as that one is.

Folding a BatchNorm, rotating and rescaling change weights and activations without changing the function.
They are recognised in the compressed weights and applied to the float ones, which keeps the float
model's function whatever factors are found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.analysis.arguments import runner_for
from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import child_name
from sparsefn.core.finalize import finalize
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call
from sparsefn.models.graph import Operation
from sparsefn.models.layer_call import factor_positions
from sparsefn.models.runner import Runner
from sparsefn.models.weights import all_weights, product_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.reparametrize import NotReparametrizable, reparametrized, rotate_channels
from sparsefn.oneshot.run import oneshot
from sparsefn.oneshot.structure import UNCHANGED, Gain, gain_of
from sparsefn.quantization.folding import fold_batch_norm
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Rescaling, nearest

_ERROR_LEFT = 0.9  # factors count as a rescaling if they leave at most this share of the error
_UNRELATED = 0.3  # a rotated weight has a smaller cosine with the one that it came from


def rescaled_like(compressed: Runner, names: Sequence[str], call: Call) -> Runner:
    """Returns the float model, with the rescalings that the layers `names` have in `compressed`."""
    model = compressed.model
    exact = runner_for(model)
    if _has_folded_norm(compressed):
        tx = fold_batch_norm(model, call[1] or call[0])
        folded = oneshot(tx, model_state.params(model))
        exact = runner_for(model, finalize(tx, *folded, buffers=model_state.buffers(model)))
    layouts, products = all_weights(model), product_names(model)
    goals = {
        name: Goal(name, tuple(exact.load(name).shape), layouts[name])
        for name in names
        if name in products and exact.load(name).ndim == 2
    }

    def matrix(runner: Runner, name: str) -> Tensor:
        return goals[name].matrices(upcast(runner.load(name)).to(exact.device))[0]

    def likeness(runner: Runner) -> Tensor:
        pairs = ((matrix(runner, n).flatten(), matrix(compressed, n).flatten()) for n in goals)
        return torch.stack([torch.cosine_similarity(*pair, dim=0) for pair in pairs])

    assert exact.device is not None
    data = Calibration(model, [call], exact.load, exact.device)
    params = {name: exact.load(name) for name, _ in model.named_parameters()}
    if goals and (unrelated := likeness(exact) < _UNRELATED).any():
        with contextlib.suppress(NotReparametrizable):
            rotated = rotate_channels(params, {}, data)
            if (likeness(replace(exact, load=rotated[1].dense))[unrelated] > _UNRELATED).all():
                params, data = rotated
                exact = replace(exact, load=data.dense)
    if all(_column_factors(matrix(exact, n), matrix(compressed, n)) is None for n in goals):
        return exact

    def factors_for(floats: list[Tensor], statistics: Any, readers: list[Goal]) -> Tensor:
        given = None
        if gain := _gain_before(readers[0].name, data):  # it is not rounded, so its ratio is exact
            old, new = (
                one.load(gain.name).to(floats[0]) + gain.offset for one in (exact, compressed)
            )
            given = old / new
        # One reader is enough to show them. Another may have had its rows rescaled too.
        for before, goal in zip(floats, readers, strict=True):
            factors = _column_factors(before[0], matrix(compressed, goal.name), given)
            if factors is not None:
                return factors
        return torch.ones_like(floats[0][0, 0])

    with contextlib.suppress(ValueError):  # no solver could have rescaled this model either
        stage = Rescaling("as compressed", factors_for, nearest())
        exact = replace(exact, load=reparametrized(stage, params, goals, data)[1].dense)
    return exact


def _has_folded_norm(compressed: Runner) -> bool:
    """Whether some BatchNorm only adds its bias, as `fold_batch_norm` leaves it."""
    norm: Any
    for path, norm in compressed.model.named_modules():
        if getattr(norm, "running_var", None) is not None and hasattr(norm, "eps"):
            variance = compressed.load(child_name(path, "running_var")).to(norm.running_var)
            if (variance == 1 - norm.eps).all() and not variance.equal(norm.running_var):
                return True
    return False


def _gain_before(name: str, data: Calibration) -> Gain | None:
    """The vector by which a norm last multiplied the input of this layer, if there is one."""
    layer = next(operation for operation in data.operations if operation.weight == name)
    source = layer.operands[factor_positions(layer.name)[0]]
    while isinstance(source, Operation) and source.name in UNCHANGED:
        source = source.operands[0]
    return next(iter(gain_of(source)), None) if isinstance(source, Operation) else None


def _column_factors(before: Tensor, after: Tensor, factors: Tensor | None = None) -> Tensor | None:
    """Returns factors with which `after` is nearer `before * factors` than `before`, or None.

    Unless they are given, they are fitted by least squares on the weights that are not zero.
    """
    kept = before * (after != 0)
    if factors is None:
        factors = (kept * after).sum(0) / kept.square().sum(0)
    factors = factors.where(factors.isfinite() & (factors > 0), 1)
    explains = (after - kept * factors).norm() < _ERROR_LEFT * (after - kept).norm()
    return factors if explains else None
