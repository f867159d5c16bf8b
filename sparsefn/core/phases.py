"""The phases of a step, over flat leaves and with no copies.

The hand-written step, `make_step` and `attach` all call these, in this order: `compute_view`; the model,
under `probe_hooks` and `enter_contexts`; `objective`; the backward pass; `observe`; `update_links`; and
`learned_tensors.apply_learned`. `forward` and `compute_updates` join several of them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from sparsefn.base import collectives, trees
from sparsefn.base.branching import any_member, where_tree
from sparsefn.base.donated import require_not_donated
from sparsefn.base.masks import hold_at_zero, intersect_masks, mask_straight_through
from sparsefn.base.schedules import Number
from sparsefn.base.sharding import require_unsharded, shard_like
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import format_names
from sparsefn.core import learned_tensors
from sparsefn.core.link import Links, Probe
from sparsefn.core.state import FROZEN, require_masks, unfrozen
from sparsefn.models.site_selection import Survey
from sparsefn.models.tap import Hook, Tap
from sparsefn.models.weight_norm import fill_empty_slices, fold_norms, unfold_norms
from sparsefn.torch_compat.tracing import graph_break

T = TypeVar("T")
Seen = dict[str, Leaves]
"""What the probes of each link have observed, by the link's key and then by site."""

_MODULE_LOCK = threading.RLock()  # a context changes a module, which threads may share


def add_updates(params: Leaves, updates: Leaves) -> Leaves:
    return {name: (params[name] + u).to(params[name].dtype) for name, u in updates.items()}


def _no_survey() -> NoReturn:
    raise ValueError(
        "this chain works on activations that only a run of the model can show. "
        "Pass one batch: tx.init(params, model=model, example=batch)."
    )


def init_links(
    links: Links,
    params: Leaves,
    seed: int | Tensor,
    step: int | Tensor,
    trainable: Leaves,
    survey: Survey | None = None,
    previous: State | None = None,
) -> State:
    """Each link's first state, or the one that it has in `previous`."""
    state: State = {}
    previous = previous or {}
    for key, link in links.items():
        if link.learn is not None:
            require_unsharded(params, key)

    def viewed() -> Leaves:
        return compute_view({key: links[key] for key in state}, params, state)

    def init(key: str, params: Leaves, trainable: Leaves) -> State:
        extras = {"seed": seed, "step": step, "survey": survey or _no_survey, "viewed": viewed}
        first: State = links[key].call("init", params, trainable=trainable, **extras)
        return first

    # An optimizer needs moments for what other links learn, so it comes last.
    for key in [key for key, link in links.items() if not link.sees_learned]:
        state[key] = previous[key] if key in previous else init(key, params, trainable)
    learned = learned_tensors.learned(links, state)
    trainable = {**unfrozen(links, trainable, params, state), **learned}
    for key in [key for key in links if key not in state]:
        state[key] = _overlaid(init(key, {**params, **learned}, trainable), previous.get(key))
    for key, link in links.items():
        require_masks(link.masks(state[key]) if link.masks else {}, params, key)
    return {key: state[key] for key in links}


def _overlaid(fresh: Any, old: Any) -> Any:
    """The entries of `fresh`, with the values of `old` where it has them."""
    if isinstance(fresh, dict) and isinstance(old, dict):
        return {key: _overlaid(entry, old.get(key)) for key, entry in fresh.items()}
    return fresh if old is None else old


def check_state(links: Links, params: Leaves, state: State) -> None:
    require_not_donated(params, trees.first_tensor(state))
    if problem := state_problem(links, params, state):
        raise ValueError(
            f"the state is from another model or chain: it {problem}. "
            "Make it with tx.init(params), from this chain and these parameters. To add or drop "
            "links in the middle of a run, pass the state so far as previous=."
        )


