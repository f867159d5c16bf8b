"""Running links over flat leaves, with no copies. `Transform` and `make_step` share all of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from sparsefn.base import collectives, trees
from sparsefn.base.branching import any_member, where_tree
from sparsefn.base.masks import hold_at_zero, intersect_masks
from sparsefn.base.schedules import Number
from sparsefn.base.selectors import Selector, select
from sparsefn.base.sharding import require_unsharded, shard_like
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import format_names
from sparsefn.core import learned_tensors
from sparsefn.core.link import Links, Probe
from sparsefn.models.site_selection import Survey
from sparsefn.models.tap import Hook, Tap

T = TypeVar("T")
Seen = dict[str, Leaves]


def add_updates(params: Leaves, updates: Leaves) -> Leaves:
    return {name: (params[name] + u).to(params[name].dtype) for name, u in updates.items()}


def trainable_leaves(
    params: Leaves, trainable: Selector | None, earlier: Collection[str] | None = None
) -> Leaves:
    names = params if trainable is None else select(trainable, params, earlier=earlier)
    return {name: params[name] for name in names if trees.is_trainable(params[name])}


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
) -> State:
    state: State = {}
    for key, link in links.items():
        if link.learn is not None or link.stage == "fold":
            require_unsharded(params, key)

    def viewed() -> Leaves:
        return compute_view({key: links[key] for key in state}, params, state)

    def init(key: str, params: Leaves, trainable: Leaves) -> None:
        extras = {"seed": seed, "step": step, "survey": survey or _no_survey, "viewed": viewed}
        state[key] = links[key].call("init", params, trainable=trainable, **extras)

    # An optimizer needs moments for what other links learn, so it comes last.
    for key in [key for key, link in links.items() if not link.optimizes]:
        init(key, params, trainable)
    learned = learned_tensors.learned(links, state)
    trainable = {**learned_tensors.unfrozen(links, trainable, params, state), **learned}
    for key in [key for key in links if key not in state]:
        init(key, {**params, **learned}, trainable)
    return {key: state[key] for key in links}


def check_state(links: Links, params: Leaves, state: State) -> None:
    if problem := state_problem(links, params, state):
        raise ValueError(
            f"the state is from another model or chain: it {problem}. "
            "Make it with tx.init(params), from this chain and these parameters."
        )


def state_problem(links: Links, params: Leaves, state: State) -> str | None:
    if not isinstance(state, dict) or set(state) != set(links):
        found = format_names(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        return f"holds {found}, and this chain's links are {format_names(links)}"
    everything = {**params, **learned_tensors.learned(links, state)}
    for key, link in links.items():
        seen = everything if link.optimizes else params
        if link.check is not None and (problem := link.check(seen, state[key])):
            return f"{problem}, in {key!r}"
    return None


def compute_updates(
    links: Links, grads: Leaves, state: State, params: Leaves, seen: Seen | None
) -> tuple[Leaves, State]:
    """Every link's update in turn."""
    state = dict(state)
    for key, link in links.items():
        if seen is None and link.needs_forward:
            raise ValueError(
                f"{key} acts in the forward pass, so its gradients must come through tx.wrap:\n"
                "    grads, (loss, seen) = grad(tx.wrap(loss_fn, state), has_aux=True)"
                "(params, *batch)\n"
                "    updates, state = tx.update(grads, state, params, seen=seen)"
            )
        if link.observe is not None:
            state[key] = link.observe(state[key], (seen or {}).get(key, {}))
    grads = learned_tensors.unfrozen(links, grads, params, state)
    grads = {name: shard_like(grad, params[name]) for name, grad in grads.items()}
    learned = learned_tensors.learned(links, state)
    grads = {**grads, **learned_tensors.gradients_in(seen or {}, learned)}
    updates, state = update_links(links, grads, state, params, seen or {}, grads, {}, learned)
    for key, link in links.items():
        if link.learn is not None:
            state[key] = link.learn(state[key], {n: updates.get(n, 0.0) for n in learned})
    return {name: update for name, update in updates.items() if name not in learned}, state


def update_links(
    links: Links,
    updates: Leaves,
    state: State,
    params: Leaves,
    seen: Seen,
    grads: Leaves,
    masks: Leaves,
    learned: Leaves | None = None,
) -> tuple[Leaves, State]:
    after: State = {}
    everything = {**params, **learned} if learned else params

    def viewed() -> Leaves:
        # Ahead of the optimizer, updates are still gradients.
        early = any(link.stage == "optimizer" for key, link in links.items() if key not in after)
        moved = (
            {} if early else add_updates(params, {n: u for n, u in before.items() if n in params})
        )
        return compute_view({key: links[key] for key in after}, {**params, **moved}, after)

    for key, link in links.items():
        extras = {"seen": seen.get(key, {}), "grads": grads, "masks": masks, "viewed": viewed}
        before = updates
        known = everything if link.optimizes else params
        aside = {n: updates[n] for n in learned or () if n not in known and n in updates}
        updates = {n: u for n, u in updates.items() if n not in aside} if aside else updates
        updates, after[key] = link.call("update", updates, state[key], known, **extras)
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
    for key, link in links.items():
        if link.loss is not None:
            loss = link.loss(loss, state[key], seen.get(key, {}), 1.0 if share is None else share)
    terms = penalties(links, view, state, seen)
    loss = sum(terms if share is None else (share * term for term in terms), loss)
    for key, link in links.items():
        if link.loss_scale is not None:
            loss = loss * link.loss_scale(state[key])
    return loss


def penalties(links: Links, view: Leaves, state: State, seen: Seen | None = None) -> list[Tensor]:
    return [
        link.call("penalty", view, state[key], seen=(seen or {}).get(key, {}))
        for key, link in links.items()
        if link.penalty is not None
    ]


def chain_masks(links: Links, state: State) -> Leaves:
    found = [link.masks(state[key]) for key, link in links.items() if link.masks]
    return functools.reduce(intersect_masks, found, {})


def compute_view(links: Links, params: Leaves, state: State) -> Leaves:
    """The view of parameters whose pruned weights are already zero."""
    for key, link in links.items():
        if link.view:
            masks = chain_masks(links, state) if link.asks_for("view", "masks") else {}
            viewed = link.call("view", params, state[key], masks=masks)
            _require_leaves(viewed, params, f"{key}'s view")
            params = {**params, **viewed}
    return params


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
    run = functools.partial(Tap(view, hooks).run, fn, trees.replace(params, view))
    if not any(link.context for link in links.values()):
        return run(*args, **kwargs), seen
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break("distill and skip_layers hook the module")
    with enter_contexts(links, state, seen):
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


def add_observation(
    seen: Leaves, name: str, observation: Tensor, merge: Callable[..., Tensor]
) -> None:
    seen[name] = merge(seen[name], observation) if name in seen else observation
