"""The learning-rate range test (Smith, 2017)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparsefn.analysis.arguments import each_batch
from sparsefn.base import schedules
from sparsefn.base.progress import progress
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import require_count
from sparsefn.core.transform import Transform
from sparsefn.models.batches import batch_arguments
from sparsefn.optim.rules import adamw
from sparsefn.training.step import make_step

_SMOOTHING, _DIVERGED = 0.8, 4


def learning_rates(
    loss_fn: Callable[..., Tensor],
    params: Tree,
    batches: Iterable[Any],
    optimizer: Callable[..., Transform] = adamw,
    *,
    low: float = 1e-7,
    high: float = 10.0,
    steps: int = 100,
) -> Table:
    """Runs the learning-rate range test (Smith, 2017, arXiv:1506.01186).

    It trains a copy of `params` with a rate that grows by the same factor at each step, and stops when
    the loss diverges.

    Args:
        loss_fn: `loss_fn(params, *batch)` returns a scalar. It must not change the model's buffers.
        params: the parameters, which are not changed.
        batches: an iterable of arguments for `loss_fn`: tensors, tuples or mappings of keywords.
            They are repeated if there are fewer than `steps`.
        optimizer: a function from a learning rate to a transform, such as `sf.sgd`.
        low: the first rate.
        high: the last rate.
        steps: the number of updates from `low` to `high`.

    Returns:
        A table with the `rate`, `loss` and `smoothed` loss of each step. The summary's `suggested` rate
        is a tenth of the rate at the lowest smoothed loss.

    >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    >>> loss_fn = lambda params, x: sf.call(model, params, {}, x)[0].square().mean()
    >>> table = sf.analysis.learning_rates(loss_fn, sf.params(model), [x], sf.sgd, steps=10)
    >>> table.summary["suggested"] <= 1
    True
    """
    require_count("steps", steps, least=2)
    if not 0 < low < high:
        raise ValueError(f"the rates must rise from above zero, and {low} to {high} does not")
    rate = schedules.exponential(low, high / low, steps - 1)
    tx = optimizer(rate)
    state, rows, mean = tx.init(params), {}, 0.0
    step = make_step(
        lambda params, batch: loss_fn(params, *batch[0], **batch[1]), tx, compile=False
    )
    taken = itertools.cycle(itertools.islice(each_batch(batches, "Reading batches"), steps))
    with torch.random.fork_rng([]):
        for at, batch in zip(progress(range(steps), "Raising the rate"), taken, strict=False):
            params, state, loss = step(params, state, batch_arguments(batch))
            mean = _SMOOTHING * mean + (1 - _SMOOTHING) * float(loss)
            smoothed = mean / (1 - _SMOOTHING ** (at + 1))
            rows[str(at)] = {
                "rate": float(rate(torch.tensor(at))),
                "loss": float(loss),
                "smoothed": smoothed,
            }
            first = rows["0"]["loss"]
            if not math.isfinite(smoothed) or smoothed > first + (_DIVERGED - 1) * abs(first):
                break
    finite = [row for row in rows.values() if math.isfinite(row["smoothed"])]
    if not finite:
        raise ValueError("the loss is not finite before any update. Check the loss function.")
    best = min(finite, key=lambda row: row["smoothed"])
    return Table(rows, "Learning rates", {"suggested": best["rate"] / 10})
