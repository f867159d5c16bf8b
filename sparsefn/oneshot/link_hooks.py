"""Calling the links' `oneshot` hooks, and checking that they did their work."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.masks import apply_mask, intersect_masks
from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import chain_masks, compute_view
from sparsefn.models.weight_norm import match_norms
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observer import Observer, model_runs
from sparsefn.oneshot.problems import Plan, targets_of
from sparsefn.pruning.measuring import pruned_share
from sparsefn.pruning.target import MaskTarget
from sparsefn.solving.problem import Solution
from sparsefn.torch_compat.tracing import is_traced


def apply_oneshot(
    links: Links,
    params: Leaves,
    state: State,
    data: Calibration | None,
    solved: Mapping[str, Solution] | None = None,
    plan: Plan | None = None,
    finished: Collection[str] = (),
) -> tuple[Leaves, State]:
    """Calls each link's `oneshot` hook in chain order.

    Args:
        solved: what a solver found. Each mask and grid goes to the link that `plan` names for it.
        finished: the links whose state is final already.

    Returns:
        `(params, state)`, with masks at their final sparsity and scales frozen.
    """
    solved, plan = solved or {}, plan or Plan()
    weights = {name: solution.weight for name, solution in solved.items()}

    def observer(sites: Collection[str]) -> Observer:
        """The model as the link at `key` finds it."""
        if data is None:
            raise ValueError(
                f"{key} needs to see the activations of {format_names(sites)}. "
                "Pass some data: sf.oneshot(tx, params, model=model, batches=batches)."
            )
        return Observer(data, earlier, match_norms({**leaves, **weights}, params), state)

    runs = model_runs(observer)
    leaves, state = dict(params), dict(state)
    masks: Leaves = {}
    earlier: dict[str, Link] = {}
    for key, link in links.items():
        chosen: dict[str, Any] = {
            **{n: one.mask for n, one in solved.items() if plan.mask_owners.get(n) == key},
            **{n: one.grid for n, one in solved.items() if plan.grid_owners.get(n) == key},
        }
        viewed = leaves
        if key not in finished and (link.oneshot or link.problem):
            if link.view or key in plan.grid_owners.values():
                viewed = compute_view(earlier, match_norms({**leaves, **weights}, params), state)
            if link.oneshot:
                state[key] = link.call(
                    "oneshot", viewed, state[key], masks=masks, solved=chosen, **runs
                )
            _require_targets_met(key, link, viewed, state[key], chosen)
        if link.masks:
            own = link.masks(state[key])
            masks = intersect_masks(masks, own)
            # The solved weights are zero there already. Only a later pruner reads the others.
            read_later = any(links[k].masks for k in links.keys() - {key, *earlier})
            for name in own.keys() if read_later else own.keys() - solved.keys():
                leaves[name] = apply_mask(leaves[name], own[name])
            followed = [name for name in weights if key in plan.followers.get(name, ())]
            weights |= {name: apply_mask(weights[name], own[name]) for name in followed}
        earlier[key] = link
    return match_norms({**leaves, **weights}, params), state


def require_oneshot_hooks(links: Links, params: Leaves, state: State) -> None:
    """Raises if a pruner or a quantizer with no `oneshot` hook would do its work only in training."""
    for key, link in links.items():
        if link.oneshot or not (link.masks or link.traits.compresses) or is_traced():
            continue
        if cause := _why_training_is_needed(link, params, state[key], chain_masks(links, state)):
            leaves = f" on {format_names(link.masks(state[key]))}" if link.masks else ""
            raise ValueError(
                f"sf.oneshot cannot run {key}{leaves}: it has no oneshot hook, and {cause}. Give it "
                "oneshot=lambda params, state: ..., which returns the state that training would "
                "reach, and a masks or a view hook that applies it."
            )


def _why_training_is_needed(link: Link, params: Leaves, state: State, masks: Leaves) -> str | None:
    if link.masks:
        if all(mask.all() for mask in link.masks(state).values()):
            return "its first masks prune nothing"
        if link.probes or _update_changes_state(link, params, state):
            return "its updates change its state"
    elif link.probes:
        if link.observe or link.asks_for("update", "seen"):
            return "it observes activations only in training"
    elif link.view:
        view = link.call("view", params, state, masks=masks)
        idle = all(torch.equal(values, params[name]) for name, values in view.items())
        if idle and _update_changes_state(link, params, state):
            return "its first view changes nothing"
    elif not (link.finalize or link.context):
        return "it acts only on updates"
    return None


def _update_changes_state(link: Link, params: Leaves, state: State) -> bool:
    ones = {n: x.new_ones(()).expand_as(x) for n, x in params.items() if trees.is_trainable(x)}
    extras = {"seen": {}, "grads": ones, "masks": {}, "viewed": lambda: params}
    _, after = link.call("update", ones, state, params, **extras)
    return not same_tensors(state, after)


def same_tensors(first: trees.Tree, second: trees.Tree) -> bool:
    """Whether two trees hold equal tensors under the same names."""
    old, new = trees.tensors(first), trees.tensors(second)
    return old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in old)


def _require_targets_met(
    key: str, link: Link, params: Leaves, state: State, chosen: Mapping[str, Any]
) -> None:
    """Raises if the link's `state` leaves undone what its own `problem` hook asks for."""
    # A sweep under vmap has no one answer. Shards meet no solver, and would cost a reduction a leaf.
    if is_traced() or any(map(is_sharded, params.values())):
        return
    masks = link.masks(state) if link.masks else {}
    stored = {id(leaf) for leaf in trees.tensors(state).values()}
    for name, target in targets_of(key, link, params, state).items():
        if isinstance(target, MaskTarget):
            lack = _describe_mask_miss(name, target, masks.get(name), chosen.get(name))
        elif not (link.view or link.finalize):
            lack = "it has no view that rounds it"
        elif name in chosen and stored.issuperset(map(id, chosen[name].values())):
            lack = None
        elif name in chosen and not _uses_grid(link, name, params, state):
            lack = "its view is not on the solver's grid"
        else:
            lack = None
        if lack:
            raise ValueError(
                f"{key} did not do what its problem hook asks for {name!r}: {lack}. Its oneshot hook "
                "must take the solver's choice from `solved`, and make its own for a leaf that is not there."
            )