def state_problem(links: Links, params: Leaves, state: State) -> str | None:
    """A description of the mismatch if `state` was not initialised for `params`, else None."""
    if not isinstance(state, dict) or {key for key in state if key != FROZEN} != set(links):
        found = format_names(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        return f"holds {found}, and this chain's links are {format_names(links)}"
    everything = {**params, **learned_tensors.learned(links, state)}
    for key, link in links.items():
        known = everything if link.sees_learned else params
        if link.check is not None and (problem := link.check(known, state[key])):
            return f"{problem}, in {key!r}"
    return None


def compute_updates(
    links: Links, grads: Leaves, state: State, params: Leaves, seen: Seen
) -> tuple[Leaves, State]:
    """All that follows the backward pass. `grads` has those of the learned tensors too."""
    state = observe(links, state, seen)
    learned = learned_tensors.learned(links, state)
    free = unfrozen(links, {n: g for n, g in grads.items() if n in params}, params, state)
    grads = {name: shard_like(grad, params[name]) for name, grad in free.items()} | {
        name: grads[name] for name in learned
    }
    updates, after = update_links(links, grads, state, params, seen, grads, {}, learned)
    after = learned_tensors.apply_learned(links, {**state, **after}, updates)
    return {name: update for name, update in updates.items() if name not in learned}, after


def observe(links: Links, state: State, seen: Seen) -> State:
    """`state` after each link's `observe` hook."""
    state = dict(state)
    for key, link in links.items():
        if link.observe is not None:
            state[key] = link.observe(state[key], seen.get(key, {}))
    return state


def update_links(
    links: Links,
    updates: Leaves,
    state: State,
    params: Leaves,
    seen: Seen,
    grads: Leaves,
    masks: Leaves,
    learned: Leaves | None = None,
    viewed: Callable[[], Leaves] | None = None,
) -> tuple[Leaves, State]:
    """Calls each link's `update` in turn, and keeps pruned weights at zero after each.

    Args:
        masks: those of links that ran before these.
        learned: the learned tensors, whose updates are among `updates`.
        viewed: what to give the links for that extra, if not the view of the earlier ones of these.
    """
    after: State = {}
    everything = {**params, **learned} if learned else params

    def view_so_far() -> Leaves:
        # Ahead of the optimizer, updates are still gradients.
        early = any(link.traits.is_optimizer for key, link in links.items() if key not in after)
        steps = {} if early else {n: u for n, u in before.items() if n in params}
        moved = {**params, **add_updates(params, steps)}
        return compute_view({key: links[key] for key in after}, moved, after)

    for key, link in links.items():
        extras = {"seen": seen.get(key, {}), "grads": grads, "masks": masks}
        before = updates
        known = everything if link.sees_learned else params
        aside = {n: updates[n] for n in learned or () if n not in known and n in updates}
        updates = {n: u for n, u in updates.items() if n not in aside} if aside else updates
        result = link.call(
            "update", updates, state[key], known, viewed=viewed or view_so_far, **extras
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"{key}'s update must return a pair, (updates, state)")
        updates, after[key] = result
        _require_leaves(updates, known, f"{key}'s update")
        updates = {**updates, **aside} if aside else updates
        if link.gate is not None:
            rest = {k: later for k, later in links.items() if k not in after}
            passed = link.gate(after[key])
            updates, later = _gated(
                passed, rest, updates, {k: state[k] for k in rest}, params, seen, learned
            )
            return updates, {**after, **later}
        own = {} if link.masks is None else link.masks(after[key])
        require_masks(own, params, key)
        masks = intersect_masks(masks, own)
        moved = {n: m for n, m in masks.items() if n in own or updates.get(n) is not before.get(n)}
        updates = hold_at_zero(updates, params, moved)
    return updates, after


def _gated(
    passed: Tensor,
    links: Links,
    grads: Leaves,
    state: State,
    params: Leaves,
    seen: Seen,
    learned: Leaves | None,
) -> tuple[Leaves, State]:
    zeros = {name: torch.zeros_like(grad) for name, grad in grads.items()}
    if not torch.compiler.is_compiling() and not any_member(passed):
        return zeros, state
    grads = where_tree(passed, grads, zeros)  # what is thrown away must not raise on NaN
    updates, after = update_links(links, grads, state, params, seen, grads, {}, learned)
    nothing = {name: torch.zeros_like(update) for name, update in updates.items()}
    return where_tree(passed, updates, nothing), where_tree(passed, after, state)


def objective(
    links: Links, loss: Tensor, view: Leaves, state: State, seen: Seen, share: Number | None = None
) -> Tensor:
    """What is differentiated: the loss plus `share` of every penalty, times any loss scale."""
    loss = replaced_loss(links, loss, state, seen, 1.0 if share is None else share)
    terms = penalties(links, view, state, seen)
    loss = sum(terms if share is None else (share * term for term in terms), loss)
    for key, link in links.items():
        if link.loss_scale is not None:
            loss = loss * link.loss_scale(state[key])
    return loss


def replaced_loss(links: Links, loss: Tensor, state: State, seen: Seen, share: Number) -> Tensor:
    """`loss` after each link's `loss` hook."""
    for key, link in links.items():
        if link.loss is not None:
            loss = link.loss(loss, state[key], seen.get(key, {}), share)
    return loss


def penalties(links: Links, view: Leaves, state: State, seen: Seen | None = None) -> list[Tensor]:
    return [
        link.call("penalty", view, state[key], seen=(seen or {}).get(key, {}))
        for key, link in links.items()
        if link.penalty is not None
    ]


def chain_masks(links: Links, state: State) -> Leaves:
    """By leaf, what all the links keep."""
    found = [link.masks(state[key]) for key, link in links.items() if link.masks]
    return functools.reduce(intersect_masks, found, {})


def compute_view(links: Links, params: Leaves, state: State) -> Leaves:
    """The view of parameters whose pruned weights are already zero."""
    if not any(link.view for link in links.values()):
        return params
    original = params
    params = folded = fold_norms(original)
    for key, link in links.items():
        if link.view:
            masks = chain_masks(links, state) if link.asks_for("view", "masks") else {}
            viewed = link.call("view", params, state[key], masks=masks)
            _require_leaves(viewed, params, f"{key}'s view")
            params = {**params, **viewed}
    return unfold_norms(params, folded, original)


def masked_view(links: Links, params: Leaves, state: State) -> Leaves:
    """The view of any parameters. Gradients reach the pruned weights too."""
    pruned = {
        name: mask_straight_through(params[name], mask.to(params[name].device))
        for name, mask in chain_masks(links, state).items()
    }
    return compute_view(links, {**params, **pruned}, state)


def forward(
    links: Links,
    fn: Callable[..., T],
    params: Tree,
    view: Leaves,
    state: State,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[T, Seen]:
    """Run `fn` on `view`, in the structure of `params`, with every link's probes in force."""
    hooks, seen = probe_hooks(links, params, view, state)
    view = fill_empty_slices(view)
    run = functools.partial(Tap(view, hooks).run, fn, trees.replace(params, view))
    if not any(link.context for link in links.values()):
        return run(*args, **kwargs), seen
    graph_break("a link's context, such as that of distill or skip_layers, hooks the module")
    with _MODULE_LOCK, enter_contexts(links, state, seen):
        return run(*args, **kwargs), seen


def enter_contexts(links: Links, state: State, seen: Seen) -> contextlib.ExitStack:
    """Each link's context, entered."""
    with contextlib.ExitStack() as stack:
        for key, link in links.items():
            if link.context is not None:
                stack.enter_context(link.context(state[key], seen.setdefault(key, {})))
        return stack.pop_all()


def probe_hooks(
    links: Links, params: Tree, view: Leaves, state: State
) -> tuple[dict[str, Hook], Seen]:
    """Every link's probes by site, and where they will put what they observe."""
    seen: Seen = {}
    hooks: dict[str, Hook] = {}
    for key, link in links.items():
        if link.probes:
            seen[key] = {}
            raw = trees.tensors(params) if link.asks_for("probes", "raw") else {}
            for name, probe in link.call("probes", view, state[key], raw=raw).items():
                hooks[name] = recording_hook(probe, seen[key], name, link.merge, hooks.get(name))
    return hooks, seen


def recording_hook(
    probe: Probe, seen: Leaves, name: str, merge: Callable[..., Tensor], first: Hook | None = None
) -> Hook:
    """A hook that runs `first`, then `probe`, and adds what that observes to `seen[name]`."""

    def hook(values: Tensor, *context: Any) -> Tensor:
        values, observation = probe(first(values) if first else values, *context)
        if observation is not None:
            add_observation(seen, name, observation, merge)
        return values

    return hook


def scalar_loss(out: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(out, tuple) and len(out) == 2):
        raise ValueError("with has_aux=True the loss function must return a pair, (loss, aux)")
    loss = out[0] if has_aux else out
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(
            f"the loss must be a scalar tensor, not {found}. Reduce it with .mean(), "
            "or pass has_aux=True if the function returns (loss, aux)."
        )
    return loss


def _require_leaves(found: Leaves, params: Leaves, source: str) -> None:
    if unknown := [name for name in found if name not in params]:
        raise ValueError(
            f"{source} returned {format_names(unknown)}. Return a flat dict by the leaves' names."
        )


def merge_across_ranks(
    links: Links, seen: Seen, group: collectives.ProcessGroup, device: torch.device
) -> Seen:
    """What the ranks of `group` have observed between them. Penalties have done their work already."""
    seen = dict(seen)
    for key, link in links.items():
        if link.probes and not link.penalty:
            seen[key] = collectives.all_merge(seen.get(key, {}), link.merge, group, device)
    if learned_tensors.GRADIENTS in seen:
        seen[learned_tensors.GRADIENTS] = collectives.all_reduce_mean(
            seen[learned_tensors.GRADIENTS], group
        )
    return seen


def add_seen(links: Links, seen: Seen, more: Seen) -> None:
    """Merges `more` into `seen`, in place, each link's observations by its own rule."""
    for key, observed in more.items():
        merge = torch.add if key == learned_tensors.GRADIENTS else links[key].merge
        for name, observation in observed.items():
            add_observation(seen.setdefault(key, {}), name, observation, merge)


def add_observation(
    seen: Leaves, name: str, observation: Tensor, merge: Callable[..., Tensor]
) -> None:
    seen[name] = merge(seen[name], observation) if name in seen else observation
