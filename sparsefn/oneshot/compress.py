"""Taking every link of a chain to its end at once."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from sparsefn.core import trees
from sparsefn.core.link import Link
from sparsefn.core.masks import joined, zeroed
from sparsefn.core.running import view_of
from sparsefn.core.selectors import Selector
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, Tree, listing
from sparsefn.oneshot import calibration
from sparsefn.oneshot.batches import calls_of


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
    calls = [] if model is None or batches is None else calls_of(model, batches)

    def observe(key: str, probes: dict[str, Any], merge: Any) -> Leaves:
        if model is None:
            raise ValueError(
                f"{key} needs to see the activations of {listing(probes)}. "
                "Pass some data: sf.oneshot(tx, params, model=model, batches=batches)."
            )
        return calibration.observe(model, calls, earlier, leaves, state, probes, merge)

    given = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
    example = (calls[0][0] or calls[0][1]) if calls else None
    state = tx.init(given, seed, trainable=trainable, model=model, example=example)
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
    # A link may keep a copy of the weights, which must be the pruned ones.
    copying = [
        key
        for key, link in tx.links.items()
        if link.stage in ("any", "average") and not (link.oneshot or link.masks)
    ]
    if copying:
        fresh = tx.init(leaves, seed, trainable=trainable, model=model, example=example)
        state.update({key: fresh[key] for key in copying})
    return trees.replace(params, trees.unshared(leaves, given)), state
