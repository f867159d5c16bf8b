"""Measured seconds: of each layer under each option, and of a whole exported model."""

from __future__ import annotations

import contextlib
import functools
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.progress import progress
from sparsefn.base.trees import Tree
from sparsefn.core.finalize import finalize
from sparsefn.export.torch.module import module
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.run import oneshot
from sparsefn.tuning.options import Option, recipe_for


def seconds_of(model: nn.Module, small: Tree, call: Call) -> float:
    return seconds_of_call(module(model, small), call)


def seconds_of_call(forward: Callable[..., Any], call: Call) -> float:
    return _timed(functools.partial(forward, *call[0], **call[1]), 15)


def layer_seconds(
    model: nn.Module, layouts: Mapping[str, Layout], options: Sequence[Option], call: Call
) -> Tensor:
    """Returns seconds as `[layer, option]`. Equal layers are timed once, and unused ones cost 0."""
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in layouts}
    heads = {layer.weight: layer for layer in model.modules() if isinstance(layer, nn.Linear)}
    tables = embedding_names(model)
    # A lookup takes no time, but a head that is tied to it does.
    for name in tables & layers.keys():
        layers[name] = heads.get(model.get_parameter(name), nn.Identity())
    inputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers.values()}
    with contextlib.ExitStack() as hooks:
        for layer in inputs:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda m, args: inputs[m].extend(args[:1]))
            )
        Runner.of(model).run(call)
    known: dict[Any, Tensor] = {}
    rows = []
    for name, layer in progress(layers.items(), "Timing kernels"):
        given = inputs[layer]
        if not given or not name.endswith(".weight"):
            rows.append(torch.zeros(len(options), dtype=torch.float64))
            continue
        if (key := (repr(layer), given[0].shape, name in tables)) not in known:
            own = [o.with_float_input for o in options] if name in tables else options
            known[key] = torch.tensor(
                [_time_layer(layer, given[0], o) for o in own], dtype=torch.float64
            )
        rows.append(known[key] * len(given))
    return torch.stack(rows)


def _time_layer(layer: nn.Module, given: Tensor, option: Option) -> float:
    recipe = recipe_for({"weight": option}, set(), "nearest")
    tx = recipe.build(layer)
    result = oneshot(
        tx, model_state.params(layer), model=layer, batches=[given], solver=recipe.solver
    )
    return _timed(functools.partial(module(layer, finalize(tx, *result)), given), 7)


@torch.no_grad()
def _timed(run: Callable[[], Any], repeats: int) -> float:
    return statistics.median(timeit.repeat(run, number=1, repeat=repeats + 2)[2:])
