"""Figures for each layer, from running a model on batches."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.core import trees
from sparsefn.core.compressed import Compressed, activation_hooks, dense
from sparsefn.core.dataflow import evaluating
from sparsefn.core.precision import widened
from sparsefn.core.progress import progress
from sparsefn.core.selectors import Selector, select_weights
from sparsefn.core.trees import Leaves, Tree
from sparsefn.oneshot.calibration import Calibration, with_buffers
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.streams import Side
from sparsefn.solving.problem import Goal


def layer_errors(model: nn.Module, small: Tree, batches: Iterable[Any]) -> dict[str, float]:
    """For each compressed layer in running order, `|output - dense output| / |dense output|`.

    `model` holds the dense weights. An error includes what earlier layers have passed on.
    """
    data = Calibration.of(model, batches, {})
    load, hooks = with_buffers(model, trees.tensors(dense(small))), activation_hooks(small)
    names = [name for name, leaf in trees.named(small).items() if isinstance(leaf, Compressed)]
    waiting: dict[str, list[Tensor]] = collections.defaultdict(list)
    sums: Leaves = {}

    def keep(name: str, out: Tensor) -> Tensor:
        waiting[name].append(out.clone())
        return out

    def compare(name: str, out: Tensor) -> Tensor:
        out = hooks[f"{name}:output"](out) if f"{name}:output" in hooks else out
        if waiting[name] and (wanted := widened(waiting[name].pop(0))).shape == out.shape:
            squares = torch.stack([(out - wanted).square().sum(), wanted.square().sum()])
            sums[name] = sums.get(name, 0) + squares.double()
        return out

    keeping, comparing = (
        {f"{n}:output": functools.partial(fn, n) for n in names} for fn in (keep, compare)
    )
    with evaluating(model):
        for call in progress(data.calls, "Comparing layers"):
            data.run(call, data.dense, keeping)
            data.run(call, load, {**hooks, **comparing})
            waiting.clear()
    return {
        name: float((error / size).sqrt()) if error else 0.0 for name, (error, size) in sums.items()
    }


def outliers(
    model: nn.Module, where: Selector, batches: Iterable[Any], *, multiple: float = 5.0
) -> dict[str, float]:
    """For `sf.budgets.owl`: the share of each layer's block whose Wanda score stands out.

    A score stands out at `multiple` times the block's mean. A block is the layers whose names agree
    up to their first number.
    """
    data, params = Calibration.of(model, batches, {}), dict(model.named_parameters())
    layouts = select_weights(where, dict(params))
    goals = {
        name: Goal(name, tuple(params[name].shape), layout) for name, layout in layouts.items()
    }
    blocks: dict[str, list[tuple[Goal, Tensor]]] = collections.defaultdict(list)
    layers = layer_statistics(data, goals, Side(data.dense))
    for goal, _, statistics in progress(layers, "Counting outliers", len(goals)):
        blocks[block_of(goal.name)].append(
            (goal, statistics.gram.diagonal(dim1=1, dim2=2).sqrt()[:, None])
        )
    shares: dict[str, float] = {}
    for members in blocks.values():
        scores = torch.cat(
            [(g.matrices(data.dense(g.name)).abs() * norms).flatten() for g, norms in members]
        )
        share = int((scores > multiple * scores.mean()).count_nonzero()) / len(scores)
        shares |= {goal.name: share for goal, _ in members}
    return shares


def block_of(name: str) -> str:
    found = re.match(r"(.*?\.)?\d+\.", name)
    return found[0] if found else name
