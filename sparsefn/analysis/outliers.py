"""The share of outlying Wanda scores in each block, from which OWL sets its sparsity."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.outliers import block_of
from sparsefn.solving.problem import Goal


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
    layers = layer_statistics(data, goals, data.runner())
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