def _describe_mask_miss(
    name: str, target: MaskTarget, mask: Tensor | None, solved: Tensor | None
) -> str | None:
    if mask is None:
        return "its masks hook gives no mask"
    if solved is not None:
        same = mask is solved or torch.equal(mask, solved)
        return None if same else "its mask is not the solver's"
    if target.sparsity is None or target.pattern.function:
        return None
    # A pruner may round in its own way: by one unit in the whole leaf, or one weight in each output.
    units = math.prod(target.pattern.on(name, mask.shape, target.layout).grid)
    one_unit = target.pattern.multiple / units
    one_per_output = len(mask) / mask.numel() if mask.ndim > 1 else 0.0
    share = pruned_share({name: mask})
    dense = share == 0 and target.sparsity >= one_unit
    if dense or abs(share - target.sparsity) > max(one_unit, one_per_output):
        return f"its mask prunes {share:.1%} where {target.sparsity:.1%} is asked"
    return None


def _uses_grid(link: Link, name: str, params: Leaves, state: State) -> bool:
    if link.view is None:
        return True
    # The solved weight is on the grid, so a view on that grid leaves it as it is.
    weight = params[name]
    viewed = link.call("view", params, state, masks={}).get(name, weight)
    tolerance = max(1e-4, 2 * torch.finfo(weight.dtype).eps)
    return bool(upcast(viewed - weight).norm() <= tolerance * upcast(weight).norm())
