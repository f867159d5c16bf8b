"""The share of outlying Wanda scores in each block, from which OWL sets its sparsity."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.pruning.outliers import outlier_shares
from sparsefn.solving.problem import Goal


def outliers(
    model: nn.Module, where: Selector, batches: Iterable[Any], *, multiple: float = 5.0
) -> dict[str, float]:
    """Measures the share of outliers among the Wanda scores of each block, for `sf.budgets.owl`.

    A score is `abs(weight) * norm(input feature)`. OWL prunes the blocks with more outliers less (Yin
    et al., 2023, arXiv:2310.05175). A block is the layers whose names agree up to their first number.

    Args:
        model: the module, which runs on its own weights in eval mode.
        where: a selector of weights.
        batches: an iterable of the model's inputs, as for `sf.oneshot`. It is read once.
        multiple: a score is an outlier above this many times the mean of its block.

    Returns:
        For each weight's name, the share of outliers in its block.

    >>> model = torch.nn.Linear(10, 1)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> sf.analysis.outliers(model, "weight", [torch.tensor([[100.0] + 9 * [1.0]])])
    {'weight': 0.1}
    """
    data, params = Calibration.of(model, batches, {}), dict(model.named_parameters())
    layouts = select_weights(where, dict(params))
    goals = {
        name: Goal(name, tuple(params[name].shape), layout) for name, layout in layouts.items()
    }
    layers = layer_statistics(data, goals, data.runner())
    norms = {
        goal.name: statistics.gram.diagonal(dim1=1, dim2=2).sqrt()[:, None]
        for goal, _, statistics in progress(layers, "Counting outliers", len(goals))
    }
    return outlier_shares(
        norms, lambda name: goals[name].matrices(data.dense(name)).abs() * norms[name], multiple
    )
