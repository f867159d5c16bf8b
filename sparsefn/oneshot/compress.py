"""Taking every link of a chain to its end at once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sparsefn.core import trees
from sparsefn.core.link import Link
from sparsefn.core.masks import joined, zeroed
from sparsefn.core.running import trainable_leaves, view_of
from sparsefn.core.selectors import Selector
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, Tree, listing


def oneshot(
    tx: Transform,
    params: Tree,
    *,
    model: nn.Module | None = None,
    batches: Iterable[Any] | None = None,
    seed: int | Tensor = 0,
    trainable: Selector | None = None,
) -> tuple[Tree, State]:
    """Compress without training: masks at their targets, and scales fixed in the state.

    The result can be finalized, or trained further with the same `tx`. Activation scales need
    `model` and `batches`, each a tensor, a tuple of positional arguments or a mapping of keywords.
    """
    if (model is None) != (batches is None):
        raise ValueError("calibration needs both model= and batches=")
    if isinstance(batches, Tensor | Mapping):
        raise ValueError("batches is one batch, where an iterable of them is needed: pass [batch]")
    if isinstance(batches, Iterator):  # each link that calibrates reads them anew
        batches = list(batches)

    def observe(key: str, view: Leaves, probes: dict[str, Any], merge: Any) -> Leaves:
        if model is None or batches is None:
            raise ValueError(
                f"{key} needs to see the inputs of {listing(probes)}. "
                "Pass some data: sf.oneshot(tx, params, model=model, batches=batches)."
            )
        from sparsefn.oneshot import calibration  # rich takes a while to import

        return calibration.observe(model, batches, view, probes, merge)

    given = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
    state = tx.init(given, seed, trainable=trainable)
    leaves = dict(given)
    masks: Leaves = {}
    earlier: dict[str, Link] = {}
    for key, link in tx.links.items():
        if link.oneshot:
            seen = view_of(earlier, leaves, state) if link.view else leaves
            watch = functools.partial(observe, key)
            state[key] = link.call("oneshot", seen, state[key], masks=masks, observe=watch)
        if link.masks:
            own = link.masks(state[key])
            masks = joined(masks, own)
            for name, mask in own.items():
                leaves[name] = zeroed(leaves[name], mask)
        earlier[key] = link
    for key, link in tx.links.items():
        if link.stage in ("any", "average") and not (link.oneshot or link.masks):
            # It may keep a copy of the weights, which must be the pruned ones.
            learning = trainable_leaves(leaves, trainable)
            fresh = link.call("init", leaves, seed=seed, step=0, trainable=learning)
            state[key] = trees.unshared(fresh, leaves)
    return trees.replace(params, trees.unshared(leaves, given)), state
