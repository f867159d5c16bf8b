"""Finding how many small activations each layer can lose."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefn.analysis.arguments import loss_calls
from sparsefn.base import trees
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import require_within
from sparsefn.core.phases import recording_hook, scalar_loss
from sparsefn.formats.activation import Activation
from sparsefn.models.runner import StatisticsCheck, copy_call
from sparsefn.models.site_selection import At, require_seen
from sparsefn.models.sites import split_site
from sparsefn.models.tap import Hook, Tap
from sparsefn.pruning.activations.threshold import threshold_activations
from sparsefn.quantization import histogram

_HALVINGS = 6


class _RefuseTrainingMode(TorchFunctionMode):
    """Thresholds serve inference, and a budget met under dropout or batch statistics need not hold there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        drops = "dropout" in name and kwargs.get("p")
        tracks = func is torch.nn.functional.batch_norm and args[1] is not None
        if kwargs.get("training") and (drops or tracks):
            raise ValueError(f"loss_fn runs {name} in training mode. Call model.eval() first.")
        return func(*args, **kwargs)


def find_thresholds(
    loss_fn: Callable[..., Tensor],
    params: Tree,
    where: Selector,
    batches: Iterable[Any],
    *,
    max_increase: float,
    at: At = "inputs",
    model: nn.Module | None = None,
    example: Any = None,
) -> dict[str, float | None]:
    """Finds for each layer the largest threshold on its activations within a budget for the loss.

    Layers go in running order. Each may use an equal part of the budget and what earlier ones left,
    and bisects for the largest share of zeros that fits. That takes six passes over `batches` per layer.

    Args:
        loss_fn: `loss_fn(params, *batch)` returns a scalar. A model in training mode is refused.
        params: the parameters, which are not changed.
        where: a selector of weights, whose layers get thresholds.
        batches: an iterable of arguments for `loss_fn`: tensors, tuples or mappings of keywords.
        max_increase: the most that the mean loss may rise with all thresholds in force.
        at: which activations of those layers, as in `sf.threshold_activations`.
        model: the module, if `at` needs it, as in `tx.init`.
        example: one batch, if `at` needs it, as in `tx.init`.

    Returns:
        A threshold for each weight's name, to pass to `sf.threshold_activations`. It is None for a
        weight with no such activation.

    >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    >>> loss_fn = lambda params, x: sf.call(model, params, {}, x)[0].square().mean()
    >>> list(sf.analysis.find_thresholds(loss_fn, sf.params(model), "weight", [x], max_increase=0.01))
    ['weight']
    """
    require_within("max_increase", max_increase, 0)
    calls = list(loss_calls(loss_fn, params, batches, "Reading batches"))
    with torch.no_grad(), torch.random.fork_rng([]), _RefuseTrainingMode():
        args, kwargs = copy_call(calls[0])
        StatisticsCheck({}).run(lambda: loss_fn(params, *args, **kwargs))
    leaves = trees.tensors(params)
    state = threshold_activations(where, 0.0, at=at).init(params, model=model, example=example)
    owners = {site: split_site(site, leaves)[0] for site in state["threshold_activations"]["sites"]}

    @torch.no_grad()
    def mean_loss(hooks: dict[str, Hook]) -> float:
        total = 0.0
        with torch.random.fork_rng([]):  # a loss that draws noise draws the same each time
            for args, kwargs in map(copy_call, calls):
                out = Tap(leaves, hooks).run(loss_fn, params, *args, **kwargs)
                total += float(scalar_loss(out, False))
        return total / len(calls)

    def loss_under(limits: dict[str, Tensor]) -> float:
        return mean_loss(
            {s: Activation(threshold=limits[w]) for s, w in owners.items() if w in limits}
        )

    seen: Leaves = {}
    watch = lambda values: (values, histogram.of(values.abs()))  # noqa: E731
    base = mean_loss(
        {s: recording_hook(watch, seen, w, histogram.merged) for s, w in owners.items()}
    )
    if not math.isfinite(base):
        raise ValueError(f"the loss is {base} with no thresholds. Check loss_fn and the batches.")
    require_seen(
        [w for w in owners.values() if w not in seen], leaves, "Pass batches that reach them"
    )

    limits: Leaves = {}
    for turn, name in enumerate(progress(seen, "Finding thresholds"), 1):
        sizes, counts = histogram.bins(seen[name])
        shares = (counts * (sizes > 0)).double().cumsum(0)
        fits, fails, limits[name] = 0.0, 1.0, sizes[0]
        for _ in range(_HALVINGS):
            share = (fits + fails) / 2
            limit = sizes[(shares < share * shares[-1]).sum()]
            if loss_under({**limits, name: limit}) <= base + max_increase * turn / len(seen):
                fits, limits[name] = share, limit
            else:
                fails = share
    return {
        name: float(limits[name]) if name in limits else None
        for name in select_weights(where, leaves)
    }
