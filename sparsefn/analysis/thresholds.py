"""Finding how many small activations each layer can lose."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import require_within
from sparsefn.core.phases import recording_hook, scalar_loss
from sparsefn.formats.activation import Activation
from sparsefn.models.batches import batch_arguments
from sparsefn.models.site_selection import At, require_seen
from sparsefn.models.sites import split_site
from sparsefn.models.tap import Hook, Tap
from sparsefn.pruning.activations.threshold import threshold_activations
from sparsefn.quantization import histogram

_HALVINGS = 6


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
    """A mapping for `sf.threshold_activations`, under which the mean loss rises by at most so much.

    Layers take turns. Each may use an equal part of the budget and what earlier ones left, and halves
    its way to the largest share of zeros that fits. That is six passes over `batches` for each layer.

    Args:
        loss_fn: `(params, *batch) -> loss`, with the model in eval mode.
        model, example: as for `tx.init`, where `at` needs them.
    """
    require_within("max_increase", max_increase, 0)
    if isinstance(batches, Tensor | Mapping) or not (
        calls := [batch_arguments(b) for b in batches]
    ):
        raise ValueError("batches must be an iterable of one or more batches: pass [batch]")
    leaves = trees.tensors(params)
    state = threshold_activations(where, 0.0, at=at).init(params, model=model, example=example)
    owners = {site: split_site(site, leaves)[0] for site in state["threshold_activations"]["sites"]}

    @torch.no_grad()
    def mean_loss(hooks: dict[str, Hook]) -> float:
        outs = (Tap(leaves, hooks).run(loss_fn, params, *args, **kwargs) for args, kwargs in calls)
        return sum(float(scalar_loss(out, False)) for out in outs) / len(calls)

    def loss_under(limits: dict[str, Tensor]) -> float:
        return mean_loss(
            {s: Activation(threshold=limits[w]) for s, w in owners.items() if w in limits}
        )

    seen: Leaves = {}
    watch = lambda values: (values, histogram.of(values.abs()))  # noqa: E731
    base = mean_loss(
        {s: recording_hook(watch, seen, w, histogram.merged) for s, w in owners.items()}
    )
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
