"""From parameters and state to the compressed tree that is shipped."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from sparsefn.base import trees
from sparsefn.base.donated import require_not_donated
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector, select
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import format_names
from sparsefn.core.phases import chain_masks, check_state
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed, require_finite_leaves
from sparsefn.models.weight_norm import fold_norms, match_norms, norm_names


def finalize(
    tx: Transform,
    params: Tree,
    state: State,
    *,
    buffers: Leaves | None = None,
    partial: bool = False,
    infinite: Selector | None = None,
) -> Tree:
    """Turns parameters and state into the compressed tree that is saved, run or exported.

    Args:
        tx: the chain.
        params: its parameters. Any that hold NaN or infinity are refused.
        state: its state. A schedule that has not finished is refused.
        buffers: those that training left, such as BatchNorm's statistics. They ship beside the
            parameters, and `sf.load_into` and the exports need them.
        partial: ship things as they stand, though a schedule has not finished.
        infinite: parameters that hold infinities on purpose, such as a bias that rules classes out.

    Returns:
        `params` with each pruned or quantized leaf as an `sf.Compressed` that equals its view.

    >>> tx = sf.chain(sf.prune("w", 0.5), sf.quantize("w", sf.formats.integer(8)))
    >>> sf.finalize(tx, *sf.oneshot(tx, {"w": torch.randn(4, 4)}))
    {'w': Compressed((4, 4), int8, 50.0% pruned)}
    """
    require_not_donated(params)
    leaves = {name: gather_full(leaf.detach()) for name, leaf in trees.tensors(params).items()}
    check_state(tx.links, leaves, state)
    may_be_infinite = set() if infinite is None else set(select(infinite, leaves))
    stored = trees.tensors(buffers)  # they may well hold infinities, as a causal mask does
    require_finite_leaves({**leaves, **stored}, {*may_be_infinite, *stored})
    trained = _has_stepped(state)
    # What ships is whole on every rank. An optimizer's moments have no part in it.
    state = {
        key: trees.map_tensors(gather_full, state[key])
        for key, link in tx.links.items()
        if link.masks or link.view or link.finalize
    }
    masks = chain_masks(tx.links, state)
    pruned = leaves | {name: apply_mask(leaves[name], mask) for name, mask in masks.items()}
    folded = fold_norms(pruned)
    shipped = {
        name: Compressed(leaf, leaf.dtype, masks[name].clone() if name in masks else None)
        for name, leaf in folded.items()
    }
    for key, link in tx.links.items():
        if link.finalize:
            shipped.update(link.finalize(shipped, state[key], partial))
        elif link.probes:
            raise ValueError(
                f"{key} has probes, which may change activations, but does not say what to ship. "
                "Give it finalize=lambda leaves, state, partial: {} if they only watch."
            )
        elif link.view:
            shipped.update(
                viewed_leaves(
                    functools.partial(link.call, "view", masks=masks), shipped, state[key]
                )
            )
    for v, g in norm_names(leaves).items():  # as `unfold_norms` does for the view
        if shipped[v].values is folded[v]:
            pair = {v: pruned[v], g: pruned[g]}
        else:
            pair = {g: match_norms({v: shipped[v].dense(), g: folded[g]}, {})[g]}
        shipped |= {n: dataclasses.replace(shipped[n], values=x) for n, x in pair.items()}
    changed = {n: x.values for n, x in shipped.items() if x.values is not leaves.get(n)}
    require_finite_leaves(changed, may_be_infinite)  # such as by adapters that have diverged
    small = trees.replace(params, {n: _simplest(leaf, trained) for n, leaf in shipped.items()})
    # A link may ship buffers of its own, as folding does for a BatchNorm's statistics.
    buffers = {
        **(buffers or {}),
        **{n: leaf.values for n, leaf in shipped.items() if n not in leaves},
    }
    if not buffers:
        return small
    if not isinstance(small, dict):
        raise ValueError("buffers= needs the parameters as a dict, as sf.params(model) gives them")
    if both := [name for name in buffers if name in leaves]:
        raise ValueError(
            f"{format_names(both)} are among both the parameters and the buffers. Keep one."
        )
    return {**small, **trees.map_tensors(lambda leaf: leaf.detach().clone(), buffers)}


def _has_stepped(state: State) -> bool:
    """Whether an optimizer has counted an update, or every link has. One shot may advance some links."""
    counters = {n: x for n, x in trees.tensors(state).items() if not trees.is_trainable(x)}
    counts = [bool(x.any()) for name, x in counters.items() if name.endswith(".count")]
    steps = [bool(counters[f"{key}.step"].any()) for key in state if f"{key}.step" in counters]
    return any(counts) or min(steps, default=False)


def viewed_leaves(
    view: Callable[[Leaves, State], Leaves], shipped: dict[str, Compressed], state: State
) -> dict[str, Compressed]:
    """What a link with a view ships by default: the view's values."""
    before = {name: leaf.dense() for name, leaf in shipped.items()}
    changed = {}
    for name, values in view(before, state).items():
        old = shipped[name]
        if values is before[name]:
            continue
        mask = None if old.mask is None else old.mask | (values != 0)
        changed[name] = Compressed(values, values.dtype, mask, activations=old.activations)
    return changed


def _simplest(leaf: Compressed, trained: bool) -> Compressed | torch.Tensor:
    if leaf.mask is not None or leaf.format is not None:
        return dataclasses.replace(leaf, trained=trained)
    values = leaf.values.clone()  # it may still be the parameter itself
    return dataclasses.replace(leaf, values=values, trained=trained) if leaf.activations else values
